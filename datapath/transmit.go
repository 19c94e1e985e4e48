package datapath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/srq"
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

// message is a slot of the send pool, with an IPoIB header and a packet in it.
type message struct {
	slot srq.Slot
	size int // without the header
	born time.Time
	from packet.MAC // the station that sent it
	// flight is how many bytes its TCP flow had unacknowledged, its own included.
	flight int
	unfinished

	control bool // ARP or NDP, which must go over UD (RFC 4755 §7)
	gated   bool // it announces a window whose buffers were not all posted
	resent  bool // it was on a QP that failed
}

// body returns the room in a slot behind the IPoIB header.
func (p *Port) body(s srq.Slot) []byte { return p.pool.Buffer(s).Data[headerLen:] }

// seal writes the IPoIB header before the size bytes of a slot's body.
func (p *Port) seal(now time.Time, s srq.Slot, t packet.EtherType, size int) message {
	binary.BigEndian.PutUint32(p.pool.Buffer(s).Data, uint32(t)<<16)
	return message{slot: s, size: size, born: now}
}

// ip returns the packet of a message that is not ARP.
func (p *Port) ip(m message) packet.IP { return p.body(m.slot)[:m.size] }

func (p *Port) wire(m message) verbs.Buffer { return p.pool.Buffer(m.slot).Slice(0, headerLen+m.size) }

func (i *Interface) discard(m message, why drop.Reason) {
	i.drops[why]++
	i.port.pool.Put(m.slot)
}

func (i *Interface) readFrames(now time.Time) {
	p := i.port
	for frames, bytes := 0, 0; frames < turnFrames && bytes < turnBytes && p.takeSpare(now); frames++ {
		n, err := i.tap.Read(&i.out, p.body(p.spare))
		switch {
		case err == nil:
		case errors.Is(err, tuntap.ErrEmpty), errors.Is(err, tuntap.ErrDown):
			return
		default:
			p.fatal = fmt.Errorf("%s: %w", i.link.Name, err)
			return
		}
		p.hasSpare = false
		bytes += n
		i.takeFrame(now, p.spare, n)
	}
}

// takeFrame takes a slot into which a frame was read, whose header is in i.out.
func (i *Interface) takeFrame(now time.Time, s srq.Slot, size int) {
	if m := i.port.seal(now, s, i.out.Type, size); i.port.adopt(&i.out, &m) {
		i.transmit(now, i.out.Ethernet, m)
	} else {
		i.discard(m, drop.BadFrame)
	}
}

// transmit sends a frame from the TAP on its way.
func (i *Interface) transmit(now time.Time, eth packet.Ethernet, m message) {
	if m.from = eth.Src; !i.admit(eth, m) {
		return
	}
	body := i.port.body(m.slot)
	var err error
	switch {
	case arp.Translates(eth.Type, body[:m.size]):
		said := arp.Describe(eth.Type, body[:m.size])
		m.control = true
		if m.size, err = arp.ToFabric(eth, body, m.size, i.address, i.peers.address); err == nil {
			i.stationSaid(now, eth, said)
		}
	case eth.Type == packet.IPv4 || eth.Type == packet.IPv6:
		var ip packet.IP
		if ip, err = packet.ParseIP(eth.Type, body[:m.size]); err == nil {
			if i.guests.shared {
				i.stationSent(now, eth, ip)
			}
			m.size, err = i.dhcpToFabric(now, &eth, body, len(ip))
		}
	default:
		if eth.Type == rarp && i.member != nil {
			i.member.querySoon() // a virtual machine has moved here, with its groups
		}
		i.unsupported(eth.Type)
		i.port.pool.Put(m.slot)
		return
	}
	switch {
	case err != nil:
		i.discard(m, drop.BadFrame)
	case eth.Dst.IsMulticast():
		i.multicast(now, m)
	default:
		i.unicast(now, eth, m)
	}
}

func (i *Interface) unicast(now time.Time, eth packet.Ethernet, m message) {
	peer, shared := i.peers.find(eth.Dst), i.guests.shared
	if peer == nil || !peer.resolved() {
		switch {
		case isAgent(eth.Dst), shared && eth.Type != packet.ARP && i.isLocal(now, eth.Dst, i.port.ip(m)):
			i.port.pool.Put(m.slot) // it has reached its station
			return
		case eth.Type == packet.ARP && shared && !arp.Sought(eth.Type, i.port.body(m.slot)[:m.size]).IsValid():
			i.discard(m, drop.UnknownNeighbor) // a reply that nobody on the fabric asked for
			return
		case eth.Type == packet.ARP:
			i.multicast(now, m) // the sender is checking a neighbour that only it remembers
			return
		case peer == nil && shared && i.peers.unresolved >= maxUnresolved:
			i.discard(m, drop.UnknownNeighbor)
			return
		case peer == nil:
			if peer = i.addPeer(now, eth.Dst); peer == nil {
				i.discard(m, drop.PeerLimit)
				return
			}
		}
	}
	if m.control {
		body := i.port.body(m.slot)[:m.size]
		peer.ips.noteStation(eth.Src)
		peer.noteResolution(arp.Describe(eth.Type, body), eth.Type, body, false)
	}
	if eth.Type != packet.ARP {
		peer.checkSender(now, m)
	}
	peer.send(now, m)
}

func (i *Interface) multicast(now time.Time, m message) {
	if m.control {
		if p := i.named(now, m); p != nil {
			p.sendDatagram(now, m)
			return
		}
	}
	send := func(m message) { i.port.subnet.multicast(now, i, m) }
	if m.size <= i.datagramMTU() {
		send(m)
		return
	}
	// Nobody may answer multicast with ICMP, so it is split whatever it says.
	i.split(now, m, i.datagramMTU(), packet.IP.ForceFragment, send)
}

// oversize deals with a unicast packet that is longer than its path allows: it
// passes its fragments to send, or tells its sender the limit.
func (i *Interface) oversize(now time.Time, m message, mtu int, from packet.MAC, send func(message)) {
	ip := i.port.ip(m)
	if ip.MayFragment() {
		i.split(now, m, mtu, packet.IP.Fragment, send)
		return
	}
	if s, ok := i.port.pool.Get(now); ok {
		if answer := ip.TooBig(i.port.body(s), mtu); answer != nil {
			i.write(packet.Ethernet{Dst: m.from, Src: from, Type: ip.Type()}, answer)
		}
		i.port.pool.Put(s)
	}
	i.discard(m, drop.TooBig)
}

func (i *Interface) split(now time.Time, m message, mtu int, how func(packet.IP, int, uint32) (packet.Fragments, error), send func(message)) {
	p := i.port
	ip := p.ip(m)
	p.fragmentID++
	fragments, err := how(ip, mtu, p.fragmentID)
	if err != nil {
		i.discard(m, drop.TooBig)
		return
	}
	for fragments.More() {
		s, ok := p.pool.Get(now)
		if !ok {
			i.discard(m, drop.QueueFull)
			return
		}
		piece := p.seal(m.born, s, ip.Type(), fragments.Next(p.body(s)))
		piece.from = m.from
		send(piece)
	}
	p.pool.Put(m.slot)
}
