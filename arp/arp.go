package arp

import (
	"net/netip"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// ARP for IPv4 (RFC 826; RFC 4391 §9.2).
const (
	hardwareEthernet   = 1
	hardwareInfiniBand = 32
	opRequest          = 1

	arpHeaderLen = 8
	ipv4Len      = 4
)

// arpForm is the layout of ARP on one kind of link.
type arpForm struct {
	hardware uint16
	linkLen  int
}

var (
	hostARP   = arpForm{hardwareEthernet, macLen}
	fabricARP = arpForm{hardwareInfiniBand, addressLen}
)

// everyone is the broadcast address with its scope and P_Key left blank. Some
// stacks put it, as others put zeros, in the target field that a request asks to
// have filled. Receivers ignore both.
var everyone = Address{
	QPN: verbs.MulticastQPN,
	GID: verbs.GID{0xff, 0x10, signatureIPv4 >> 8, signatureIPv4 & 0xff, 12: 0xff, 0xff, 0xff, 0xff},
}

// arpBody is what both forms share.
type arpBody struct {
	op                 uint16
	senderIP, targetIP [ipv4Len]byte
}

func (f arpForm) size() int              { return arpHeaderLen + 2*(f.linkLen+ipv4Len) }
func (f arpForm) sender(b []byte) []byte { return b[arpHeaderLen:] }
func (f arpForm) target(b []byte) []byte { return b[arpHeaderLen+f.linkLen+ipv4Len:] }

func (f arpForm) read(b []byte) (body arpBody, ok bool) {
	if len(b) < f.size() || be.Uint16(b) != f.hardware || packet.EtherType(be.Uint16(b[2:])) != packet.IPv4 ||
		int(b[4]) != f.linkLen || b[5] != ipv4Len {
		return body, false
	}
	return arpBody{be.Uint16(b[6:]), [ipv4Len]byte(f.sender(b)[f.linkLen:]), [ipv4Len]byte(f.target(b)[f.linkLen:])}, true
}

// put writes all but the link addresses.
func (f arpForm) put(b []byte, body arpBody) {
	be.PutUint16(b, f.hardware)
	be.PutUint16(b[2:], uint16(packet.IPv4))
	b[4], b[5] = byte(f.linkLen), ipv4Len
	be.PutUint16(b[6:], body.op)
	copy(f.sender(b)[f.linkLen:], body.senderIP[:])
	copy(f.target(b)[f.linkLen:], body.targetIP[:])
}

func putFabricARP(buf []byte, body arpBody, sender, target Address) int {
	fabricARP.put(buf, body)
	sender.put(fabricARP.sender(buf))
	target.put(fabricARP.target(buf))
	return fabricARP.size()
}

func putARPRequest(buf []byte, self Address, src, target netip.Addr) int {
	return putFabricARP(buf, arpBody{opRequest, src.As4(), target.As4()}, self, Address{})
}

func arpToFabric(buf []byte, n int, self Address, lookup Lookup) (int, error) {
	body, ok := hostARP.read(buf[:n])
	if !ok {
		return 0, ErrMalformed
	}
	if len(buf) < fabricARP.size() {
		return 0, ErrNoRoom
	}
	var target Address
	switch mac := packet.MAC(hostARP.target(buf)); {
	case mac == packet.MAC{}:
	case mac.IsMulticast():
		target = everyone
	case mac == packet.MAC(hostARP.sender(buf)): // how Linux tells a gratuitous reply
		target = self
	default:
		if known, ok := lookup(mac); ok {
			target = known
		}
	}
	return putFabricARP(buf, body, self, target), nil
}

func arpToHost(b []byte, r receiver) (int, Learned, error) {
	body, ok := fabricARP.read(b)
	if !ok {
		return 0, Learned{}, ErrMalformed
	}
	sender, target := readAddress(fabricARP.sender(b)), readAddress(fabricARP.target(b))
	if !sender.IsUnicast() {
		return 0, Learned{}, ErrMalformed
	}
	senderMAC, targetMAC := r.macOf(sender), packet.MAC{}
	if target.IsUnicast() {
		targetMAC = r.macOf(target)
	} else if target.QPN == verbs.MulticastQPN {
		targetMAC = packet.Broadcast
	}
	hostARP.put(b, body)
	copy(hostARP.sender(b), senderMAC[:])
	copy(hostARP.target(b), targetMAC[:])
	// A probe (RFC 5227) has no sender IP, but is answered at this address all the same.
	return hostARP.size(), Learned{Sender: r.other(sender)}, nil
}
