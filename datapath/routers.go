package datapath

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/packet"
)

const (
	// routeLife is how long a packet that a station forwarded says where its source is.
	routeLife = 30 * time.Second
	// copiesPerSecond bounds the copies, which routers that send them back would multiply.
	copiesPerSecond = 100
)

// routers guesses the station for an address that none has claimed. The peer chose
// a gateway, but its packet does not say which. What is kept here is apart from
// the table of guests, so that forwarded addresses can neither fill nor change that.
type routers struct {
	// routes has the latest sources, one for each digest. It is made at first use.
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

func (r *routers) slot(ip netip.Addr) *route {
	return &r.routes[digest(ip, packet.MAC{})%uint64(len(r.routes))]
}

// noteSource records a packet from mac whose source is no guest's address.
func (r *routers) noteSource(now time.Time, ip packet.IP, mac packet.MAC) {
	if r.routes == nil {
		r.routes = new([1024]route)
	}
	seen := route{ip.Src(), mac, now}
	*r.slot(seen.ip) = seen
	if forwarded(ip) && (mac == r.router.mac || now.Sub(r.router.at) >= routeLife) {
		r.router = seen
	}
}

// forwarded reports whether a packet's hop limit is none of those that stacks start with.
func forwarded(ip packet.IP) bool {
	hops := ip[7]
	if ip.Is4() {
		hops = ip[8]
	}
	return hops != 64 && hops != 128 && hops != 255
}

func (r *routers) mayCopy(now time.Time) bool {
	if now.Sub(r.copiesAt) >= time.Second {
		r.copies, r.copiesAt = 0, now
	}
	r.copies++
	return r.copies <= copiesPerSecond
}

// toRouter gives a packet for no guest to the station from which its destination
// last spoke. Failing that it goes to the router, or the host, with copies for the
// others that may be the peer's gateway: a station that does not forward ignores it.
func (i *Interface) toRouter(now time.Time, from *peer, eth packet.Ethernet, ip arrival) {
	r, dst := &i.guests.routers, ip.Dst()
	var others [1 + len(from.ips.resolved)]packet.MAC
	if r.routes != nil && r.slot(dst).ip == dst && now.Sub(r.slot(dst).at) < routeLife {
		eth.Dst = r.slot(dst).mac
	} else if i.guests.shared {
		if !r.router.at.IsZero() {
			eth.Dst = r.router.mac
		}
		if others[0] = i.link.MAC; from != nil {
			copy(others[1:], from.ips.resolved[:])
		}
	}
	i.writeIP(now, eth, ip)
	for n, mac := range others {
		if mac != (packet.MAC{}) && mac != eth.Dst && !slices.Contains(others[:n], mac) && r.mayCopy(now) {
			i.writeIP(now, packet.Ethernet{Dst: mac, Src: eth.Src, Type: eth.Type}, ip)
		}
	}
	if i.inquire(now, dst) {
		i.guests.hold(now, eth, ip)
	}
}
