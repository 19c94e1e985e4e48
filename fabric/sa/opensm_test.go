//go:build fabric

package sa

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/test/ibsim"
	"github.com/ipoibd/ipoibd/verbs"
)

// subnet is clients of the real OpenSM, which run only while the test waits for something.
type subnet struct {
	*ibsim.Subnet
	t     *testing.T
	nodes []*node
}

type node struct {
	*owner
	wire *ibsim.Port
}

const (
	often = 200 * time.Millisecond
	never = time.Hour
)

func newSubnet(t *testing.T) *subnet {
	t.Parallel()
	return &subnet{Subnet: ibsim.Start(t), t: t}
}

func (s *subnet) add(name string, cfg Config) *node {
	n := &node{newOwner(s.t, cfg), s.Attach(name, cfg.Notices)}
	s.nodes = append(s.nodes, n)
	s.portEvents()
	return n
}

// portEvents stands in for a card, which would say when its port changes.
func (s *subnet) portEvents() {
	for _, n := range s.nodes {
		state, err := n.wire.Info()
		equal(s.t, "reading the port", err, nil)
		n.SetPort(time.Now(), state)
	}
}

func (n *node) turn() {
	for len(n.wire.MADs) > 0 {
		p := <-n.wire.MADs
		if err := n.Receive(time.Now(), p.From, p.MAD); errors.Is(err, ErrMalformed) {
			n.t.Fatalf("OpenSM's %x is called malformed", p.MAD)
		}
	}
	n.Tick(time.Now())
	n.drainEvents(time.Now())
	for out, ok := n.NextMAD(); ok; out, ok = n.NextMAD() {
		equal(n.t, "sending", n.wire.Send(out.To.DLID, out.MAD[:]), nil)
	}
}

func (s *subnet) await(what string, done func() bool) {
	s.t.Helper()
	start := time.Now()
	for ; !done(); time.Sleep(2 * time.Millisecond) {
		for _, n := range s.nodes {
			if n.turn(); time.Since(start) > 20*time.Second {
				s.t.Fatalf("still waiting for %s: %+v", what, n.Status())
			}
		}
	}
	s.t.Logf("%s: %v", what, time.Since(start).Round(time.Millisecond))
}

func (s *subnet) open(n *node, groups ...verbs.GID) *Link {
	s.t.Helper()
	l := n.Open(time.Now(), broadcast)
	_ = l.SetGroups(time.Now(), groups)
	s.await("the link", func() bool {
		return n.Status().Groups == 1+len(groups) && n.Status().Subscribed == n.cfg.Notices && len(n.inFlight) == 0
	})
	return l
}

func (s *subnet) path(n *node, key PathKey) (p Path, err error) {
	s.t.Helper()
	s.await("a path", func() bool { p, err = n.Path(time.Now(), key); return !errors.Is(err, ErrPending) })
	return p, err
}

func (s *subnet) group(l *Link, mgid verbs.GID, want error) (p verbs.Path) {
	s.t.Helper()
	s.await(fmt.Sprintf("%v to give %v", mgid, want), func() bool {
		var err error
		p, err = l.Group(time.Now(), mgid)
		return errors.Is(err, want)
	})
	return p
}

func (n *node) key() PathKey { return PathKey{DGID: n.port.GID, PKey: verbs.DefaultPKey} }

var memberFields = regexp.MustCompile(`(?s)mlid\.+0x(\w+).*JoinState\.+0x(\w+)`)

// membership returns what saquery, which the SA trusts, says of a port in a group.
func (s *subnet) membership(n *node, mgid verbs.GID) (verbs.LID, samad.JoinState) {
	match := memberFields.FindStringSubmatch(s.Run("sm", "saquery", "--smkey", "1", "--mgid", mgid.String(), "--gid", n.port.GID.String(), "MCMR"))
	if match == nil {
		return 0, 0
	}
	mlid, _ := strconv.ParseUint(match[1], 16, 16)
	state, _ := strconv.ParseUint(match[2], 16, 4)
	return verbs.LID(mlid), samad.JoinState(state)
}

