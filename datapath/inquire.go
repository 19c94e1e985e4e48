package datapath

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/packet"
)

const (
	// A guest that has been sent to for guestSilence, with nothing heard, is asked
	// for at twice that pace. After guestTries without an answer it has left.
	guestSilence = 500 * time.Millisecond
	guestTries   = 4
	// referFor is how long the peers that send to a guest that has left are helped to find it.
	referFor = time.Minute
	// handover is how long an address that has left is not asked for. Its old owner
	// may hold it a moment longer, and the answer would draw peers back.
	handover = 2 * time.Second
	// probeLife outlasts a station's check that an address is free (RFC 5227 §2.1.1).
	probeLife = 5 * time.Second
	// introductions bounds the guests that one which has moved here is told of.
	introductions = 64
)

// inquiries is the state of the questions that an interface asks about its guests.
type inquiries struct {
	behind, abroad pacer // of those asked behind the TAP, and on the fabric
	request        [max(arp.MaxRequestLen, packet.MaxQueryLen)]byte

	// probes are the latest addresses that stations have checked before taking them.
	probes [32]struct {
		ip  netip.Addr
		mac packet.MAC
		at  time.Time
	}
	// held are the latest packets that led to a question, for whoever answers.
	held [8]struct {
		packet.Ethernet
		ip arrival
		at time.Time
	}
	nextProbe, nextHeld int
}

// agentPrefix begins the MAC from which an interface speaks to its own guests. It
// cannot use the TAP's, which a bridge keeps for the host.
var agentPrefix = [4]byte{0x02, 'i', 'b', 'd'}

func isAgent(mac packet.MAC) bool { return [4]byte(mac[:]) == agentPrefix }

func (i *Interface) agent() packet.MAC {
	mac := i.address.MAC()
	copy(mac[:], agentPrefix[:])
	return mac
}

// agentIP is an IPv6 address for questions that are in no station's name.
func (i *Interface) agentIP() netip.Addr {
	ip := [16]byte{0xfe, 0x80, 8: 'i', 'b'}
	*(*packet.MAC)(ip[10:]) = i.address.MAC()
	return netip.AddrFrom16(ip)
}

// nobody returns the source of a question for target that is in no station's name.
func (i *Interface) nobody(target netip.Addr) netip.Addr {
	if target.Is4() {
		return netip.IPv4Unspecified()
	}
	return i.agentIP()
}

func (q *inquiries) noteProbe(now time.Time, ip netip.Addr, mac packet.MAC) {
	q.nextProbe = (q.nextProbe + 1) % len(q.probes)
	p := &q.probes[q.nextProbe]
	p.ip, p.mac, p.at = ip, mac, now
}

// prober returns the station that was the last to check whether ip is free.
func (q *inquiries) prober(now time.Time, ip netip.Addr) (packet.MAC, bool) {
	for age := range len(q.probes) {
		if p := &q.probes[(q.nextProbe+len(q.probes)-age)%len(q.probes)]; p.ip == ip && now.Sub(p.at) < probeLife {
			return p.mac, true
		}
	}
	return packet.MAC{}, false
}

// askStations asks behind the TAP who has ip, and reports whether it did. A station
// that is checking that address would take the question for a rival's.
func (i *Interface) askStations(now time.Time, ip netip.Addr) bool {
	if _, probing := i.guests.prober(now, ip); probing {
		return false
	}
	t, n, group := arp.HostRequest(i.guests.request[:], i.agent(), i.nobody(ip), ip)
	i.write(packet.Ethernet{Dst: packet.MulticastMAC(group), Src: i.agent(), Type: t}, i.guests.request[:n])
	return true
}

// inquire is askStations for an address that is no guest's, at a bounded pace.
func (i *Interface) inquire(now time.Time, ip netip.Addr) bool {
	if g := i.guests.find(ip); g != nil && now.Sub(g.leftAt) < handover {
		return false
	}
	return i.guests.behind.allow(now, digest(ip, packet.MAC{})) && i.askStations(now, ip)
}

// hold keeps a copy of a packet that went to eth.Dst for want of a better guess.
func (q *inquiries) hold(now time.Time, eth packet.Ethernet, ip arrival) {
	q.nextHeld = (q.nextHeld + 1) % len(q.held)
	h := &q.held[q.nextHeld]
	h.Ethernet, h.ip, h.at = eth, arrival{IP: append(h.ip.IP[:0], ip.IP...), work: ip.work}, now
}

// missing is called for each packet to a guest, and reports whether it seems to have left lately.
func (i *Interface) missing(now time.Time, g *guest) bool {
	switch {
	case !g.here():
		return now.Sub(g.leftAt) < referFor
	case g.askAt.IsZero():
		g.askAt = now.Add(guestSilence)
	case now.Before(g.askAt):
	case g.unanswered == guestTries:
		g.leftAt = now
	default:
		if g.askAt = now.Add(guestSilence / 2); i.askStations(now, g.ip) {
			g.unanswered++
		}
	}
	return g.mute()
}

// refer asks the fabric for a guest that has left, in the name of a peer that still
// sends to it here. The guest's answer goes to that peer, and mends its entry.
func (i *Interface) refer(now time.Time, p *peer, ip packet.IP) {
	dst := ip.Dst()
	if !p.resolved() || !i.guests.abroad.allow(now, digest(dst, p.mac)) {
		return
	}
	switch src, ok := p.ownIP(ip.Src()); {
	case !ok: // it has made no claim since we started
		i.request(now, i.address, i.nobody(dst), ip.Src())
	case src != dst:
		i.request(now, p.address, src, dst)
	}
}

// welcome sees to a guest that was not here before.
func (i *Interface) welcome(now time.Time, g *guest) {
	mac := i.macOf(g)
	for n := range i.guests.held {
		if h := &i.guests.held[n]; now.Sub(h.at) < freshFor && h.ip.Dst() == g.ip {
			if h.at = (time.Time{}); h.Dst != mac {
				i.writeIP(now, packet.Ethernet{Dst: mac, Src: h.Src, Type: h.Type}, h.ip)
			}
		}
	}
	if i.member != nil && g.ip.Is6() {
		i.member.listSoon()
	}
	if i.peers.disown(g.ip) && i.guests.shared {
		i.introduce(g)
	}
}

// introduce asks a guest that has moved here for its address, in the name of each of the
// others, and the reverse. It knew them by the TAP's MAC, and they it by its old host's.
func (i *Interface) introduce(g *guest) {
	ask := func(from, to *guest) {
		t, n, _ := arp.HostRequest(i.guests.request[:], i.macOf(from), from.ip, to.ip)
		i.write(packet.Ethernet{Dst: i.macOf(to), Src: i.agent(), Type: t}, i.guests.request[:n])
	}
	left := introductions
	for _, other := range i.guests.all {
		if left > 0 && other.here() && other.ip.Is4() == g.ip.Is4() && i.macOf(other) != i.macOf(g) {
			left--
			ask(other, g)
			ask(g, other)
		}
	}
}
