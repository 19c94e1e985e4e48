package pathd

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	latency = 50 * time.Microsecond
	smLID   = 1
)

var testKey = Key{0x0123456789abcdef}

// failer is a test, or a run of a property.
type failer interface {
	Helper()
	Fatalf(string, ...any)
}

// machine is what runs on a node.
type machine interface {
	Receive(time.Time, verbs.Source, []byte) error
	Tick(time.Time)
	Deadline() time.Time
	NextMAD() (sa.Outgoing, bool)
}

type event = timer.Timer[func()]

// node is a port of the simulated subnet. MADs reach it by its LID alone.
type node struct {
	gid     verbs.GID
	lid     verbs.LID // 0 while it is unplugged
	mtu     verbs.MTU
	machine machine
	alarm   event
}

func (n *node) state() verbs.PortState {
	return verbs.PortState{Active: n.lid != 0, GID: n.gid, LID: n.lid, MTU: verbs.MTU4096, SMLID: smLID, PKeys: []verbs.PKey{0xffff, 0x8001}}
}

// subnet runs real clients and a real server against a simulated SA, on a stepped clock.
type subnet struct {
	t      failer
	now    time.Time
	rand   *rand.Rand
	events timer.Heap[func()]
	// loses decides the fate of each MAD.
	loses func(from, to verbs.LID, m *mad.MAD) bool

	nodes []*node
	byLID map[verbs.LID]*node
	byGID map[verbs.GID]*node
	fresh verbs.LID // the last LID given out

	sa    *administrator
	pathd *node // nil without
	hosts []*host
}

func newSubnet(t failer, seed uint64) *subnet {
	s := &subnet{t: t, now: time.Unix(1e9, 0), rand: rand.New(rand.NewPCG(seed, 0)), byLID: map[verbs.LID]*node{}, byGID: map[verbs.GID]*node{}}
	s.sa = newAdministrator(s)
	return s
}

func (s *subnet) source() rand.Source { return rand.NewPCG(s.rand.Uint64(), 0) }

func (s *subnet) addNode() *node {
	n := &node{gid: verbs.GID{0xfe, 0x80}, mtu: verbs.MTU4096}
	binary.BigEndian.PutUint32(n.gid[12:], uint32(len(s.nodes)+1))
	n.alarm.Owner = func() { s.use(n, func() { n.machine.Tick(s.now) }) }
	s.nodes, s.byGID[n.gid] = append(s.nodes, n), n
	s.renumber(n)
	return n
}

func (s *subnet) setLID(n *node, lid verbs.LID) {
	delete(s.byLID, n.lid)
	if n.lid = lid; lid != 0 {
		s.byLID[lid] = n
	}
	if m, ok := n.machine.(interface {
		SetPort(time.Time, verbs.PortState)
	}); ok {
		s.use(n, func() { m.SetPort(s.now, n.state()) })
	}
}

func (s *subnet) renumber(n *node) {
	s.fresh++
	s.setLID(n, s.fresh)
}

// startPathd starts a server, in the place of any that ran before.
func (s *subnet) startPathd(key Key) *Server {
	if s.pathd == nil {
		s.pathd = s.addNode()
	}
	server := NewServer(ServerConfig{Key: key, Rand: s.source(), Notices: true})
	s.pathd.machine = server
	s.setLID(s.pathd, s.pathd.lid)
	return server
}

func (s *subnet) stopPathd() {
	s.pathd.machine = nil
	s.events.Stop(&s.pathd.alarm)
}

func (s *subnet) after(d time.Duration, f func()) { s.events.Set(&event{Owner: f}, s.now.Add(d)) }

// use calls on a node's machine, and then does what an owner must.
func (s *subnet) use(n *node, f func()) {
	f()
	for out, ok := n.machine.NextMAD(); ok; out, ok = n.machine.NextMAD() {
		s.send(n.lid, out.To.DLID, out.MAD)
	}
	if at := n.machine.Deadline(); !at.IsZero() {
		s.events.Set(&n.alarm, at)
	}
}

