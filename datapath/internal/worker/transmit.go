package worker

import (
	"errors"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/dhcp4"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// A turn reads no more than this from one TAP, so that arrivals do not wait long. It is more
// than the embedded engine sends in a turn while several peers are in use, so a backlog
// forms in its peer's queue and not in the TAP's, where all other packets would wait behind it.
const (
	turnFrames = 64
	turnBytes  = 512 << 10
)

// readFrames reports whether it has left the TAP's queue empty. A TAP that fails ends its interface alone.
// While it is flushing that queue, it does not push back.
func (l *Link) readFrames(now time.Time, flushing bool) (emptied bool) {
	h := &l.host.out
	for frames, bytes := 0, 0; frames < turnFrames && bytes < turnBytes && (flushing || !l.pushingBack()); frames++ {
		if !l.worker.pool.MayRead() {
			return false
		}
		m, ok := l.account.New(now)
		if !ok {
			return false
		}
		n, err := l.host.tap.Read(h, m.Body())
		if err != nil {
			m.Free()
			if !errors.Is(err, tuntap.ErrEmpty) && !errors.Is(err, tuntap.ErrDown) {
				l.stopped = true
				l.worker.tell(func(time.Time) { l.failed(err) })
			}
			return true
		}
		if l.index != 0 {
			l.worker.takeHandoffs(now) // the frame may answer a datagram that the ledger has yet to see
		}
		bytes += n
		m.Seal(h.Type, n)
		m.From = h.Src
		l.takeFrame(now, h, m)
	}
	return false
}

// takeFrame sends a frame from the TAP on its way.
func (l *Link) takeFrame(now time.Time, h *tuntap.Header, m tx.Message) {
	foreign := h.Src != l.settings.MAC
	loops := foreign && bridge.IsAgent(h.Src)
	l.host.Shared = l.host.Shared || foreign && !loops
	switch {
	case !m.FromVirtio(h):
		m.Drop(drop.BadFrame)
	case loops:
		l.report(Event{Kind: Unsupported, Header: *h}, nil)
		m.Drop(drop.Loop)
	case arp.Translates(h.Type, m.IP()):
		l.punt(Event{Kind: Frame, Header: *h, Foreign: foreign}, m.IP())
		m.Free()
	case h.Type == packet.IPv4 || h.Type == packet.IPv6:
		l.transmit(now, h, m)
	default:
		l.report(Event{Kind: Unsupported, Header: *h, Foreign: foreign}, nil)
		m.Drop(drop.UnsupportedProtocol)
	}
}

// transmit takes an IP packet, and tells the control loop of some.
func (l *Link) transmit(now time.Time, h *tuntap.Header, m tx.Message) {
	ip, err := packet.ParseIP(h.Type, m.IP())
	if err != nil {
		m.Drop(drop.BadFrame)
		return
	}
	if l.looped(now, h, ip) {
		m.Drop(drop.Loop)
		return
	}
	m.Size = len(ip)
	home := 0 // which has the state of DHCP, and all multicast
	if !dhcp4.IsMessage(ip) {
		m.Hash = flowKey(ip)
		l.sequences.note(&m)
	}
	var p *peer
	var arrived bool
	if !h.Dst.IsMulticast() {
		p, arrived = l.peerFor(now, h, ip)
	}
	due := p != nil && p.sent.due(now, SampleEvery)
	if l.host.Shared {
		due = l.host.noteSource(now, h.Ethernet, ip) || due
	}
	if due {
		l.report(Event{Kind: Sent, Header: *h, Src: ip.Src(), Dst: ip.Dst(), ToPeer: p != nil, Foreign: l.host.Shared, Forwarded: bridge.Forwarded(ip)}, nil)
	}
	if p != nil {
		l.pressure.note(now, p, ip)
		home = p.home(m.Hash)
	}
	switch {
	case arrived:
		m.Free()
	case home != l.index:
		l.forward(home, toQueue, h.Dst, m)
	default:
		l.enqueue(now, h.Dst, m)
	}
}

// flowKey adds the protocol to a flow's hash, above the bits that pick its class. So a ping is no part of a tunnel or of a flood of fragments.
func flowKey(ip packet.IP) uint32 { return ip.FlowHash() + uint32(ip.Protocol())*verbs.MaxQueues }

// peerFor returns the peer that a unicast frame is for, or else reports whether it has reached its
// station already. A bridge floods a frame to the TAP too while it looks for one of its own.
func (l *Link) peerFor(now time.Time, h *tuntap.Header, ip packet.IP) (p *peer, arrived bool) {
	p = l.peers.find(h.Dst)
	if p != nil && p.Resolved() {
		return p, false
	}
	if bridge.IsAgent(h.Dst) {
		return nil, true
	}
	if g := l.host.Find(ip.Dst()); l.host.Shared && g.Here && l.stationMAC(g) == h.Dst {
		l.noteDelivery(now, tuntap.Header{Ethernet: packet.Ethernet{Dst: h.Dst}}, ip, nil)
		if !g.Mute {
			return nil, true
		}
	}
	return l.needPeer(h.Dst), false
}

// enqueue gives a packet to its peer's queue or its group, on the worker that it belongs to.
func (l *Link) enqueue(now time.Time, dst packet.MAC, m tx.Message) {
	if m.Segments() > 1 && dhcp4.IsMessage(m.IP()) { // which is translated datagram by datagram
		m.CutAll(now, func(segment tx.Message) { l.enqueue(now, dst, segment) })
		return
	}
	if l.datagrams != nil && !m.Control && dhcp4.IsMessage(m.IP()) && !l.datagrams.dhcpToFabric(&dst, &m) {
		m.Drop(drop.BadFrame)
		return
	}
	if dst.IsMulticast() {
		if !m.Control && m.IP().Memberships(func(netip.Addr, bool) {}) {
			l.report(Event{Kind: Report}, m.IP())
		}
		l.datagrams.multicast(now, m)
		return
	}
	switch p := l.needPeer(dst); {
	case p == nil:
		m.Drop(drop.QueueFull)
	case m.Control && p.Resolved():
		p.queue(0).sendDatagram(now, m)
	default:
		p.queueOf(&m).send(now, m)
	}
}