func (s *subnet) awaitState(n *node, mgid verbs.GID, want samad.JoinState) {
	s.t.Helper()
	s.await(fmt.Sprintf("state %d in %v", want, mgid), func() bool { _, state := s.membership(n, mgid); return state == want })
}

func (s *subnet) wantMember(n *node, l *Link, mgids ...verbs.GID) {
	s.t.Helper()
	for _, mgid := range mgids {
		mlid, state := s.membership(n, mgid)
		equal(s.t, "join state", state, samad.FullMember)
		equal(s.t, "attached MLID", n.attached[attachment{l, mgid}], mlid)
	}
}

func TestOpenSMPaths(t *testing.T) {
	s := newSubnet(t)
	a, b := s.add("host1", Config{}), s.add("host2", Config{})
	p, err := s.path(a, b.key())
	equal(t, "error", err, nil)
	equal(t, "path", p, Path{PacketLife: 18, Path: verbs.Path{
		DGID: b.port.GID, DLID: b.port.LID, SLID: a.port.LID, PKey: 0xffff, MTU: verbs.MTU2048, Rate: 3,
	}})

	far := PathKey{DGID: gid("fec0:0:0:2::77"), PKey: 0xffff}
	routed, _ := s.path(a, far)
	far.DLID = routed.DLID
	if again, err := s.path(a, far); again != routed || !routed.Global || routed.HopLimit != 255 {
		t.Errorf("routed: %+v; by the router's LID: %+v, %v", routed, again, err)
	}
	far.DLID = b.port.LID
	for _, key := range []PathKey{far, peer(1)} {
		if _, err := s.path(a, key); !errors.Is(err, ErrNoPath) {
			t.Errorf("%+v: %v", key, err)
		}
	}
}

// With checks an hour apart, only traps 66 and 67 can keep the sender right.
func TestOpenSMGroups(t *testing.T) {
	s := newSubnet(t)
	cfg := Config{Notices: true, checkPeriod: never}
	a, b := s.add("host1", cfg), s.add("host2", cfg)
	v4, v6 := mgid(1), arp.MGID(broadcast, gid("ff02::1:ff00:1895").Addr())
	sender, member := s.open(a), s.open(b, v6)
	equal(t, "link", sender.State(), LinkState{PKey: 0xffff, QKey: 0xb1b, MTU: verbs.MTU2048})
	s.wantMember(b, member, broadcast, v6)

	s.group(sender, v4, ErrNoGroup)
	sender.groups[v4].retryAt = time.Now().Add(never)
	_ = member.SetGroups(time.Now(), []verbs.GID{v4, v6})
	path := s.group(sender, v4, nil)
	s.group(member, v4, nil)
	s.wantMember(b, member, v4)
	mlid, state := s.membership(a, v4)
	equal(t, "the sender's MLID", path.DLID, mlid)
	equal(t, "the sender's state", state, samad.SendOnly)

	_ = member.SetGroups(time.Now(), []verbs.GID{v6})
	s.group(sender, v4, ErrNoGroup)
	s.awaitState(b, v4, 0)

	s.group(sender, v6, nil)
	_ = sender.SetGroups(time.Now(), []verbs.GID{v6})
	s.awaitState(a, v6, samad.SendOnly|samad.FullMember)
	a.Close(time.Now())
	s.awaitState(a, v6, 0)
	s.awaitState(a, broadcast, samad.FullMember)

	before, others := a.Status().Notices, b.Status().Notices
	_ = member.SetGroups(time.Now(), nil)
	s.await("trap 67", func() bool { return b.Status().Notices > others })
	_, _ = s.path(a, b.key()) // a Report would be ahead of this answer
	equal(t, "notices after Close", a.Status().Notices, before)
}