func (s *subnet) send(from, to verbs.LID, m mad.MAD) {
	if from == 0 || s.loses != nil && s.loses(from, to, &m) {
		return
	}
	if !mad.Method(m[3]).IsResponse() {
		binary.BigEndian.PutUint32(m[8:], 0x77) // as the kernel does
	}
	s.after(latency, func() {
		if n := s.byLID[to]; n != nil && n.machine != nil {
			s.use(n, func() { _ = n.machine.Receive(s.now, verbs.Source{LID: from, QPN: verbs.GSIQPN, PKey: 0xffff}, m[:]) })
		}
	})
}

func (s *subnet) run(d time.Duration) {
	end := s.now.Add(d)
	for next := s.events.Deadline(); !next.IsZero() && !next.After(end); next = s.events.Deadline() {
		if next.After(s.now) {
			s.now = next
		}
		f, _ := s.events.Expired(s.now)
		f()
	}
	s.now = end
}

// host is a daemon's share of a port: the SA's client, with pathd's if there is a pathd.
type host struct {
	*node
	sa     *sa.Client
	client *Client
	peers  []*node
}

var broadcast = verbs.GID{0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 12: 0xff, 0xff, 0xff, 0xff}

func (s *subnet) addHosts(n int) {
	for range n {
		s.hosts = append(s.hosts, &host{node: s.addNode()})
	}
}

// boot starts a host's daemon, in the place of any that ran before.
func (s *subnet) boot(h *host, key Key) {
	h.sa, h.machine = sa.New(sa.Config{Rand: s.source(), Notices: true}), h
	if s.pathd != nil {
		h.client = NewClient(h.sa, ClientConfig{Server: s.pathd.gid, Key: key, Rand: s.source(), Notices: true})
	}
	h.sa.Open(s.now, broadcast)
	s.setLID(h.node, h.lid)
}

// talk has a host use the path to each of its peers once a second.
func (s *subnet) talk(h *host) {
	s.use(h.node, func() {
		for _, peer := range h.peers {
			_, _ = h.sa.Path(s.now, keyTo(peer))
		}
	})
	s.after(time.Second, func() { s.talk(h) })
}

func keyTo(n *node) sa.PathKey { return sa.PathKey{DGID: n.gid, PKey: verbs.DefaultPKey} }

func (s *subnet) path(h *host, to *node) (p sa.Path, err error) {
	s.use(h.node, func() { p, err = h.sa.Path(s.now, keyTo(to)) })
	return p, err
}

// check uses every path to a live peer, and reports one that is missing or differs from the SA's.
func (s *subnet) check(supplied bool) (fault error) {
	for _, h := range s.hosts {
		for _, peer := range h.peers {
			if h.lid == 0 || peer.lid == 0 {
				continue
			}
			want := s.sa.record(h.node, peer, verbs.DefaultPKey).Path()
			if got, err := s.path(h, peer); err != nil || got.Path != want || supplied && !got.Supplied {
				fault = fmt.Errorf("%v has %+v (%w), want %+v", h.gid, got, err, want)
			}
		}
	}
	return fault
}

func (s *subnet) require(when string, supplied bool) {
	s.t.Helper()
	if err := s.check(supplied); err != nil {
		s.t.Fatalf("%s: %v", when, err)
	}
}

func (h *host) SetPort(now time.Time, p verbs.PortState) { h.sa.SetPort(now, p) }

func (h *host) Receive(now time.Time, from verbs.Source, b []byte) error {
	if mad.Class(b[1]) == Class {
		return h.client.Receive(now, from, b)
	}
	return h.sa.Receive(now, from, b)
}

func (h *host) Tick(now time.Time) {
	if h.sa.Tick(now); h.client != nil {
		h.client.Tick(now)
	}
}

func (h *host) Deadline() time.Time {
	if h.client == nil {
		return h.sa.Deadline()
	}
	return timer.Earliest(h.sa.Deadline(), h.client.Deadline())
}

func (h *host) NextMAD() (sa.Outgoing, bool) {
	for _, more := h.sa.NextEvent(); more; {
		_, more = h.sa.NextEvent()
	}
	if out, ok := h.sa.NextMAD(); ok || h.client == nil {
		return out, ok
	}
	return h.client.NextMAD()
}
