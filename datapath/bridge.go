package datapath

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

// IPoIB carries no MACs, so a packet from the fabric finds its station by IP:
//
//   - An address that a station has claimed in ARP or NDP goes to that station.
//     If it stays silent it is asked for, and in the end has left (inquire.go).
//   - Any other is asked for too, and meanwhile goes to a router (routers.go).

// guests is all that an interface knows of the stations behind its TAP.
type guests struct {
	// shared says that a frame has come from another MAC than the TAP's.
	// Until then the host is alone, and its own packets are not looked at.
	shared bool

	guestTable
	inquiries
	routers

	// What the log has told of: kinds of trouble, and EtherTypes without a name.
	explained map[string]struct{}
	others    map[packet.EtherType]bool
}

// admit takes note of a frame's sender, and reports whether the frame is for the fabric.
func (i *Interface) admit(eth packet.Ethernet, m message) bool {
	if eth.Src == i.link.MAC {
		return true
	}
	if isAgent(eth.Src) {
		i.explain("loop", "another ipoibd interface is bridged to the same Ethernet, and spanning tree cannot cross IPoIB: take one of them out")
		i.discard(m, drop.Loop)
		return false
	}
	if !i.guests.shared && i.member != nil {
		i.member.querySoon()
	}
	i.guests.shared = true
	return true
}

// stationSaid takes in ARP or NDP from the TAP.
func (i *Interface) stationSaid(now time.Time, eth packet.Ethernet, said arp.Message) {
	if !said.Claims.IsValid() {
		if said.Seeks.Is4() {
			i.guests.noteProbe(now, said.Seeks, eth.Src)
		}
		return
	}
	mac := said.At
	if mac == (packet.MAC{}) || mac.IsMulticast() {
		mac = eth.Src
	}
	if mac == i.link.MAC {
		mac = packet.MAC{}
	}
	arrived := !i.guests.find(said.Claims).here()
	g, full := i.guests.claim(now, said.Claims, mac)
	if full {
		i.drops[drop.GuestLimit]++
		i.explain("guests", "the table of guests is full, so idle ones are forgotten and new ones may be slow to reach")
	}
	if g == nil {
		return
	}
	g.untold = isAgent(eth.Dst) && (arrived || g.untold)
	if arrived {
		i.welcome(now, g)
	}
}

// stationSent takes note of an IP packet from a TAP that is shared.
func (i *Interface) stationSent(now time.Time, eth packet.Ethernet, ip packet.IP) {
	src := ip.Src()
	switch g := i.guests.find(src); {
	case g.here():
		if i.macOf(g) == eth.Src {
			g.usedAt = now
			g.heard()
		}
	case !eth.Dst.IsMulticast() && !src.IsUnspecified():
		i.guests.noteSource(now, ip, eth.Src)
		i.inquire(now, src)
	}
}

// peerSaid takes in a claim that a peer has made in ARP or NDP.
func (i *Interface) peerSaid(now time.Time, p *peer, ip netip.Addr) {
	p.claim(ip)
	if g := i.guests.find(ip); g.here() {
		g.leftAt = now
	}
}

// stationNamed returns the MAC that our own address stands for in ARP or NDP from the
// fabric, and the one to which ARP must go if it came by unicast.
func (i *Interface) stationNamed(now time.Time, said arp.Message) (self, to packet.MAC) {
	named := i.guests.find(said.Names)
	self, to = i.macOf(named), i.macOf(named)
	if !named.here() && (i.guests.shared || said.Seeks.IsValid()) {
		to = packet.Broadcast
	}
	if said.Seeks.IsValid() {
		if asker := i.guests.find(said.Claims); asker.here() { // another host asks in its name
			self = i.macOf(asker)
		}
	} else if !said.Names.IsValid() && said.Claims.Is4() {
		if prober, ok := i.guests.prober(now, said.Claims); ok {
			self, to = prober, prober
		}
	}
	return self, to
}

// toStation gives a packet that came by unicast to the station that it is for. Its peer may be nil.
func (i *Interface) toStation(now time.Time, from *peer, eth packet.Ethernet, ip arrival) {
	dst := ip.Dst()
	g := i.guests.find(dst)
	if g != nil && i.guests.shared && i.missing(now, g) && from != nil {
		i.refer(now, from, ip.IP)
	}
	switch {
	case g.here():
		g.usedAt, eth.Dst = now, i.macOf(g)
		i.writeIP(now, eth, ip)
	case dst == i.agentIP(): // an answer to us, from which we have learned
	case !dst.IsGlobalUnicast() && !dst.IsLinkLocalUnicast():
		if i.guests.shared {
			eth.Dst = packet.MulticastMAC(dst)
		}
		i.writeIP(now, eth, ip)
	default:
		i.toRouter(now, from, eth, ip)
	}
}

// writeIP splits what is too long for the TAP, which a bridge would drop in silence.
// Only a datagram can be, since a connection's sender knows our MTU.
func (i *Interface) writeIP(now time.Time, eth packet.Ethernet, ip arrival) {
	if len(ip.IP) <= i.link.MTU || !i.guests.shared || ip.work != (tuntap.Virtio{}) {
		i.writeArrival(eth, ip)
		return
	}
	p := i.port
	p.fragmentID++
	fragments, err := ip.ForceFragment(i.link.MTU, p.fragmentID)
	if err != nil {
		i.drops[drop.TooBig]++
		return
	}
	s, ok := p.pool.Get(now)
	if !ok {
		i.drops[drop.QueueFull]++
		return
	}
	for body := p.body(s); fragments.More(); {
		i.write(eth, body[:fragments.Next(body)])
	}
	p.pool.Put(s)
}

// isLocal reports whether a frame for a MAC that is no peer's is one that a bridge
// has flooded while it looks for one of its own stations.
func (i *Interface) isLocal(now time.Time, dst packet.MAC, ip packet.IP) bool {
	g := i.guests.find(ip.Dst())
	return g.here() && i.macOf(g) == dst && !i.missing(now, g)
}