func TestOpenSMSharedPort(t *testing.T) {
	s := newSubnet(t)
	a, kernel := s.add("host1", Config{checkPeriod: often}), s.add("host1", Config{checkPeriod: never})
	s.open(s.add("host2", Config{}), mgid(1)) // so that the group lasts
	ours, theirs := s.open(a, mgid(1), mgid(2)), s.open(kernel, mgid(1), mgid(2))

	a.kernel.Groups[mgid(2)] = true
	_ = ours.SetGroups(time.Now(), []verbs.GID{mgid(1)})
	_, _ = s.path(a, kernel.key())
	s.wantMember(kernel, theirs, mgid(2))

	_ = theirs.SetGroups(time.Now(), nil)
	all := s.nodes
	s.nodes = []*node{kernel}
	s.awaitState(a, mgid(1), 0)
	s.nodes = all
	s.awaitState(a, mgid(1), samad.FullMember)
	equal(t, "reregistrations", a.Status().Reregistrations, 0)
}

// The group goes with our leave, and a lower MLID is free when it is made anew.
func TestOpenSMRestoresAGroupAtItsMLID(t *testing.T) {
	s := newSubnet(t)
	a := s.add("host1", Config{})
	l := s.open(a, mgid(1), mgid(2))
	was, _ := s.membership(a, mgid(2))
	_ = l.SetGroups(time.Now(), []verbs.GID{mgid(2)})
	s.awaitState(a, mgid(1), 0)
	s.await("the first leave", func() bool { return a.Leaving() == 0 })

	_ = l.SetGroups(time.Now(), nil)
	a.turn()
	a.kernel.Groups[mgid(2)] = true
	s.await("the second", func() bool { return a.Leaving() == 0 })
	mlid, state := s.membership(a, mgid(2))
	equal(t, "state", state, samad.FullMember)
	equal(t, "MLID", mlid, was)
}

func TestOpenSMMemberLeftAsASenderJoinsAgain(t *testing.T) {
	s := newSubnet(t)
	a, other := s.add("host1", Config{checkPeriod: often}), s.add("host1", Config{checkPeriod: never})
	s.open(s.add("host2", Config{}), mgid(1)) // so that the group lasts
	ours := s.open(a, mgid(1))
	s.await("a check", func() bool { return ours.groups[mgid(1)].request != nil })
	equal(t, "method", ours.groups[mgid(1)].request.message.Method, mad.MethodGetTable)
	s.await("its answer", func() bool {
		equal(t, "joined", ours.groups[mgid(1)].joined, true)
		return ours.groups[mgid(1)].request == nil
	})

	all := s.nodes
	s.nodes = []*node{other}
	theirs := s.open(other, mgid(1))
	_ = theirs.SetGroups(time.Now(), nil)
	s.group(theirs, mgid(1), nil)
	s.awaitState(a, mgid(1), samad.SendOnly)
	s.nodes = all
	s.awaitState(a, mgid(1), samad.SendOnly|samad.FullMember)
}

func TestOpenSMPortNotices(t *testing.T) {
	s := newSubnet(t)
	a, b := s.add("host1", Config{Notices: true, RefreshPeriod: never}), s.add("host3", Config{})
	s.open(a)
	gives := func(want error) func() bool {
		return func() bool { _, err := a.Path(time.Now(), b.key()); return errors.Is(err, want) }
	}
	s.await("the path", gives(nil))
	s.Console(`Unlink "host3"`)
	s.await("trap 65", gives(ErrNoPath))
	a.paths.entries[b.key()].expires = time.Now().Add(never)
	s.Console(`ReLink "host3"`)
	s.await("trap 64", gives(nil))

	// OpenSM never sends UnPath, so another client of its port does.
	report := samad.Request(mad.MethodReport, 0, samad.UnPath{Mask: samad.UnPathSLID, SLID: a.port.LID}.Notice()).MAD()
	sm := s.Attach("sm", false)
	equal(t, "sending", sm.Send(a.port.LID, report[:]), nil)
	s.await("UnPath and its ReportResp", func() bool { return a.Status().Paths == 0 && len(sm.MADs) > 0 })
}

