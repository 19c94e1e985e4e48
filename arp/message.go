package arp

import (
	"net/netip"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// Message is what an ARP or NDP packet says of IP addresses. Those that it lacks are the zero Addr.
type Message struct {
	// Claims is the address that the sender says is its own. A probe has none.
	Claims netip.Addr
	// At is the MAC that a packet in Ethernet form gives for Claims, if any.
	At packet.MAC
	// Seeks is the address that a request or a neighbour solicitation asks for.
	Seeks netip.Addr
	// Names is the other station in it: the target of ARP, or the better first hop of a Redirect.
	Names netip.Addr
}

// Describe reads a packet in either form. It checks only what it needs to read
// it, so trust the result once ToFabric or ToHost has taken the packet.
func Describe(t packet.EtherType, b []byte) Message {
	switch t {
	case packet.ARP:
		return describeARP(b)
	case packet.IPv6:
		return describeNDP(b)
	default:
		return Message{}
	}
}

// ownable returns ip if one station can have it, and otherwise the zero Addr.
func ownable(ip netip.Addr) netip.Addr {
	if ip.Is4In6() || !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast() {
		return netip.Addr{}
	}
	return ip
}

func describeARP(b []byte) (m Message) {
	body, ok := hostARP.read(b)
	if ok {
		m.At = packet.MAC(hostARP.sender(b))
	} else if body, ok = fabricARP.read(b); !ok {
		return m
	}
	m.Claims, m.Names = ownable(netip.AddrFrom4(body.senderIP)), ownable(netip.AddrFrom4(body.targetIP))
	if body.op == opRequest {
		m.Seeks = m.Names
	}
	return m
}

func describeNDP(b []byte) (m Message) {
	const targetAt = 8
	ip, start, ok := findNDP(b)
	if !ok || start+int(fixedLen[ip[start]]) > len(ip) {
		return m
	}
	target := func() netip.Addr { return ownable(netip.AddrFrom16([16]byte(ip[start+targetAt:]))) }
	option := byte(optionSource)
	m.Claims = ownable(ip.Src())
	switch ip[start] {
	case neighborSolicitation:
		m.Seeks = target()
	case neighborAdvertisement:
		m.Claims, option = target(), optionTarget
	case redirect:
		return Message{Names: target()}
	}
	for rest := ip[start+int(fixedLen[ip[start]]):]; len(rest) >= optionUnit && rest[1] != 0; {
		if rest[0] == option && optionUnit*int(rest[1]) == hostOptionLen {
			m.At = packet.MAC(rest[hostOptionLen-macLen:])
		}
		rest = rest[min(optionUnit*int(rest[1]), len(rest)):]
	}
	return m
}

// HostRequest is Request in Ethernet form, from the station src at mac. With an
// IPv4 src of 0.0.0.0 it is a probe (RFC 5227), from which nobody learns.
func HostRequest(buf []byte, mac packet.MAC, src, target netip.Addr) (t packet.EtherType, n int, group netip.Addr) {
	self := Address{QPN: 2, GID: [16]byte{15: 1}} // any will do, since it becomes mac
	t, n, group = Request(buf, self, src, target)
	n, _, _ = ToHost(t, buf[:n], self, mac)
	return t, n, group
}

// SolicitedNode returns the group in which an IPv6 address is asked for (RFC 4291 §2.7.1).
func SolicitedNode(ip netip.Addr) netip.Addr {
	b := ip.As16()
	return netip.AddrFrom16([16]byte{0: 0xff, 1: 0x02, 11: 0x01, 12: 0xff, 13: b[13], 14: b[14], 15: b[15]})
}
