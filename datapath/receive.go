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
		i.deliver(now, src, peer, &from, message, nil)
		return
	}
	src := arp.Address{QPN: from.QPN, GID: from.GID}.MAC()
	i.deliver(now, src, i.peers.find(src), &from, message, nil)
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

// deliver gives the TAP a message from the interface src, which need not be a known peer.
// The connection is nil for a datagram.
func (i *Interface) deliver(now time.Time, src packet.MAC, peer *peer, from *verbs.Source, message []byte, on *conn) {
	if len(message) < headerLen {
		i.drops[drop.BadMessage]++
		return
	}
	eth, body := packet.Ethernet{Dst: i.link.MAC, Src: src, Type: etherType(message)}, message[headerLen:]
	if from == &overRC {
		i.rc.Received.add(len(body))
	} else {
		i.ud.traffic.Received.add(len(body))
	}
	if peer != nil {
		peer.answered(now)
	}
	if arp.Translates(eth.Type, body) {
		said := arp.Describe(eth.Type, body)
		if !i.port.strangers.mayHear(now, peer, from, said) {
			i.drops[drop.PeerLimit]++
			return
		}
		var err error
		if body, err = i.resolution(now, &eth, from, said, body); err != nil {
			i.drops[drop.BadMessage]++
			return
		}
	}
	if from.Multicast && i.guests.shared {
		eth.Src = i.agent() // so that another interface on the same Ethernet does not send it back
	}
	switch eth.Type {
	case packet.ARP:
		i.write(eth, body)
	case packet.IPv4, packet.IPv6:
		i.deliverIP(now, peer, from.Multicast, eth, body, on)
	default:
		i.unsupported(eth.Type)
	}
}

// resolution learns from ARP or NDP, returns its Ethernet form, and mends eth to suit.
func (i *Interface) resolution(now time.Time, eth *packet.Ethernet, from *verbs.Source, said arp.Message, body []byte) ([]byte, error) {
	self, to := i.stationNamed(now, said)
	n, learned, err := arp.ToHost(eth.Type, body, i.address, self)
	if err != nil {
		return nil, err
	}
	if eth.Type == packet.ARP {
		if eth.Dst = to; from.Multicast {
			eth.Dst = packet.Broadcast
		}
	}
	if p := i.learn(now, learned.Sender); p != nil {
		if p.sent(from) {
			eth.Src = p.mac
			p.answered(now)
			i.port.subnet.heardAt(now, p, from.LID)
		}
		if said.Claims.IsValid() {
			i.peerSaid(now, p, said.Claims)
		}
		if !from.Multicast {
			p.noteResolution(said, eth.Type, body, true)
		}
		if !from.Multicast && i.guests.shared {
			if eth.Type == packet.IPv6 {
				self = i.macOf(i.guests.find(packet.IP(body).Dst()))
			}
			p.ips.noteStation(self)
		}
	}
	i.learn(now, learned.Target)
	return body[:n], nil
}

// arrival is an IP packet on its way to the TAP.
type arrival struct {
	packet.IP
	work tuntap.Virtio // that its sender has left on it
	lent bool          // it is in the slot of Interface.loan
}

func (i *Interface) deliverIP(now time.Time, peer *peer, multicast bool, eth packet.Ethernet, body []byte, on *conn) {
	whole, err := packet.ParseIP(eth.Type, body)
	ip, ok := arrival{IP: whole}, err == nil
	if ok && on != nil && on.offload {
		ip.work, ok = handOver(whole, body[len(whole):])
	}
	if !ok {
		i.drops[drop.BadMessage]++
		return
	}
	var client packet.MAC
	ip.IP, client = i.dhcpToHost(now, whole)
	ip.lent = on != nil && len(ip.IP) > 0 && &ip.IP[0] == &whole[0]
	if !multicast && peer != nil && peer.mayUseSRQ() {
		// Over UD too: a connection's first segments come that way, with its window scale.
		i.srq.Inbound(now, peer.id, ip.IP)
	}
	switch {
	case multicast:
		eth.Dst = packet.MulticastMAC(ip.Dst())
	case client != packet.MAC{}:
		eth.Dst = client
	default:
		i.toStation(now, peer, eth, ip)
		return
	}
	i.writeIP(now, eth, ip)
}

// sent reports whether a datagram on InfiniBand that gives the peer's address is from the peer itself.
func (p *peer) sent(from *verbs.Source) bool {
	return from.LID != 0 && from.QPN == p.address.QPN && (from.GID == verbs.GID{} || from.GID == p.address.GID)
}

func (i *Interface) write(eth packet.Ethernet, payload []byte) {
	i.writeArrival(eth, arrival{IP: payload})
}

func (i *Interface) writeArrival(eth packet.Ethernet, ip arrival) {
	i.in = tuntap.Header{Virtio: ip.work, Ethernet: eth}
	i.delivered = true
	if ip.lent && i.lanes != nil {
		i.writeByLane(&i.in, ip.IP, &i.loan)
	} else {
		i.wrote(i.tap.Write(&i.in, ip.IP))
	}
}

func (i *Interface) wrote(err error) {
	switch {
	case err == nil:
	case errors.Is(err, tuntap.ErrDown), errors.Is(err, tuntap.ErrGone):
		i.drops[drop.LinkDown]++
	default:
		i.drops[drop.HostRefused]++
	}
}
