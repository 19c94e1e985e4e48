package datapath

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

func etherType(message []byte) packet.EtherType {
	return packet.EtherType(binary.BigEndian.Uint16(message))
}

func (i *Interface) receiveDatagram(now time.Time, from verbs.Source, message []byte) {
	if from.GID == i.address.GID && from.QPN == i.address.QPN {
		return // our own multicast
	}
	if len(message) >= headerLen && etherType(message) == packet.InBandCM && !from.Multicast {
		i.port.receiveMAD(now, from, i.address.QPN, i.pkey, message[headerLen:])
		return
	}
	if from.GID == (verbs.GID{}) {
		src, peer := i.identify(from)
		i.deliver(now, src, peer, &from, message)
		return
	}
	src := arp.Address{QPN: from.QPN, GID: from.GID}.MAC()
	i.deliver(now, src, i.peers.find(src), &from, message)
}

// identify names the sender of a datagram that had no GRH. One that is not known
// gets a MAC made of its LID and QPN, which serves since hosts learn only from ARP and NDP.
func (i *Interface) identify(from verbs.Source) (packet.MAC, *peer) {
	if p := i.senders[sender{from.LID, from.QPN}]; p != nil {
		return p.mac, p
	}
	return arp.Address{QPN: from.QPN, GID: verbs.GID{14: byte(from.LID >> 8), 15: byte(from.LID)}}.MAC(), nil
}

// overRC is the source of every message that came on a connection.
var overRC verbs.Source

// deliver gives the host a message from the station src, which need not be a known peer.
func (i *Interface) deliver(now time.Time, src packet.MAC, peer *peer, from *verbs.Source, message []byte) {
	if len(message) < headerLen {
		i.drops[drop.BadMessage]++
		return
	}
	eth, body := packet.Ethernet{Dst: i.link.MAC, Src: src, Type: etherType(message)}, message[headerLen:]
	if peer != nil {
		peer.heard(now)
	}
	if arp.Translates(eth.Type, body) {
		n, learned, err := arp.ToHost(eth.Type, body, i.address, i.link.MAC)
		if err != nil {
			i.drops[drop.BadMessage]++
			return
		}
		body = body[:n]
		if p := i.learn(now, learned.Sender); p != nil && p.sent(from) {
			eth.Src = p.mac
			p.heard(now)
			i.port.subnet.heardAt(now, p, from.LID)
		}
		i.learn(now, learned.Target)
	}

	switch eth.Type {
	case packet.ARP:
		if from.Multicast {
			eth.Dst = packet.Broadcast
		}
	case packet.IPv4, packet.IPv6:
		ip, err := packet.ParseIP(eth.Type, body)
		if err != nil {
			i.drops[drop.BadMessage]++
			return
		}
		var client packet.MAC
		if ip, client = i.dhcpToHost(now, ip); client != (packet.MAC{}) {
			eth.Dst = client
		}
		body = ip
		if from.Multicast {
			eth.Dst = packet.MulticastMAC(ip.Dst())
		} else if peer != nil && peer.mayUseSRQ() {
			// Over UD too: a connection's first segments come that way, with its window scale.
			i.srq.Inbound(now, peer.id, ip)
		}
	default:
		i.drops[drop.UnsupportedProtocol]++
		return
	}
	i.write(eth, body)
}

// sent reports whether a datagram on InfiniBand that gives the peer's address is from the peer itself.
func (p *peer) sent(from *verbs.Source) bool {
	return from.LID != 0 && from.QPN == p.address.QPN && (from.GID == verbs.GID{} || from.GID == p.address.GID)
}

func (i *Interface) write(eth packet.Ethernet, payload []byte) {
	i.in = tuntap.Header{Ethernet: eth}
	i.delivered = true
	switch err := i.tap.Write(&i.in, payload); {
	case err == nil:
	case errors.Is(err, tuntap.ErrDown), errors.Is(err, tuntap.ErrGone):
		i.drops[drop.LinkDown]++
	default:
		i.drops[drop.HostRefused]++
	}
}
