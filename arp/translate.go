// Package arp lets a host that believes in Ethernet resolve addresses on IPoIB.
//
// The host knows each interface of the fabric by a MAC computed from its Address.
// ARP and IPv6 neighbour discovery (NDP) carry link addresses inside the packet,
// so those packets are rewritten as they pass. The package keeps no state and
// allocates nothing per packet; the way back from MAC to Address is the caller's
// table, filled from what ToHost learns.
package arp

import (
	"errors"
	"net/netip"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// Why a packet was not translated. It is then unchanged.
var (
	ErrMalformed = errors.New("malformed ARP or neighbour discovery packet")
	ErrChecksum  = errors.New("neighbour discovery packet has a bad checksum")
	ErrNoRoom    = errors.New("no room for the packet's IPoIB form")
)

// Lookup returns the Address behind a MAC that the host was given.
type Lookup func(packet.MAC) (Address, bool)

// Learned holds the addresses of other interfaces that a packet made known to
// the host. Each is the zero Address if the packet had none.
type Learned struct {
	// Sender is where the packet says that its sender is: for a neighbour
	// advertisement, the address that it advertises.
	Sender Address
	// Target is the better first hop that a Redirect names.
	Target Address
}

// Translates reports whether a packet is ARP or NDP, in either form, and so must
// go through ToFabric or ToHost. It is cheap enough to ask of every packet.
func Translates(t packet.EtherType, b []byte) bool {
	if t != packet.IPv6 {
		return t == packet.ARP
	}
	_, _, ok := findNDP(b)
	return ok
}

// ToFabric rewrites buf[:n], the payload of a frame from the host, into its IPoIB
// form, and returns the new length: at most 32 bytes more, and without padding.
// Any packet but ARP and NDP stays as it is.
//
// Whichever MAC the packet gives for its sender becomes self. A target's MAC goes
// through lookup; an unknown one is left blank in ARP, left out of a Redirect,
// and in an advertisement is taken for another of the host's own.
func ToFabric(eth packet.Ethernet, buf []byte, n int, self Address, lookup Lookup) (int, error) {
	switch eth.Type {
	case packet.ARP:
		return arpToFabric(buf, n, self, lookup)
	case packet.IPv6:
		return ndpToFabric(buf, n, eth.Src, self, lookup)
	default:
		return n, nil
	}
}

// ToHost rewrites b, a packet from the fabric, into its Ethernet form, and returns
// the new length, which is no greater. Any packet but ARP and NDP stays as it is.
// The address self becomes local, and every other its own MAC.
func ToHost(t packet.EtherType, b []byte, self Address, local packet.MAC) (int, Learned, error) {
	switch t {
	case packet.ARP:
		return arpToHost(b, receiver{self, local})
	case packet.IPv6:
		return ndpToHost(b, receiver{self, local})
	default:
		return len(b), Learned{}, nil
	}
}

// receiver is the interface at which a packet arrived, under both its names.
type receiver struct {
	address Address
	mac     packet.MAC
}

func (r receiver) macOf(a Address) packet.MAC {
	if a.is(r.address) {
		return r.mac
	}
	return a.MAC()
}

// other returns a, or the zero Address in place of the receiver's own.
func (r receiver) other(a Address) Address {
	if a.is(r.address) {
		return Address{}
	}
	return a
}

// MaxRequestLen is the size of the largest packet that Request writes.
const MaxRequestLen = packet.IPv6HeaderLen + solicitationLen + fabricOptionLen

// Request writes to buf a packet in IPoIB form that asks where target is, as the
// host would from its address src of the same family. The answer goes to the host
// like any other. Request returns the packet's type and length, and the IP
// destination whose MGID it must be sent to.
func Request(buf []byte, self Address, src, target netip.Addr) (t packet.EtherType, n int, group netip.Addr) {
	if target.Is4() {
		return packet.ARP, putARPRequest(buf, self, src, target), netip.AddrFrom4([4]byte{255, 255, 255, 255})
	}
	ip := putSolicitation(buf, self, src, target)
	return packet.IPv6, len(ip), ip.Dst()
}

// Sought returns the IP address that a packet in IPoIB form asks for: the target
// of an ARP request or a neighbour solicitation. For any other it is the zero Addr.
func Sought(t packet.EtherType, b []byte) netip.Addr {
	if body, ok := fabricARP.read(b); ok && t == packet.ARP && body.op == opRequest {
		return netip.AddrFrom4(body.targetIP)
	}
	if ip, start, ok := findNDP(b); ok && t == packet.IPv6 && ip[start] == neighborSolicitation && len(ip)-start >= solicitationLen {
		return netip.AddrFrom16([16]byte(ip[start+solicitationLen-16:]))
	}
	return netip.Addr{}
}
