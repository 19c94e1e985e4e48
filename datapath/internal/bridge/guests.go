package bridge

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

// Config is how [Guests] reaches the stations and the workers.
type Config struct {
	Agent Agent
	// Write gives the TAP a frame, and Publish tells every [Forwarder] where a guest is.
	Write   func(tuntap.Header, []byte)
	Publish func(netip.Addr, Entry)
	// Full is told of each claim that met a full table.
	Full func()
	// SharedChanged says that Shared has, and Moved that a station has another MAC.
	SharedChanged func(shared bool)
	Moved         func(from, to packet.MAC)
}

// Guests is all that an interface knows of the stations behind its TAP.
type Guests struct {
	Agent Agent
	// MAC is the TAP's own, and Shared as for a [Forwarder].
	MAC    packet.MAC
	Shared bool

	table
	inquiries
	sharing
	config Config
}

// NewGuests returns an empty table.
func NewGuests(c Config) *Guests {
	t := table{byIP: map[netip.Addr]*guest{}, byMAC: map[packet.MAC]*guest{}, publish: c.Publish}
	return &Guests{Agent: c.Agent, table: t, inquiries: inquiries{write: c.Write}, config: c}
}

// Has reports whether an address is behind the TAP.
func (gs *Guests) Has(ip netip.Addr) bool { return gs.byIP[ip].here() }

// MACOf returns the MAC at which a guest is, or the TAP's for one that is not here.
func (gs *Guests) MACOf(ip netip.Addr) packet.MAC {
	if g := gs.byIP[ip]; g.here() {
		return cmp.Or(g.mac, gs.MAC)
	}
	return gs.MAC
}

// Answers reports whether a guest is at mac, and has left no questions unanswered.
func (gs *Guests) Answers(ip netip.Addr, mac packet.MAC) bool {
	return gs.Has(ip) && gs.MACOf(ip) == mac && !gs.byIP[ip].mute()
}

// AddressOf returns an address of a station, in the family of like.
func (gs *Guests) AddressOf(mac packet.MAC, like netip.Addr) (netip.Addr, bool) {
	for _, g := range gs.all {
		if g.here() && cmp.Or(g.mac, gs.MAC) == mac && g.ip.Is4() == like.Is4() {
			return g.ip, true
		}
	}
	return netip.Addr{}, false
}

// Addresses returns all that are behind the TAP.
func (gs *Guests) Addresses() (ips []netip.Addr) {
	for _, g := range gs.all {
		if g.here() {
			ips = append(ips, g.ip)
		}
	}
	return ips
}

// Untold reports whether only we have heard a guest's claim, so that peers may think it elsewhere. Told ends that.
func (gs *Guests) Untold(ip netip.Addr) bool { return gs.Has(ip) && gs.byIP[ip].untold }

// Told says that a peer has been told where a guest is.
func (gs *Guests) Told(ip netip.Addr) { gs.byIP[ip].untold = false }

// Said takes in ARP or NDP from the TAP, and reports whether its sender's address has just come here.
func (gs *Guests) Said(now time.Time, eth packet.Ethernet, said arp.Message) (arrived bool) {
	if !said.Claims.IsValid() {
		if said.Seeks.Is4() {
			gs.noteProbe(now, said.Seeks, eth.Src)
		}
		return false
	}
	mac := said.At
	if mac == (packet.MAC{}) || mac.IsMulticast() {
		mac = eth.Src
	}
	if mac == gs.MAC {
		mac = packet.MAC{}
	}
	arrived, was := !gs.Has(said.Claims), gs.MACOf(said.Claims)
	g, full := gs.claim(now, said.Claims, mac)
	if full {
		gs.config.Full()
	}
	if g == nil {
		return false
	}
	g.untold = IsAgent(eth.Dst) && (arrived || g.untold)
	if arrived {
		gs.release(now, g.ip, gs.MACOf(g.ip))
	} else if is := gs.MACOf(g.ip); is != was {
		gs.config.Moved(was, is)
	}
	return arrived
}

// Sent takes a sample of the IP packets from a TAP that is shared.
func (gs *Guests) Sent(now time.Time, eth packet.Ethernet, src netip.Addr) {
	if station := gs.byMAC[eth.Src]; station != nil {
		station.routedAt = time.Time{}
	}
	switch g := gs.byIP[src]; {
	case !g.here() && !eth.Dst.IsMulticast() && !src.IsUnspecified():
		gs.Inquire(now, src)
	case g.here() && gs.MACOf(src) == eth.Src:
		g.usedAt = now
		gs.heard(g)
	}
}

// Delivered takes a sample of the packets for a station, which h gives, and reports whether its
// address seems to have left lately. If that is no guest's, ip must be the whole packet.
func (gs *Guests) Delivered(now time.Time, dst netip.Addr, h tuntap.Header, ip packet.IP) (missing bool) {
	g := gs.byIP[dst]
	missing = g != nil && gs.Shared && gs.missing(now, g)
	if station := gs.byMAC[h.Dst]; station != nil && !g.here() {
		gs.routedBy(now, station)
	}
	switch {
	case !g.here() && len(ip) > 0:
		if gs.Inquire(now, dst) {
			gs.hold(now, h, ip)
		}
	case g.here() && len(ip) > 0 && h.Dst != gs.MACOf(dst): // it came just after the packet
		h.Dst = gs.MACOf(dst)
		gs.write(h, ip)
	case g.here():
		g.usedAt = now
	}
	return missing
}

// Claimed says that a peer has claimed an address in ARP or NDP.
func (gs *Guests) Claimed(now time.Time, ip netip.Addr) {
	if g := gs.byIP[ip]; g.here() {
		gs.left(now, g)
	}
}

// Named returns the MAC that our own address stands for in ARP or NDP from the
// fabric, and the one to which ARP must go if it came by unicast.
func (gs *Guests) Named(now time.Time, said arp.Message) (self, to packet.MAC) {
	self = gs.MACOf(said.Names)
	to = self
	if !gs.Has(said.Names) && (gs.Shared || said.Seeks.IsValid()) {
		to = packet.Broadcast
	}
	if said.Seeks.IsValid() && gs.Has(said.Claims) { // another host asks in its name
		self = gs.MACOf(said.Claims)
	} else if !said.Seeks.IsValid() && !said.Names.IsValid() && said.Claims.Is4() {
		if prober, ok := gs.prober(now, said.Claims); ok {
			self, to = prober, prober
		}
	}
	return self, to
}

// Status is an IP address behind the interface, as on a bridge.
type Status struct {
	IP  netip.Addr `json:"ip"`
	MAC packet.MAC `json:"mac"`
}

// Status leaves out the addresses at the TAP's own MAC, and those that no longer answer.
func (gs *Guests) Status() []Status {
	list := []Status{}
	for _, g := range gs.all {
		if mac := gs.MACOf(g.ip); mac != gs.MAC && !g.mute() {
			list = append(list, Status{g.ip, mac})
		}
	}
	slices.SortFunc(list, func(a, b Status) int { return a.IP.Compare(b.IP) })
	return list
}
