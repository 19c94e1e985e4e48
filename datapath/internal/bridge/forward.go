// Package bridge finds the stations behind a TAP, such as the guests of a bridge.
// IPoIB carries no MACs, so a packet from the fabric finds its station by IP:
//
//   - An address that a station has claimed in ARP or NDP goes to that station.
//     If it stays silent it is asked for, and in the end has left.
//   - Any other is asked for too, and meanwhile goes to a router.
//
// The control loop keeps the [Guests], from ARP, NDP and samples of the traffic.
// Each worker has a [Forwarder], with a copy of where they are.
package bridge

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	// routeLife is how long a packet that a station forwarded says where its source is.
	routeLife = 30 * time.Second
	// copiesPerSecond bounds the copies, which routers that send them back would multiply.
	copiesPerSecond = 100
)

// Entry is where a guest is. The zero value is nowhere.
type Entry struct {
	Here bool
	MAC  packet.MAC // zero for the TAP's own, whatever that becomes
	Mute bool       // it has left questions unanswered
}

// Stations are the latest of ours that a peer has exchanged ARP or NDP with. Its gateway is among them.
type Stations [4]packet.MAC

// Note puts mac first.
func (s *Stations) Note(mac packet.MAC) {
	n := slices.Index(s[:], mac)
	if n < 0 {
		n = len(s) - 1
	}
	copy(s[1:], s[:n])
	s[0] = mac
}

// Forwarder chooses the station for each packet of one worker. The zero value knows of none.
type Forwarder struct {
	// Shared says that a frame has come from another MAC than the TAP's.
	// Otherwise the host is alone, and its own packets are not looked at.
	Shared bool

	guests    map[netip.Addr]Entry
	last      netip.Addr // that was looked up
	lastEntry Entry

	// The peer chose a gateway for an address that is no guest's, but its packet does not say which.
	// routes has the latest sources, one for each digest, so they can neither fill nor change guests.
	routes *[1024]route
	router route // the station that forwards, for as long as it keeps doing so

	copies   int
	copiesAt time.Time // when that count began
}

type route struct {
	ip  netip.Addr
	mac packet.MAC
	at  time.Time
}

// Set takes the control loop's word of a guest.
func (f *Forwarder) Set(ip netip.Addr, e Entry) {
	if f.guests == nil {
		f.guests = map[netip.Addr]Entry{}
	}
	if was := f.guests[ip]; was.MAC != (packet.MAC{}) && !e.Here {
		f.Forget(was.MAC)
	}
	f.guests[ip], f.last = e, netip.Addr{}
	if !e.Here {
		delete(f.guests, ip)
	}
}

// Forget drops the routes by a station. If it is still there, its next packets bring them back.
func (f *Forwarder) Forget(mac packet.MAC) {
	if f.router.mac == mac {
		f.router = route{}
	}
	for n := 0; f.routes != nil && n < len(f.routes); n++ {
		if f.routes[n].mac == mac {
			f.routes[n] = route{}
		}
	}
}

// SetShared takes the control loop's word on Shared. A host that is alone has no routes by others.
func (f *Forwarder) SetShared(shared bool) {
	f.Shared = shared
	if !shared {
		f.routes, f.router = nil, route{}
	}
}

// Find returns where a guest is.
func (f *Forwarder) Find(ip netip.Addr) Entry {
	if ip != f.last {
		f.last, f.lastEntry = ip, f.guests[ip]
	}
	return f.lastEntry
}

func (f *Forwarder) slot(ip netip.Addr) *route {
	return &f.routes[Digest(ip, packet.MAC{})%uint64(len(f.routes))]
}

// NoteSource takes the source of a unicast packet from a TAP that is shared, and whether that was [Forwarded].
func (f *Forwarder) NoteSource(now time.Time, src netip.Addr, mac packet.MAC, forwarded bool) {
	seen := route{src, mac, now}
	if f.Find(seen.ip).Here || seen.ip.IsUnspecified() {
		return
	}
	if f.routes == nil {
		f.routes = new([1024]route)
	}
	*f.slot(seen.ip) = seen
	if forwarded && (mac == f.router.mac || now.Sub(f.router.at) >= routeLife) {
		f.router = seen
	}
}

// Forwarded reports whether a packet's hop limit is none of those that stacks start with.
func Forwarded(ip packet.IP) bool {
	hops := ip[7]
	if ip.Is4() {
		hops = ip[8]
	}
	return hops != 64 && hops != 128 && hops != 255
}

// Route appends to macs the stations for a packet that is no guest's: the one from which its
// destination last spoke. Failing that it is the router, or the host, and then the
// others that may be the peer's gateway: a station that does not forward ignores its copy.
func (f *Forwarder) Route(macs []packet.MAC, now time.Time, dst netip.Addr, host packet.MAC, gateways Stations) []packet.MAC {
	switch {
	case f.routes != nil && f.slot(dst).ip == dst && now.Sub(f.slot(dst).at) < routeLife:
		return append(macs, f.slot(dst).mac)
	case !f.Shared:
		return append(macs, host)
	case f.router.at.IsZero():
		macs = append(macs, host)
	default:
		macs = append(macs, f.router.mac)
	}
	if now.Sub(f.copiesAt) >= time.Second {
		f.copies, f.copiesAt = 0, now
	}
	for _, mac := range [...]packet.MAC{host, gateways[0], gateways[1], gateways[2], gateways[3]} {
		if mac != (packet.MAC{}) && !slices.Contains(macs, mac) && f.copies < copiesPerSecond {
			macs = append(macs, mac)
			f.copies++
		}
	}
	return macs
}