func TestOpenSMChanges(t *testing.T) {
	s := newSubnet(t)
	cfg := Config{Notices: true, checkPeriod: often, RefreshPeriod: never}
	a, b := s.add("host1", cfg), s.add("host2", cfg)
	links := []*Link{s.open(a, mgid(1)), s.open(b, mgid(1))}
	for i, change := range []struct {
		name string
		make func()
	}{
		{"a restart with no event", s.RestartSM},
		{"one LID", func() { s.MoveLID(b.port.GID, 77) }},
		{"every LID", s.MoveAllLIDs},
		{"a merge", func() { s.Split(); s.Merge() }},
	} {
		before := b.Status().Reregistrations
		change.make()
		s.portEvents()
		s.await("recovery from "+change.name, func() bool {
			there, _ := a.Path(time.Now(), b.key())
			back, _ := b.Path(time.Now(), a.key())
			return b.Status().Reregistrations > before && there.DLID == b.port.LID && back.DLID == a.port.LID &&
				a.Status().Reregistrations >= min(uint64(i+1), 3) &&
				a.Status().Groups == 2 && b.Status().Groups == 2 && len(a.inFlight)+len(b.inFlight) == 0
		})
		for i, n := range s.nodes {
			s.wantMember(n, links[i], broadcast, mgid(1))
			equal(t, "changes of the link, all at its start", n.events[LinkChanged], 2)
		}
		notices := b.Status().Notices
		s.Console(`Unlink "host3"`)
		s.await("a notice", func() bool { return b.Status().Notices > notices })
		s.Console(`ReLink "host3"`)
	}
}

func TestOpenSMFaultsHeal(t *testing.T) {
	s := newSubnet(t)
	a := s.add("host1", Config{Notices: true, checkPeriod: often})
	s.StopSM()
	l := a.Open(time.Now(), arp.BroadcastMGID(0x8001))
	_ = l.SetGroups(time.Now(), []verbs.GID{arp.MGID(l.broadcast.mgid, gid("ff02::1").Addr())})
	partition := func(second string) func() {
		return func() { s.Partition("Default=0x7fff, ipoib : ALL=full;\n" + second + "\n") }
	}
	for _, c := range []struct {
		cause  func()
		fault  Fault
		reason string
	}{
		{func() {}, NoSM, "does not answer"},
		{partition("Second=0x0001 : ALL=full;"), NoBroadcastGroup, "ff12:401b:8001::ffff:ffff"},
		{partition("Second=0x0001, ipoib, mtu=5 : ALL=full;"), GroupMTUTooLarge, "4096, is above the port's, 2048"},
		{partition("Second=0x0001, ipoib, rate=16 : ALL=full;"), JoinRefused, "invalid request"},
		{partition(""), NoPKey, "0x8001"},
	} {
		c.cause()
		s.portEvents()
		s.await(c.reason, func() bool { return l.State().Fault == c.fault && strings.Contains(l.State().Reason, c.reason) })
		t.Log(l.State().Reason)
		partition("Second=0x0001, ipoib : ALL=full;")()
		s.portEvents()
		s.await("healing", func() bool { return l.State().Fault == NoFault && a.Status().Groups == 2 && a.Status().Subscribed })
	}

	partition(fmt.Sprintf("Second=0x0001, ipoib : ALL=full, 0x%x=limited;", a.port.GID[8:]))()
	s.portEvents()
	s.await("limited membership", func() bool { return l.State().PKey == 0x0001 && a.Status().Groups == 2 })
	if p, err := s.path(a, PathKey{DGID: gid("fe80::2:c903:0:21"), PKey: 0x8001}); p.PKey != 0x0001 {
		t.Errorf("a limited member's path: %+v, %v", p, err)
	}
}
