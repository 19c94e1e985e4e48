package datapath

import (
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// retrySetup is the wait after the card has refused a change to the UD QP.
const retrySetup = time.Second

const preparing = "preparing the datagram QP"

// member is an interface's part in a partition of an InfiniBand subnet. It brings
// the UD QP and the TAP's carrier into line with what the administrator has granted.
type member struct {
	ib        *infiniBand
	ifc       *Interface
	link      *sa.Link
	qp        verbs.ReservedUD
	broadcast verbs.GID

	changed     bool // the link or the port has, since the last turn
	want, bound keys
	busy        bool // a set-up job has the QP
	retryAt     time.Time
	fault       error // of the last such job

	reason         string // why there is no carrier, or empty
	carrier        bool   // as the TAP was last told
	settingCarrier bool
	groupMTU       int // the last that the TAP was offered

	groups
}

// keys are what a UD QP is bound to. The zero value is none.
type keys struct {
	index int // in the port's partition table
	pkey  verbs.PKey
	qkey  verbs.QKey
}

func (ib *infiniBand) open(i *Interface) (_ verbs.UD, err error) {
	m := &member{ib: ib, ifc: i, broadcast: arp.BroadcastMGID(i.config.PKey), changed: true, carrier: true, reason: preparing, groups: newGroups()}
	if i.share.aside(func() { m.qp, err = ib.device.ReserveUD(udSendDepth, udRecvDepth) }); err != nil {
		return nil, err
	}
	// Until the group tells, the MTU is the one that all must support (RFC 4391 §7).
	i.member, i.mtu, i.senders = m, min(verbs.MTU2048, ib.port.info.MTU), map[sender]*peer{}
	return m.qp, nil
}

func (ib *infiniBand) serve(i *Interface) {
	i.member.link = ib.sa.Open(ib.port.config.clock(), i.member.broadcast)
	ib.members = append(ib.members, i.member)
}

func (ib *infiniBand) shut(now time.Time, i *Interface) bool {
	m := i.member
	if at := slices.Index(ib.members, m); at >= 0 {
		ib.members, m.reason = slices.Delete(ib.members, at, at+1), "the interface is ending"
		m.link.Close(now)
	}
	lose := func(held message) { i.discard(held, drop.LinkDown) }
	for _, q := range m.waiting {
		ib.release(now, i, q, lose)
	}
	clear(m.waiting)
	for _, p := range i.peers.byMAC {
		ib.release(now, i, p.unrouted, lose)
		p.unrouted = nil
	}
	return !m.busy && !m.listing && !m.settingCarrier
}

func (*infiniBand) linkChanged(i *Interface) { i.member.listAt = i.port.config.clock() }

func (m *member) handle(e sa.Event) {
	switch e.Kind {
	case sa.Attach:
		m.joined[e.MGID], m.unsettled[e.MGID] = e.MLID, struct{}{}
	case sa.Detach:
		delete(m.joined, e.MGID)
		m.unsettled[e.MGID] = struct{}{}
	case sa.GroupChanged:
		m.ready[e.MGID] = struct{}{}
	default:
		m.changed = true
	}
}

func (m *member) turn(now time.Time) {
	if m.ifc.stage != serving {
		return
	}
	if m.changed {
		m.changed = false
		m.takeTerms(now)
	}
	if due(m.retryAt, now) {
		m.retryAt = time.Time{}
	}
	for progress := !m.ifc.repair.waiting(now); progress && !m.busy && m.retryAt.IsZero(); {
		progress = m.rekey() || m.reattach()
	}
	m.showCarrier()
	m.turnGroups(now)
}

func (m *member) deadline() time.Time {
	next := timer.Earliest(m.retryAt, m.ifc.repair.at)
	if m.listing {
		return next
	}
	return timer.Earliest(next, m.listAt)
}

// takeTerms gives the interface the keys and the MTU of its broadcast group.
func (m *member) takeTerms(now time.Time) {
	i, state, port := m.ifc, m.link.State(), m.ib.state
	was := m.want
	if state.Fault == sa.NoFault {
		m.want.qkey, i.qkey, i.mtu = state.QKey, state.QKey, state.MTU
	}
	if index := port.PKeyIndex(i.config.PKey); index < 0 {
		m.want = keys{}
	} else if state.Fault == sa.NoFault || was != (keys{}) {
		m.want.index, m.want.pkey, i.pkey = index, port.PKeys[index], port.PKeys[index]
	}
	if m.want.index == was.index && m.want.pkey == was.pkey {
		return
	}
	// QPs and address handles name a partition by its place in the table.
	i.listen()
	i.port.handles.flush()
	for _, p := range i.peers.byID {
		if p == nil {
			continue
		}
		for _, c := range append(slices.Clone(p.in), p.out) {
			if c != nil {
				c.fail(now, "the partition table has changed")
			}
		}
	}
}

// change runs one set-up call on the QP, and then done if it worked.
func (m *member) change(work func() error, done func()) {
	var err error
	m.busy = true
	m.ifc.port.setup(func() { err = work() }, func() {
		m.busy = false
		if err == nil {
			m.fault = nil
			done()
			return
		}
		port := m.ifc.port
		now := port.config.clock()
		if m.fault == nil {
			port.config.Log.Error("the card refuses a change, which will be tried again", "interface", m.ifc.link.Name, "reason", err)
		}
		m.fault, m.retryAt = err, now.Add(retrySetup)
	})
}

// rekey takes the next step toward the keys that are wanted, and reports whether there was one.
func (m *member) rekey() bool {
	ud, want := m.ifc.ud, m.want
	switch {
	case m.bound != keys{} && (m.bound != want || ud.stopped()):
		ud.stop()
		m.change(m.qp.Unbind, func() { m.bound = keys{} })
	case m.bound != want && ud.drained():
		m.change(func() error { return m.qp.Bind(want.pkey, want.qkey) }, func() {
			m.bound = want
			ud.resume()
		})
	default:
		return false
	}
	return true
}

// explain returns why the interface cannot have carrier, or nothing.
func (m *member) explain() string {
	switch state := m.link.State(); {
	case m.ib.renamed():
		return fmt.Sprintf("the subnet manager has changed the port's GID to %v, and so the interface's address: start again", m.ib.state.GID)
	case state.Fault != sa.NoFault:
		return state.Reason
	case m.bound == m.want && m.bound != keys{} && (m.reason == "" || m.attached[m.broadcast] != 0):
		return ""
	case m.fault != nil:
		return m.fault.Error()
	}
	return preparing
}

func (m *member) showCarrier() {
	i := m.ifc
	if reason := m.explain(); reason != m.reason {
		switch m.reason = reason; {
		case reason == "":
			i.port.config.Log.Info("carrier", "interface", i.link.Name, "lid", m.ib.state.LID, "datagram_mtu", i.datagramMTU())
		case reason != preparing && m.link.State().Fault != sa.Joining:
			i.port.config.Log.Warn("no carrier", "interface", i.link.Name, "reason", reason)
		}
	}
	if m.settingCarrier {
		return
	}
	on, was, mtu := m.reason == "", m.carrier, m.takeGroupMTU()
	if on == was && mtu == 0 {
		return
	}
	m.carrier, m.settingCarrier = on, true
	// These fail if the TAP is gone, which the loop finds out, or if its owner may not change it.
	i.port.jobs.start(func() {
		if mtu != 0 {
			_ = i.tap.SetMTU(mtu)
		}
		if on != was {
			_ = i.tap.SetCarrier(on)
		}
	}, func() { m.settingCarrier = false })
}

// takeGroupMTU returns the MTU that the TAP is to get, once for each that the broadcast group has, or else 0.
// That is in datagram mode, and unless the MTU was asked for, is a master's, or is one that no group gives.
func (m *member) takeGroupMTU() int {
	i, mtu := m.ifc, m.ifc.DefaultMTU()
	if i.config.Mode != Datagram || i.config.FixedMTU {
		m.groupMTU = 0
		return 0
	}
	given := []int{packet.MinIPv6MTU, verbs.MTU2048.Bytes() - headerLen, verbs.MTU4096.Bytes() - headerLen}
	if m.reason != "" || mtu == m.groupMTU || i.link.Master != "" || !slices.Contains(given, i.link.MTU) {
		return 0
	}
	m.groupMTU = mtu
	return mtu
}

func (ib *infiniBand) describe(i *Interface, s *Status) {
	status := ib.sa.Status()
	s.Carrier, s.CarrierReason = s.Carrier && i.member.reason == "", i.member.reason
	s.Subnet = &SubnetStatus{
		LID: ib.state.LID, SMLID: ib.state.SMLID, PKey: i.pkey, QKey: i.qkey,
		SAAnswers: !status.Silent, Subscribed: status.Subscribed, Paths: status.Paths, Groups: status.Groups,
		PathQueries: status.PathQueries, Timeouts: status.Timeouts, Notices: status.Notices, Reregistrations: status.Reregistrations,
	}
	if service := ib.service; service != nil {
		s.Subnet.Pathd = ib.port.config.Pathd
		if err := service.Err(); err != nil {
			s.Subnet.PathdError = err.Error()
		}
	}
}
