package sa

import (
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestBroadcastGroupGivesTheLink(t *testing.T) {
	for _, c := range []struct {
		table []verbs.PKey
		want  verbs.PKey
	}{{[]verbs.PKey{0x8001, 0x7fff}, 0x7fff}, {[]verbs.PKey{0x7fff, 0xffff}, 0xffff}} {
		r := newRig(t, Config{})
		r.sa.port.PKeys = c.table
		r.SetPort(r.now, r.sa.port)
		l := r.up(mgid(1))
		equal(t, "state", l.State(), LinkState{PKey: c.want, QKey: 0xb1b, MTU: verbs.MTU2048, SL: 1})
		equal(t, "Linux's masks", [2]samad.Mask{r.sent[0].Mask, r.sent[1].Mask}, [2]samad.Mask{0x10083, 0x173f7})
		r.resolve(peer(1))
		path, _ := r.path(peer(1))
		group, _ := l.Group(r.now, mgid(1))
		equal(t, "keys", [3]verbs.PKey{path.PKey, group.PKey, r.pathToSA().PKey}, [3]verbs.PKey{c.want, c.want, c.want})
	}
}

func TestFaultsHeal(t *testing.T) {
	port := func(change func(*verbs.PortState)) func(*rig) {
		return func(r *rig) { p := r.sa.port; change(&p); r.SetPort(r.now, p) }
	}
	for _, c := range []struct {
		fault  Fault
		reason string
		cause  func(*rig)
	}{
		{NoSM, "no subnet manager has set up", port(func(p *verbs.PortState) { p.Active, p.LID, p.SMLID = false, 0, 0 })},
		{NoSM, "at LID 1 does not answer", func(r *rig) { r.delay = lost }},
		{PortDown, "not active", port(func(p *verbs.PortState) { p.Active = false })},
		{NoPKey, "P_Key 0xffff is not in", port(func(p *verbs.PortState) { p.PKeys = []verbs.PKey{0x8001} })},
		{NoBroadcastGroup, "no broadcast group ff12:401b:ffff::ffff:ffff", func(r *rig) { delete(r.sa.groups, broadcast) }},
		{GroupMTUTooLarge, "4096, is above the port's, 2048", func(r *rig) { r.sa.create(broadcast, verbs.MTU4096) }},
		{GroupMTUTooLarge, "2048, is above the port's, 1024", port(func(p *verbs.PortState) { p.MTU = verbs.MTU1024 })},
		{JoinRefused, "denied", func(r *rig) { r.sa.refuse = func(samad.Message) samad.Status { return samad.Denied } }},
	} {
		for _, wasUp := range []bool{false, true} {
			t.Run(c.reason, func(t *testing.T) {
				r := newRig(t, Config{Notices: true})
				var l *Link
				if wasUp {
					l = r.up(mgid(1))
					r.sa.restart()
				}
				if c.cause(r); !wasUp {
					l = r.Open(r.now, broadcast)
					_ = l.SetGroups(r.now, []verbs.GID{mgid(1)})
				}
				r.run(10 * time.Minute)
				switch s := l.State(); {
				case wasUp && (r.Status().Silent || c.fault == JoinRefused): // nothing says that the link is broken
					equal(t, "fault", s.Fault, NoFault)
					r.Reregister(r.now)
				case s.Fault != c.fault || !strings.Contains(s.Reason, c.reason) || len(r.attached) != 0:
					t.Fatalf("state %+v, attached to %v", s, r.attached)
				}
				if len(r.sent) > 650 || r.events[LinkChanged] > 3 {
					t.Errorf("%d MADs and %v in ten minutes", len(r.sent), r.events)
				}

				r.delay, r.sa.refuse = prompt, nil
				r.sa.restart()
				r.SetPort(r.now, r.sa.port)
				r.run(maxAfterRefusal + moment)
				r.wantGroup(l, broadcast, nil)
				r.wantGroup(l, mgid(1), nil)
				equal(t, "attachments", len(r.attached), 2)
				equal(t, "subscriptions", len(r.sa.subscribed), 5)
			})
		}
	}
}

func TestReregistration(t *testing.T) {
	for name, trigger := range map[string]func(*rig){
		"event":    func(r *rig) { r.Reregister(r.now) },
		"new LID":  func(r *rig) { r.sa.port.LID++; r.SetPort(r.now, r.sa.port) },
		"new SM":   func(r *rig) { r.sa.port.SMLID++; r.SetPort(r.now, r.sa.port) },
		"no event": func(r *rig) { r.run(10 * time.Second) },
		"trouble":  func(r *rig) { r.Stale(r.now, peer(2)) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Config{Notices: true})
			l := r.up(mgid(1))
			r.resolve(peer(1))
			r.SetPort(r.now, r.sa.port) // no change
			clear(r.events)
			r.sa.restart()
			trigger(r)
			r.run(moment)
			r.wantGroup(l, broadcast, nil)
			r.wantGroup(l, mgid(1), nil)
			equal(t, "attached at the new MLID", r.attached[attachment{l, mgid(1)}], r.sa.groups[mgid(1)].MLID)
			equal(t, "subscriptions", len(r.sa.subscribed), 5)
			equal(t, "flushes, and changes of carrier", [2]int{r.events[Flushed], r.events[LinkChanged]}, [2]int{1, 0})
			equal(t, "status", r.Status(), Status{Subscribed: true, Groups: 2, PathQueries: 1, Reregistrations: 1})
		})
	}
}

