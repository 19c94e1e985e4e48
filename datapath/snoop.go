package datapath

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/internal/timer"
)

const (
	maxSnooped = 1024
	// Guests are queried every mostQuery, and no more often than leastQuery.
	// A group is kept for snoopLife after a report, and for leaveLife after a leave.
	leastQuery, mostQuery = time.Second, 2 * time.Minute
	snoopLife, leaveLife  = 2*mostQuery + 2*mostListing, 5 * time.Second
)

// snooping follows the multicast groups of guests, which the kernel does not list
// for the TAP, by their IGMP and MLD. A member has to join them on their behalf.
type snooping struct {
	reported           map[netip.Addr]time.Time // with when each is given up
	queryAt, queriedAt time.Time                // the first is zero for at once
}

func (m *member) listSoon() { m.listAt = timer.Earliest(m.listAt, m.listedAt.Add(leastListing)) }

func (m *member) querySoon() {
	if soon := m.queriedAt.Add(leastQuery); soon.Before(m.queryAt) {
		m.queryAt = soon
	}
	m.listSoon()
}

// snoop takes in a multicast packet from the TAP.
func (m *member) snoop(now time.Time, ip packet.IP) {
	if ip.Memberships(func(group netip.Addr, member bool) {
		switch _, known := m.reported[group]; {
		case member && (known || len(m.reported) < maxSnooped):
			m.reported[group] = now.Add(snoopLife)
		case member:
			m.ifc.explain("groups", "guests are in more multicast groups than are joined for them")
		case known: // another guest may still want it
			m.reported[group] = timer.Earliest(m.reported[group], now.Add(leaveLife))
			m.querySoon()
		}
	}) {
		m.listSoon()
	}
}

// query asks the stations for their groups, if that is due: when the link comes up,
// since they may have joined before we started, and from then on if there are any.
// It is a broadcast, which a bridge does not take for a querier's.
func (m *member) query(now time.Time) {
	i := m.ifc
	switch {
	case !i.link.Up || !i.link.Carrier:
		m.queryAt = time.Time{}
	case now.Before(m.queryAt):
		m.listAt = timer.Earliest(m.listAt, m.queryAt)
	case m.queryAt.IsZero() || m.hasGuests():
		m.queriedAt, m.queryAt = now, now.Add(mostQuery)
		eth := packet.Ethernet{Dst: packet.Broadcast, Src: i.agent(), Type: packet.IPv4}
		i.write(eth, packet.PutIGMPQuery(i.guests.request[:]))
		eth.Type = packet.IPv6
		i.write(eth, packet.PutMLDQuery(i.guests.request[:], i.agentIP()))
	}
}

func (m *member) hasGuests() bool { return m.ifc.guests.shared || len(m.reported) > 0 }

// withGuests adds the guests' groups to the TAP's own, the most needed first.
func (m *member) withGuests(now time.Time, own []netip.Addr) []netip.Addr {
	guests := &m.ifc.guests
	maps.DeleteFunc(m.reported, func(group netip.Addr, until time.Time) bool {
		return now.After(until) || !guests.shared && slices.Contains(own, group)
	})
	if !m.hasGuests() {
		return own
	}
	all := append(slices.Clip(own), netip.AddrFrom4([4]byte{224, 0, 0, 1}), netip.IPv6LinkLocalAllNodes()) // which nobody reports
	for _, g := range guests.all {
		if g.here() && g.ip.Is6() {
			all = append(all, arp.SolicitedNode(g.ip))
		}
	}
	return append(all, slices.SortedFunc(maps.Keys(m.reported), netip.Addr.Compare)...)
}
