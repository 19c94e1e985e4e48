package datapath

import (
	"errors"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// The host's memberships are listed when it reports one by IGMP or MLD, but no
// more often than leastListing. Some it never reports, so mostListing finds those.
const (
	leastListing = 20 * time.Millisecond
	mostListing  = 10 * time.Second
)

// groups is a member's multicast.
type groups struct {
	listAt, listedAt time.Time
	listing          bool
	tooMany          bool // that has been logged

	// The QP is to be attached to what is joined. They can differ only in the groups that are unsettled.
	joined, attached map[verbs.GID]verbs.LID
	unsettled        map[verbs.GID]struct{}

	waiting map[verbs.GID][]message // for a join
	ready   map[verbs.GID]struct{}  // those of which there is news

	snooping
}

func newGroups() groups {
	return groups{
		joined: map[verbs.GID]verbs.LID{}, attached: map[verbs.GID]verbs.LID{}, unsettled: map[verbs.GID]struct{}{},
		waiting: map[verbs.GID][]message{}, ready: map[verbs.GID]struct{}{},
		snooping: snooping{reported: map[netip.Addr]time.Time{}},
	}
}

func (ib *infiniBand) multicast(now time.Time, i *Interface, m message) {
	member, mgid := i.member, i.member.broadcast
	// A MAC holds too few bits of the group.
	if wire := i.port.wire(m).Data; etherType(wire) != packet.ARP {
		ip := packet.IP(wire[headerLen:])
		mgid = arp.MGID(mgid, ip.Dst())
		member.snoop(now, ip)
	}
	switch path, err := member.link.Group(now, mgid); {
	case member.reason != "":
		i.discard(m, drop.LinkDown)
	case errors.Is(err, sa.ErrPending), err == nil && len(member.waiting[mgid]) > 0:
		if q := ib.hold(i, member.waiting[mgid], m); len(q) > 0 {
			member.waiting[mgid] = q
		}
	case err != nil:
		i.discard(m, drop.NoGroup)
	default:
		i.ud.send(now, m, path, verbs.MulticastQPN, i.qkey)
	}
}

func (m *member) turnGroups(now time.Time) {
	for mgid := range m.ready {
		q := m.waiting[mgid]
		delete(m.waiting, mgid)
		delete(m.ready, mgid)
		m.ib.release(now, m.ifc, q, func(held message) { m.ib.multicast(now, m.ifc, held) })
	}
	if due(m.listAt, now) && !m.listing {
		m.list(now)
	}
}

// list has the administrator's client follow the memberships of the host and its guests.
func (m *member) list(now time.Time) {
	i := m.ifc
	m.listing, m.listedAt, m.listAt = true, now, now.Add(mostListing)
	m.query(now)
	var ips []netip.Addr
	var err error
	i.port.jobs.start(func() { ips, err = i.tap.Groups() }, func() {
		if m.listing = false; err != nil {
			return // the last list stands until the next
		}
		var mgids []verbs.GID
		now := i.port.config.clock()
		for _, ip := range m.withGuests(now, ips) {
			if !ip.IsInterfaceLocalMulticast() {
				mgids = append(mgids, arp.MGID(m.broadcast, ip))
			}
		}
		err := m.link.SetGroups(now, mgids)
		if err != nil && !m.tooMany {
			i.port.config.Log.Warn("not all of the host's multicast groups are joined", "interface", i.link.Name, "reason", err)
		}
		m.tooMany = err != nil
	})
}

// listKernelGroups tells the administrator's client of the kernel's groups, if it is asking.
func (ib *infiniBand) listKernelGroups(now time.Time) {
	p := ib.port
	list, closing := p.config.KernelGroups, p.jobs.stopped()
	if ib.listingKernel && !closing || !ib.sa.BeginListing() {
		return
	}
	switch {
	case list == nil:
		ib.sa.SetKernelGroups(now, sa.KernelGroups{Complete: true})
	case closing: // no packet waits any more
		ib.sa.SetKernelGroups(now, list())
	default:
		var groups sa.KernelGroups
		ib.listingKernel = true
		p.jobs.start(func() { groups = list() }, func() {
			ib.listingKernel = false
			ib.sa.SetKernelGroups(p.config.clock(), groups)
		})
	}
}

// reattach takes one step toward the QP's being in the groups that are joined, and reports whether there was one.
func (m *member) reattach() bool {
	if len(m.unsettled) > 0 && m.resettle(m.broadcast) {
		return true // first, since a card has room for only so many
	}
	for mgid := range m.unsettled {
		if m.resettle(mgid) {
			return true
		}
	}
	return false
}

func (m *member) resettle(mgid verbs.GID) bool {
	switch want, have := m.joined[mgid], m.attached[mgid]; {
	case want == have:
		delete(m.unsettled, mgid)
		return false
	case have != 0:
		m.change(func() error { return m.qp.Detach(mgid, have) }, func() { delete(m.attached, mgid) })
	default:
		m.change(func() error { return m.qp.Attach(mgid, want) }, func() { m.attached[mgid] = want })
	}
	return true
}
