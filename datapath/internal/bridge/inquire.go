package bridge

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

const (
	// A guest that has been sent to for guestSilence, with nothing heard, is asked
	// for every askEvery. After guestTries without an answer it has left.
	guestSilence = 500 * time.Millisecond
	askEvery     = 200 * time.Millisecond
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
	write func(tuntap.Header, []byte)
	pacer Pacer

	// probes are the latest addresses that stations have checked before taking them.
	probes [32]route
	// held are the latest packets that led to a question, for whoever answers.
	held [8]struct {
		header tuntap.Header
		ip     packet.IP
		at     time.Time
	}
	nextProbe, nextHeld int
}

func (q *inquiries) noteProbe(now time.Time, ip netip.Addr, mac packet.MAC) {
	q.nextProbe = (q.nextProbe + 1) % len(q.probes)
	q.probes[q.nextProbe] = route{ip, mac, now}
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

// hold keeps a copy of a packet that went to h.Dst for want of a better guess.
func (q *inquiries) hold(now time.Time, h tuntap.Header, ip packet.IP) {
	q.nextHeld = (q.nextHeld + 1) % len(q.held)
	held := &q.held[q.nextHeld]
	held.header, held.ip, held.at = h, slices.Clone(ip), now
}

// release gives the packets for ip to the station that has turned out to have it.
func (q *inquiries) release(now time.Time, ip netip.Addr, mac packet.MAC) {
	for n := range q.held {
		h := &q.held[n]
		if now.Sub(h.at) >= tx.Lifetime || h.ip.Dst() != ip {
			continue
		}
		if h.header.Dst != mac {
			h.header.Dst = mac
			q.write(h.header, h.ip)
		}
		h.at, h.ip = time.Time{}, nil
	}
}

// request asks behind the TAP for target, in the name of the station src at mac. A zero to is all that may have it.
func (gs *Guests) request(mac packet.MAC, src, target netip.Addr, to packet.MAC) {
	buffer := make([]byte, arp.MaxRequestLen)
	t, n, group := arp.HostRequest(buffer, mac, src, target)
	if to == (packet.MAC{}) {
		to = packet.MulticastMAC(group)
	}
	gs.write(tuntap.Header{Ethernet: packet.Ethernet{Dst: to, Src: gs.Agent.MAC, Type: t}}, buffer[:n])
}

// ask asks who has ip, and reports whether it did. A station that is checking that address would take the question for a rival's.
func (gs *Guests) ask(now time.Time, ip netip.Addr) bool {
	_, probing := gs.prober(now, ip)
	if !probing {
		gs.request(gs.Agent.MAC, gs.Agent.Source(ip), ip, packet.MAC{})
	}
	return !probing
}

// Inquire asks, at a bounded pace, who has an address that is no guest's, and reports whether it did.
func (gs *Guests) Inquire(now time.Time, ip netip.Addr) bool {
	if g := gs.byIP[ip]; g != nil && now.Sub(g.leftAt) < handover {
		return false
	}
	return gs.pacer.Allow(now, Digest(ip, packet.MAC{})) && gs.ask(now, ip)
}

// missing is told of packets to a guest, and reports whether it seems to have left lately.
func (gs *Guests) missing(now time.Time, g *guest) bool {
	switch {
	case !g.here():
		return now.Sub(g.leftAt) < referFor
	case g.askAt.IsZero():
		g.askAt = now.Add(guestSilence)
	case now.Before(g.askAt):
	case g.unanswered == guestTries:
		gs.left(now, g)
	default:
		g.askAt = now.Add(askEvery)
		if gs.ask(now, g.ip) {
			g.unanswered++
			gs.sync(g)
		}
	}
	return g.mute()
}

// routedBy is told of packets that go to a guest's MAC for another address. If nothing comes from there, it may have another MAC.
func (gs *Guests) routedBy(now time.Time, g *guest) {
	g.routedAt = cmp.Or(g.routedAt, now)
	if now.Sub(g.routedAt) >= guestSilence {
		g.askAt = cmp.Or(g.askAt, now)
		gs.missing(now, g)
	}
}

// Introduce asks a guest that has moved here for its address, in the name of each of the
// others, and the reverse. It knew them by the TAP's MAC, and they it by its old host's.
func (gs *Guests) Introduce(ip netip.Addr) {
	mac, left := gs.MACOf(ip), introductions
	for _, other := range gs.Addresses() {
		if at := gs.MACOf(other); left > 0 && other.Is4() == ip.Is4() && at != mac {
			left--
			gs.request(at, other, ip, mac)
			gs.request(mac, ip, other, at)
		}
	}
}
