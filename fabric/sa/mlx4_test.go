package sa

import (
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// mlx4 treats a function's MCMemberRecords as drivers/infiniband/hw/mlx4/mcg.c does while SR-IOV is on.
type mlx4 struct {
	sa      *model // whose port is the physical function
	groups  map[verbs.GID]*samad.MemberRecord
	dropped int
}

func (d *mlx4) multiplex(m samad.Message) (answer samad.Message, ok bool) {
	if m.Attribute != samad.AttrMember || m.Method == mad.MethodGetTable {
		return d.sa.answer(m), true
	}
	r, _ := samad.ParseMember(m.Data)
	g := d.groups[r.MGID]
	toWire := func() samad.Message {
		own, wire := r, m
		own.PortGID = d.sa.port.GID
		wire.Data = own.Append(nil)
		return d.sa.answer(wire)
	}
	switch {
	case m.Method == mad.MethodSet && (g == nil || r.JoinState&^g.JoinState != 0):
		answer = toWire()
		if m.Status = answer.Status; m.Status == samad.OK {
			granted, _ := samad.ParseMember(answer.Data)
			g, d.groups[r.MGID] = &granted, &granted
		}
	case m.Method == mad.MethodSet: // the port's membership need not change
	case m.Method != mad.MethodDelete || g == nil:
		d.dropped++
		return samad.Message{}, false
	case r.JoinState&^g.JoinState != 0:
		m.Status = samad.InvalidRequest
	default:
		toWire()
		if g.JoinState &^= r.JoinState; g.JoinState == 0 {
			delete(d.groups, r.MGID)
		}
	}
	if g != nil {
		granted := *g
		granted.PortGID = r.PortGID
		m.Data = granted.Append(nil)
	}
	m.Method = mad.MethodGet.Response() // even for a Delete
	return m, true
}

func newMlx4Rig(t *testing.T, function verbs.GID) *rig {
	r := newRig(t, Config{Notices: true})
	r.mlx4 = &mlx4{sa: r.sa, groups: map[verbs.GID]*samad.MemberRecord{}}
	port := r.sa.port
	port.GID = function
	r.SetPort(r.now, port)
	return r
}

func TestMlx4WithSRIOV(t *testing.T) {
	for name, c := range map[string]struct {
		function verbs.GID
		// It takes one to tell a virtual function from a subnet manager that has restarted.
		reregistrations uint64
	}{"physical function": {gid("fe80::11"), 0}, "virtual function": {gid("fe80::12"), 1}} {
		t.Run(name, func(t *testing.T) {
			r := newMlx4Rig(t, c.function)
			before := r.Status().Reregistrations
			r.sa.create(mgid(2), verbs.MTU2048)
			l := r.up(mgid(1))
			r.run(15 * time.Second)
			r.wantGroup(l, mgid(2), ErrPending)
			r.wantGroup(l, mgid(3), ErrPending) // which does not exist
			subscriptions := r.count(mad.MethodSet, samad.AttrInformInfo)
			r.run(time.Minute)
			r.wantGroup(l, mgid(1), nil)
			r.wantGroup(l, mgid(2), nil)

			_ = l.SetGroups(r.now, nil)
			r.run(time.Hour)
			equal(t, "states", r.sa.state(mgid(1))|r.sa.state(mgid(2)), 0)
			equal(t, "leaves", r.leaves(), 2)
			equal(t, "MADs that the driver dropped", r.mlx4.dropped, 0)
			equal(t, "subscriptions", r.count(mad.MethodSet, samad.AttrInformInfo), subscriptions)
			equal(t, "tables that were acknowledged", r.acks, r.count(mad.MethodGetTable, samad.AttrMember))
			equal(t, "status", r.Status(), Status{Subscribed: true, Groups: 1, Reregistrations: before + c.reregistrations})
		})
	}
}

func TestMlx4RefusalIsDiagnosed(t *testing.T) {
	r := newMlx4Rig(t, gid("fe80::12"))
	delete(r.sa.groups, broadcast)
	l := r.Open(r.now, broadcast)
	r.run(moment)
	equal(t, "fault", l.State().Fault, NoBroadcastGroup)
}

func TestTwoRestartsAreNotTakenForAProxy(t *testing.T) {
	r := newRig(t, Config{Notices: true})
	l := r.up(mgid(1))
	r.sa.refuse = func(m samad.Message) samad.Status {
		if m.Method == mad.MethodGetTable && !l.proxied() {
			r.sa.restart()
		}
		return samad.OK
	}
	r.run(10*time.Second + moment)
	equal(t, "proxied", l.proxied(), true)
	r.sa.refuse = nil
	r.run(10*time.Second + moment)
	equal(t, "proxied in the end", l.proxied(), false)
	r.wantGroup(l, mgid(1), nil)
	equal(t, "subscriptions", len(r.sa.subscribed), 5)
}
