package subnet

import (
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

const preparing = "preparing the datagram QP"

// member is an interface's part in a partition of an InfiniBand subnet. It brings
// the UD QP and the TAP into line with what the administrator has granted.
type member struct {
	*paths
	*groups
	ib     *infiniBand
	config MemberConfig
	link   *sa.Link

	changed bool // the link or the port has, since the last turn
	terms   Terms
	want    ud.Keys // or none, while the port is not in the partition
	qp      ud.State
	reason  string // why there is no carrier, or empty

	tap       tuntap.Link
	followMTU bool
	carrier   bool // as the TAP was last told
	groupMTU  int  // the last that it was offered
	setting   bool // a job is telling it
}

func (ib *infiniBand) Join(now time.Time, c MemberConfig) Member {
	broadcast := arp.BroadcastMGID(c.Partition)
	m := &member{ib: ib, config: c, link: ib.sa.Open(now, broadcast), changed: true, terms: c.Terms, carrier: true, reason: preparing}
	m.paths, m.groups = newPaths(ib.sa, c), newGroups(m.link, broadcast, c)
	ib.members = append(ib.members, m)
	return m
}

func (m *member) Leave(now time.Time) {
	m.ib.members = slices.DeleteFunc(m.ib.members, func(other *member) bool { return other == m })
	m.reason = "the interface is ending"
	m.link.Close(now)
}

func (m *member) SetLink(now time.Time, link tuntap.Link, followMTU bool) {
	m.tap, m.followMTU = link, followMTU
	m.setLink(now, link.Up && link.Carrier)
}

func (m *member) SetQP(s ud.State) { m.qp = s }

func (m *member) Answer(now time.Time, gid verbs.GID) {
	if !gid.IsMulticast() {
		m.answer(now, gid)
		return
	}
	path, err := m.link.Group(now, gid)
	route := routeOf(path, err, drop.NoGroup)
	if m.reason != "" {
		route = ud.Route{Refused: true, Why: drop.LinkDown}
	}
	setRoute(m.config.Team, gid, route)
}

func (m *member) handle(now time.Time, e sa.Event) {
	switch {
	case e.Kind == sa.PathChanged:
		m.paths.changed(now, e.Key)
	case e.Kind == sa.Flushed:
		m.flushRoutes()
		m.flush(now)
	case e.Link != m.link:
	case e.Kind == sa.Attach, e.Kind == sa.Detach:
		if e.Kind == sa.Detach {
			e.MLID = 0
		}
		m.config.Team.Datagrams(func(_ time.Time, b *ud.Binding, _ *ud.Routes) { b.SetGroup(e.MGID, e.MLID) })
	case e.Kind == sa.GroupChanged:
		m.config.Team.Datagrams(func(now time.Time, _ *ud.Binding, rs *ud.Routes) { rs.Forget(now, e.MGID) })
	default:
		m.changed = true
	}
}

func (m *member) flushRoutes() {
	m.config.Team.Datagrams(func(now time.Time, _ *ud.Binding, rs *ud.Routes) { rs.Flush(now) })
}

func (m *member) turn(now time.Time) {
	if m.changed {
		m.changed = false
		m.takeTerms(now)
	}
	if reason := m.explain(); reason != m.reason {
		m.reason = reason
		m.flushRoutes()
		m.logCarrier()
	}
	m.setTAP()
	m.groups.turn(now)
}

// takeTerms gives the interface the keys and the MTU of its broadcast group.
func (m *member) takeTerms(now time.Time) {
	state, port, was, terms := m.link.State(), m.ib.state, m.want, m.terms
	if state.Fault == sa.NoFault {
		terms.QKey, terms.MTU = state.QKey, state.MTU
	}
	if index := port.PKeyIndex(m.config.Partition); index < 0 {
		m.want, terms.Index = ud.Keys{}, -1
	} else if state.Fault == sa.NoFault || was != (ud.Keys{}) {
		terms.Index, terms.PKey = index, port.PKeys[index]
		m.want = terms.Keys
	}
	terms.LoopbackKey = 0
	for _, key := range port.PKeys {
		if key.Admits(key) && (terms.LoopbackKey == 0 || key == m.config.Partition.Full()) {
			terms.LoopbackKey = key
		}
	}
	if want := m.want; want != was {
		m.ib.config.First.FlushHandles() // they name a partition by its place in the table
		m.config.Team.Datagrams(func(_ time.Time, b *ud.Binding, _ *ud.Routes) { b.SetKeys(want) })
	}
	if terms != m.terms {
		m.terms = terms
		m.config.TermsChanged(now, terms)
	}
}

// explain returns why the interface cannot have carrier, or nothing.
func (m *member) explain() string {
	switch state := m.link.State(); {
	case m.ib.renamed():
		return fmt.Sprintf("the subnet manager has changed the port's GID to %v, and so the interface's address", m.ib.state.GID)
	case state.Fault != sa.NoFault:
		return state.Reason
	case m.qp.Bound == m.want && m.want != ud.Keys{} && (m.reason == "" || m.qp.Attached):
		return ""
	case m.qp.Fault != "":
		return m.qp.Fault
	}
	return preparing
}

func (m *member) logCarrier() {
	switch {
	case m.reason == "":
		m.config.Log.Info("carrier", "lid", m.ib.state.LID, "datagram_mtu", m.terms.MTU.Bytes()-tx.HeaderLen)
	case m.reason != preparing && m.link.State().Fault != sa.Joining:
		m.config.Log.Warn("no carrier", "reason", m.reason)
	}
}

// setTAP gives the TAP its MTU and then its carrier.
func (m *member) setTAP() {
	if m.setting {
		return
	}
	on, was, mtu := m.reason == "", m.carrier, m.takeGroupMTU()
	if on == was && mtu == 0 {
		return
	}
	m.carrier, m.setting = on, true
	// These fail if the TAP is gone, which a worker finds out, or if its owner may not change it.
	m.config.Jobs.Start(func() {
		if mtu != 0 {
			_ = m.config.TAP.SetMTU(mtu)
		}
		if on != was {
			_ = m.config.TAP.SetCarrier(on)
		}
	}, func(time.Time) { m.setting = false })
}

// takeGroupMTU returns the MTU that the TAP is to get, once for each that the broadcast group has, or else 0.
// One that is a master's stays, and so does one that no group gives.
func (m *member) takeGroupMTU() int {
	if !m.followMTU {
		m.groupMTU = 0
		return 0
	}
	mtu := DatagramModeMTU(m.terms.MTU)
	given := []int{packet.MinIPv6MTU, DatagramModeMTU(verbs.MTU2048), DatagramModeMTU(verbs.MTU4096)}
	if m.reason != "" || mtu == m.groupMTU || m.tap.Master != "" || !slices.Contains(given, m.tap.MTU) {
		return 0
	}
	m.groupMTU = mtu
	return mtu
}

// DatagramModeMTU returns the MTU that suits an interface which sends only datagrams. It is never too small for IPv6.
func DatagramModeMTU(mtu verbs.MTU) int { return max(mtu.Bytes()-tx.HeaderLen, packet.MinIPv6MTU) }

func (m *member) Reason() string { return m.reason }

func (m *member) Status() *Status {
	ib, client := m.ib, m.ib.sa.Status()
	s := &Status{
		LID: ib.state.LID, SMLID: ib.state.SMLID, PKey: m.terms.PKey, QKey: m.terms.QKey, Pathd: ib.config.Pathd,
		SAAnswers: !client.Silent, Subscribed: client.Subscribed, Paths: client.Paths, Groups: client.Groups,
		PathQueries: client.PathQueries, Timeouts: client.Timeouts, Notices: client.Notices, Reregistrations: client.Reregistrations,
	}
	if ib.pathd != nil && ib.pathd.Err() != nil {
		s.PathdError = ib.pathd.Err().Error()
	}
	return s
}
