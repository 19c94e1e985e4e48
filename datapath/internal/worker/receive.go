package worker

import (
	"cmp"
	"errors"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/dhcp4"
	"github.com/ipoibd/ipoibd/internal/wire/gro"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// arrival is an IP packet on its way to the TAP.
type arrival struct {
	packet.IP
	work tuntap.Virtio // that its sender has left on it
}

// host is a link's queue of the TAP, and the stations behind it.
type host struct {
	bridge.Forwarder
	tap     TAP
	agent   bridge.Agent
	drops   *drop.Counts
	in, out tuntap.Header
	written bool // a frame was, in this turn
	samples *samples
	tunnels tuntap.Tunnels
	// gro holds TCP segments until the turn's arrivals have all been taken. It is nil without offloads.
	gro *gro.Coalescer
}

func (h *host) write(eth packet.Ethernet, ip arrival) {
	switch {
	case h.gro == nil:
		h.writeFrame(eth, ip)
	case ip.work == tuntap.Virtio{}:
		h.gro.Add(eth, ip.IP)
	default:
		h.gro.FlushBefore(ip.IP)
		h.writeFrame(eth, ip)
	}
}

func (h *host) flush() {
	if h.gro != nil {
		h.gro.Flush()
	}
}

func (h *host) writeCoalesced(eth packet.Ethernet, ip packet.IP, work packet.Offload) {
	a := arrival{IP: ip}
	if work != packet.NoOffload {
		u, _ := ip.Offloaded(work) // it is whole TCP
		a.work = tx.Virtio(&u)
	}
	h.writeFrame(eth, a)
}

func (h *host) writeFrame(eth packet.Ethernet, ip arrival) {
	h.in, h.written = tuntap.Header{Virtio: ip.work, Ethernet: eth}, true
	CountWrite(h.drops, h.tap.Write(&h.in, ip.IP))
}

// CountWrite counts the failure, if any, of a write to a TAP.
func CountWrite(drops *drop.Counts, err error) {
	switch {
	case err == nil:
	case errors.Is(err, tuntap.ErrDown), errors.Is(err, tuntap.ErrGone):
		drops[drop.LinkDown]++
	default:
		drops[drop.HostRefused]++
	}
}

// noteSource takes a packet from a TAP that is shared, and reports whether a sample of it is due.
func (h *host) noteSource(now time.Time, eth packet.Ethernet, ip packet.IP) bool {
	if !eth.Dst.IsMulticast() {
		h.NoteSource(now, ip.Src(), eth.Src, bridge.Forwarded(ip))
	}
	return h.samples.due(now, bridge.Digest(ip.Src(), eth.Dst))
}

// receiveMessage takes a message that came on a connection.
func (l *Link) receiveMessage(now time.Time, c *Conn, wire []byte) {
	eth, ip, ok := l.open(now, c.peer, c.peer.MAC, &verbs.Source{}, &l.rc.Received, wire)
	if !ok {
		return
	}
	if c.grantor != nil {
		c.grantor.Carried(now, ip.FlowHash(), len(ip))
	}
	a := arrival{IP: ip}
	a.work, ok = tx.ToVirtio(ip, wire[tx.HeaderLen+len(ip):], c.terms.Offloads)
	switch {
	case !ok:
		l.account.Drops[drop.BadMessage]++
	case l.index != 0 && dhcp4.IsMessage(ip):
		l.handOff(0, handoff{step: toHost, eth: eth}, ip)
	case a.work.InnerNetwork != 0:
		l.deliverTunnelled(now, c.peer, eth, a)
	default:
		l.deliverIP(now, c.peer, eth, a)
	}
}

// open counts a message from the interface src, which need not be a known peer, and returns its packet if that is plain IP.
func (l *Link) open(now time.Time, p *peer, src packet.MAC, from *verbs.Source, count *tx.Volume, wire []byte) (packet.Ethernet, packet.IP, bool) {
	if len(wire) < tx.HeaderLen {
		l.account.Drops[drop.BadMessage]++
		return packet.Ethernet{}, nil, false
	}
	eth, body := packet.Ethernet{Dst: l.settings.MAC, Src: src, Type: tx.Type(wire)}, wire[tx.HeaderLen:]
	count.Count(len(body))
	if p != nil {
		p.counts.Received.Count(len(body))
		p.noteHeard(now)
	}
	switch {
	case arp.Translates(eth.Type, body):
		l.punt(Event{Kind: Resolution, Header: tuntap.Header{Ethernet: eth}, From: *from}, body)
	case eth.Type == packet.IPv4 || eth.Type == packet.IPv6:
		ip, err := packet.ParseIP(eth.Type, body)
		if err != nil {
			l.account.Drops[drop.BadMessage]++
		}
		return eth, ip, err == nil
	default:
		l.account.Drops[drop.UnsupportedProtocol]++
		l.report(Event{Kind: Unsupported, Header: tuntap.Header{Ethernet: packet.Ethernet{Type: eth.Type}}}, nil)
	}
	return eth, nil, false
}

// deliverIP gives a packet that came by unicast to the station that it is for. Its peer may be nil.
func (l *Link) deliverIP(now time.Time, p *peer, eth packet.Ethernet, ip arrival) {
	if l.datagrams != nil && dhcp4.Concerns(ip.IP) {
		var client packet.MAC
		ip.IP, client = l.datagrams.dhcp.ToHost(ip.IP)
		if client != (packet.MAC{}) {
			eth.Dst = client
			l.writeIP(now, eth, ip)
			return
		}
	}
	if p != nil && p.mayUseSRQ() {
		// Over UD too: a connection's first segments come that way, with its window scale.
		l.srq.Inbound(now, p.id, ip.IP)
	}
	dst := ip.Dst()
	switch g := l.host.Find(dst); {
	case g.Here:
		eth.Dst = l.stationMAC(g)
		l.writeIP(now, eth, ip)
		if l.host.Shared {
			l.noteDelivery(now, tuntap.Header{Ethernet: eth}, ip.IP, nil)
		}
	case dst == l.host.agent.IP: // an answer to us, from which we have learned
	case !dst.IsGlobalUnicast() && !dst.IsLinkLocalUnicast():
		if l.host.Shared {
			eth.Dst = packet.MulticastMAC(dst)
		}
		l.writeIP(now, eth, ip)
	default:
		l.deliverToRouter(now, p, eth, ip)
	}
}

func (l *Link) deliverToRouter(now time.Time, p *peer, eth packet.Ethernet, ip arrival) {
	var gateways bridge.Stations
	if p != nil {
		gateways = p.Stations
	}
	var room [2 + len(gateways)]packet.MAC
	macs := l.host.Route(room[:0], now, ip.Dst(), l.settings.MAC, gateways)
	for _, eth.Dst = range macs {
		l.writeIP(now, eth, ip)
	}
	eth.Dst = macs[0]
	l.noteDelivery(now, tuntap.Header{Virtio: ip.work, Ethernet: eth}, ip.IP, ip.IP)
}

func (l *Link) stationMAC(g bridge.Entry) packet.MAC { return cmp.Or(g.MAC, l.settings.MAC) }

func (l *Link) noteDelivery(now time.Time, h tuntap.Header, ip packet.IP, whole []byte) {
	if l.host.samples.due(now, ^bridge.Digest(ip.Dst(), h.Src)) {
		l.report(Event{Kind: Delivered, Header: h, Src: ip.Src(), Dst: ip.Dst()}, whole)
	}
}

// writeIP splits what is too long for the TAP, which a bridge would drop in silence.
// Only a datagram can be, since a connection's sender knows our MTU.
func (l *Link) writeIP(now time.Time, eth packet.Ethernet, ip arrival) {
	if len(ip.IP) <= l.settings.MTU || !l.host.Shared || ip.work != (tuntap.Virtio{}) {
		l.host.write(eth, ip)
		return
	}
	why, ok := l.account.Fragment(now, ip.IP, l.settings.MTU, func(piece tx.Message) {
		l.host.write(eth, arrival{IP: piece.IP()})
		piece.Free()
	})
	if !ok {
		l.account.Drops[why]++
	}
}
