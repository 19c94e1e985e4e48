package subnet

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// MinListing spaces the listings of the host's memberships, each of which follows a report by IGMP or MLD.
	MinListing = 20 * time.Millisecond
	// MaxListing is the time after which one is made anyway, since the host never reports some.
	MaxListing = 10 * time.Second

	maxSnooped = 1024
	// Guests are queried every maxQuery, and no more often than minQuery.
	// A group is kept for snoopLife after a report, and for leaveLife after a leave.
	minQuery, maxQuery   = time.Second, 2 * time.Minute
	snoopLife, leaveLife = 2*maxQuery + 2*MaxListing, 5 * time.Second
)

// groups has a member join the multicast groups of the host, which the kernel lists for the
// TAP, and those of its guests, which it follows by their IGMP and MLD.
type groups struct {
	link      *sa.Link
	broadcast verbs.GID
	config    MemberConfig
	up        bool // the TAP is, and has carrier

	listAt, listedAt time.Time
	listing          bool
	tooMany          bool // that has been logged

	reported           map[netip.Addr]time.Time // with when each is given up
	queryAt, queriedAt time.Time                // the first is zero for at once
}

func newGroups(link *sa.Link, broadcast verbs.GID, c MemberConfig) *groups {
	return &groups{link: link, broadcast: broadcast, config: c, reported: map[netip.Addr]time.Time{}}
}

func (g *groups) setLink(now time.Time, up bool) { g.up, g.listAt = up, now }

func (g *groups) deadline() time.Time {
	if g.listing {
		return time.Time{}
	}
	return g.listAt
}

func (g *groups) GuestsChanged(query bool) {
	if soon := g.queriedAt.Add(minQuery); query && soon.Before(g.queryAt) {
		g.queryAt = soon
	}
	g.listAt = timer.Earliest(g.listAt, g.listedAt.Add(MinListing))
}

func (g *groups) Snoop(now time.Time, ip packet.IP) {
	left := false
	ip.Memberships(func(group netip.Addr, member bool) {
		switch _, known := g.reported[group]; {
		case member && (known || len(g.reported) < maxSnooped):
			g.reported[group] = now.Add(snoopLife)
		case member:
			g.config.Explain("groups", "guests are in more multicast groups than are joined for them")
		case known: // another guest may still want it
			g.reported[group], left = timer.Earliest(g.reported[group], now.Add(leaveLife)), true
		}
	})
	g.GuestsChanged(left)
}

// turn has the administrator's client follow the memberships, if that is due.
func (g *groups) turn(now time.Time) {
	if !loop.Due(g.deadline(), now) {
		return
	}
	g.listing, g.listedAt, g.listAt = true, now, now.Add(MaxListing)
	g.query(now)
	var ips []netip.Addr
	var err error
	g.config.Jobs.Start(func() { ips, err = g.config.TAP.Groups() }, func(now time.Time) {
		g.listing = false
		if err == nil { // or else the last list stands until the next
			g.join(now, g.withGuests(now, ips))
		}
	})
}

func (g *groups) join(now time.Time, ips []netip.Addr) {
	var mgids []verbs.GID
	for _, ip := range ips {
		if !ip.IsInterfaceLocalMulticast() {
			mgids = append(mgids, arp.MGID(g.broadcast, ip))
		}
	}
	err := g.link.SetGroups(now, mgids)
	if err != nil && !g.tooMany {
		g.config.Log.Warn("not all of the host's multicast groups are joined", "reason", err)
	}
	g.tooMany = err != nil
}

// query asks the stations for their groups, if that is due: when the link comes up,
// since they may have joined before we started, and from then on if there are any.
// It is a broadcast, which a bridge does not take for a querier's.
func (g *groups) query(now time.Time) {
	switch {
	case !g.up:
		g.queryAt = time.Time{}
	case now.Before(g.queryAt):
		g.listAt = timer.Earliest(g.listAt, g.queryAt)
	case g.queryAt.IsZero() || g.hasGuests():
		g.queriedAt, g.queryAt = now, now.Add(maxQuery)
		agent, buffer := g.config.Guests.Agent, make([]byte, packet.MaxQueryLen)
		h := tuntap.Header{Ethernet: packet.Ethernet{Dst: packet.Broadcast, Src: agent.MAC, Type: packet.IPv4}}
		g.config.Write(h, packet.PutIGMPQuery(buffer))
		h.Type = packet.IPv6
		g.config.Write(h, packet.PutMLDQuery(buffer, agent.IP))
	}
}

func (g *groups) hasGuests() bool { return g.config.Guests.Shared || len(g.reported) > 0 }

// withGuests adds the guests' groups to the TAP's own, the most needed first.
func (g *groups) withGuests(now time.Time, own []netip.Addr) []netip.Addr {
	guests := g.config.Guests
	maps.DeleteFunc(g.reported, func(group netip.Addr, until time.Time) bool {
		return now.After(until) || !guests.Shared && slices.Contains(own, group)
	})
	if !g.hasGuests() {
		return own
	}
	all := append(slices.Clip(own), netip.AddrFrom4([4]byte{224, 0, 0, 1}), netip.IPv6LinkLocalAllNodes()) // which nobody reports
	for _, ip := range guests.Addresses() {
		if ip.Is6() {
			all = append(all, arp.SolicitedNode(ip))
		}
	}
	return append(all, slices.SortedFunc(maps.Keys(g.reported), netip.Addr.Compare)...)
}