func TestGroupWithOtherValuesIsTakenAsItIs(t *testing.T) {
	r := newRig(t, Config{})
	r.sa.create(mgid(1), verbs.MTU1024)
	l := r.up(mgid(1))
	r.run(firstWait)
	p, _ := l.Group(r.now, mgid(1))
	equal(t, "MTU", p.MTU, verbs.MTU1024)
}

func TestSendOnly(t *testing.T) {
	r := newRig(t, Config{Notices: true})
	l, g := r.up(), mgid(1)
	appears := func(trap samad.Trap) {
		t.Helper()
		r.sa.create(g, verbs.MTU2048)
		r.report(samad.GIDNotice(trap, g))
		r.wantGroup(l, g, ErrPending)
		r.run(moment)
		r.wantGroup(l, g, nil)
	}
	r.wantGroup(l, g, ErrPending)
	r.run(moment)
	r.wantGroup(l, g, ErrNoGroup)
	appears(samad.TrapGroupCreated)
	appears(samad.TrapGroupDeleted)
	equal(t, "state", r.sa.state(g), samad.SendOnly)
	equal(t, "attachments", len(r.attached), 1)

	r.run(sendOnlyLife + 30*time.Second)
	equal(t, "state when idle", r.sa.state(g), 0)

	appears(samad.TrapGroupCreated)
	_ = l.SetGroups(r.now, []verbs.GID{g})
	r.wantGroup(l, g, nil)
	r.run(moment)
	equal(t, "state as a member", r.sa.state(g), samad.SendOnly|samad.FullMember)
	_ = l.SetGroups(r.now, nil)
	r.run(moment)
	equal(t, "state after leaving", r.sa.state(g), 0)
}

func TestGroupsAreBounded(t *testing.T) {
	r := newRig(t, Config{})
	l := r.up()
	for n := range maxSendOnly {
		r.wantGroup(l, mgid(n), ErrPending)
	}
	r.wantGroup(l, mgid(maxSendOnly), ErrLimit)
	r.run(time.Second)
	r.wantGroup(l, mgid(maxSendOnly), ErrPending)
	equal(t, "groups", len(l.groups), 1+maxSendOnly)

	var many []verbs.GID
	for n := range maxMemberships + 1 {
		many = append(many, mgid(n))
	}
	equal(t, "SetGroups", l.SetGroups(r.now, many), ErrLimit)
	r.run(time.Second)
	equal(t, "joined", r.Status().Groups, 1+maxMemberships)
}

func TestRefusedUnPathSubscriptionIsHarmless(t *testing.T) {
	r := newRig(t, Config{Notices: true})
	r.sa.refuse = func(m samad.Message) samad.Status {
		if info, _ := samad.ParseInform(m.Data); m.Attribute == samad.AttrInformInfo && info.Trap == samad.TrapUnPath {
			return samad.InvalidRequest
		}
		return samad.OK
	}
	r.up()
	r.run(time.Hour)
	if n := r.count(mad.MethodSet, samad.AttrInformInfo); !r.Status().Subscribed || n > 35 {
		t.Errorf("%+v after %d requests", r.Status(), n)
	}
}
