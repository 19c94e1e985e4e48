// Package packet reads, splits and answers the IP packets that cross the interface.
// Nothing in it allocates, apart from making strings.
package packet

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
)

var be = binary.BigEndian

// MAC is an Ethernet address.
type MAC [6]byte

// Broadcast is the address of every station.
var Broadcast = MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

// IsMulticast reports whether m names a group, as Broadcast does too.
func (m MAC) IsMulticast() bool { return m[0]&1 != 0 }

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// MarshalText writes m with colons.
func (m MAC) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads a MAC in any of the usual spellings.
func (m *MAC) UnmarshalText(text []byte) error {
	hw, err := net.ParseMAC(string(text))
	if err != nil || len(hw) != len(m) {
		return fmt.Errorf("%q is not a MAC address: write it like 02:00:5e:10:00:01", text)
	}
	*m = MAC(hw)
	return nil
}

// MulticastMAC returns the Ethernet address of an IP group (RFC 1112 §6.4,
// RFC 2464 §7). Any other address is taken for a broadcast address.
func MulticastMAC(group netip.Addr) MAC {
	b := group.As16()
	switch {
	case !group.IsMulticast():
		return Broadcast
	case group.Unmap().Is4():
		return MAC{0x01, 0x00, 0x5e, b[13] & 0x7f, b[14], b[15]}
	default:
		return MAC{0x33, 0x33, b[12], b[13], b[14], b[15]}
	}
}

// EtherType names what follows an Ethernet or IPoIB header.
type EtherType uint16

// The types that the link carries.
const (
	IPv4 EtherType = 0x0800
	ARP  EtherType = 0x0806
	IPv6 EtherType = 0x86dd
	// InBandCM is IEEE 802's first type for local experiments. It carries
	// connection management between hosts that cannot use QP 1.
	InBandCM EtherType = 0x88b5
	// Credits is the second. It carries grants and returns of credits on a connection.
	Credits EtherType = 0x88b6
)

// EthernetLen is the size of an Ethernet header.
const EthernetLen = 14

// Ethernet is the header of a frame.
type Ethernet struct {
	Dst, Src MAC
	Type     EtherType
}

// Decode reads e from its wire form.
func (e *Ethernet) Decode(b *[EthernetLen]byte) {
	e.Dst, e.Src, e.Type = MAC(b[:]), MAC(b[6:]), EtherType(be.Uint16(b[12:]))
}

// Encode writes the wire form of e.
func (e *Ethernet) Encode(b *[EthernetLen]byte) {
	copy(b[:], e.Dst[:])
	copy(b[6:], e.Src[:])
	be.PutUint16(b[12:], uint16(e.Type))
}
