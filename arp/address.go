package arp

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net"
	"strings"
	"unicode"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

var be = binary.BigEndian

// Flags says which connected transports an interface accepts (RFC 4755 §3.1).
type Flags uint8

// FlagRC marks an interface that accepts reliable connections.
const FlagRC Flags = 0x80

const (
	addressLen = 20
	macLen     = len(packet.MAC{})
)

// Address is the link address of an IPoIB interface (RFC 4391 §9.1.1).
type Address struct {
	Flags Flags
	QPN   verbs.QPN // of the interface's UD QP
	GID   verbs.GID
}

func readAddress(b []byte) Address {
	return Address{Flags: Flags(b[0]), QPN: verbs.QPN(be.Uint32(b) & 0xffffff), GID: verbs.GID(b[4:])}
}

func (a Address) put(b []byte) {
	be.PutUint32(b, uint32(a.QPN))
	b[0] = byte(a.Flags)
	copy(b[4:addressLen], a.GID[:])
}

// RC reports whether the interface accepts reliable connections.
func (a Address) RC() bool { return a.Flags&FlagRC != 0 }

// IsUnicast reports whether a can be an interface's own address. The zero
// Address cannot, nor can a group's or that of a management QP.
func (a Address) IsUnicast() bool {
	ip := a.GID.Addr()
	return a.QPN > verbs.GSIQPN && a.QPN < verbs.MulticastQPN && !ip.IsMulticast() && !ip.IsUnspecified()
}

// is reports whether a and b name one interface, whatever their flags.
func (a Address) is(b Address) bool { return a.QPN == b.QPN && a.GID == b.GID }

// MAC returns the locally administered unicast address under which hosts know
// the interface: 46 bits of a hash of GID and QPN. Neighbour tables, leases and
// IPv6 addresses are built on it, so the function never changes.
func (a Address) MAC() packet.MAC {
	const multicast, local = 0x01, 0x02
	h := mix(mix(mix(be.Uint64(a.GID[:]))^be.Uint64(a.GID[8:])) ^ uint64(a.QPN))
	var b [8]byte
	be.PutUint64(b[:], h)
	b[0] = b[0]&^multicast | local
	return packet.MAC(b[:])
}

// mix is one step of the SplitMix64 generator, a permutation in which every bit
// of the input decides every bit of the output.
func mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// String writes the 20 bytes with colons, as ip link does.
func (a Address) String() string {
	var b [addressLen]byte
	a.put(b[:])
	return net.HardwareAddr(b[:]).String()
}

// MarshalText writes a as String does.
func (a Address) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText reads 20 bytes in hexadecimal of either case, with any colons
// and spaces between them.
func (a *Address) UnmarshalText(text []byte) error {
	var b []byte
	var err error
	for group := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ':' || unicode.IsSpace(r) }) {
		if b, err = hex.AppendDecode(b, []byte(group)); err != nil {
			break
		}
	}
	if err != nil || len(b) != addressLen {
		return fmt.Errorf("%q is not an IPoIB address: write its 20 bytes, like 80:00:04:05:fe:80:00:00:00:00:00:00:00:02:c9:02:00:24:f6:36", text)
	}
	*a = readAddress(b)
	return nil
}
