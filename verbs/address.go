package verbs

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// GID is the 128-bit address of a port or a multicast group. On RoCE it is an
// IP address, with IPv4 in its mapped form.
type GID [16]byte

// GIDFromAddr returns the GID that stands for an IP address.
func GIDFromAddr(a netip.Addr) GID { return a.As16() }

// Addr returns g as an IP address.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// IsMulticast reports whether g names a group.
func (g GID) IsMulticast() bool { return g.Addr().IsMulticast() }

func (g GID) String() string { return netip.AddrFrom16(g).String() }

// MarshalText writes g as an IPv6 address.
func (g GID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText reads a GID written as an IPv6 or IPv4 address.
func (g *GID) UnmarshalText(text []byte) error {
	a, err := netip.ParseAddr(strings.TrimSpace(string(text)))
	if err != nil {
		return fmt.Errorf("%q is not a GID: write it like fe80::2:c903:b:6521 or 192.0.2.1", text)
	}
	*g = GIDFromAddr(a)
	return nil
}

// GUID identifies a channel adapter.
type GUID uint64

func (g GUID) String() string { return fmt.Sprintf("0x%016x", uint64(g)) }

// LID is a port's address within an InfiniBand subnet.
type LID uint16

// PermissiveLID stands for any port.
const PermissiveLID LID = 0xffff

const firstMulticastLID LID = 0xc000

// IsUnicast reports whether l can be a port's.
func (l LID) IsUnicast() bool { return l != 0 && l < firstMulticastLID }

// IsMulticast reports whether l can be a group's.
func (l LID) IsMulticast() bool { return l >= firstMulticastLID && l != PermissiveLID }

// QPN is a 24-bit queue pair number.
type QPN uint32

// QPNs with a fixed meaning.
const (
	GSIQPN       QPN = 1
	MulticastQPN QPN = 0xffffff
)

func (q QPN) String() string { return fmt.Sprintf("0x%06x", uint32(q)) }

// QKey admits a datagram to a UD QP.
type QKey uint32

// GSIQKey is the Q_Key of QP 1.
const GSIQKey QKey = 0x80010000

// PKey is a partition in its low 15 bits, and full membership in the top one.
type PKey uint16

// DefaultPKey is full membership of the default partition.
const DefaultPKey PKey = 0xffff

const fullMember PKey = 0x8000

// Full returns k with the membership bit set.
func (k PKey) Full() PKey { return k | fullMember }

// Admits reports whether holders of k and other may talk: they are in one
// partition, and not both limited members.
func (k PKey) Admits(other PKey) bool {
	return k.Full() == other.Full() && (k|other)&fullMember != 0 && k.Full() != fullMember
}

func (k PKey) String() string { return fmt.Sprintf("0x%04x", uint16(k)) }

// ParsePKey reads a P_Key in the spellings of OpenSM (0x7fff), interface names
// (8001) and NetworkManager (32769). It refuses digits that could be read two ways.
func ParsePKey(text string) (PKey, error) {
	s := strings.ToLower(strings.TrimSpace(text))
	digits, prefixed := strings.CutPrefix(s, "0x")
	hex, hexErr := strconv.ParseUint(digits, 16, 16)
	dec, decErr := strconv.ParseUint(s, 10, 16)

	var key PKey
	switch {
	case hexErr != nil && decErr != nil:
		return 0, fmt.Errorf("%q is not a P_Key: write 16 bits, like 0x8001", text)
	case prefixed || decErr != nil:
		key = PKey(hex)
	case len(s) >= 5:
		key = PKey(dec)
	case hex == dec || hex >= uint64(fullMember):
		key = PKey(hex)
	default:
		return 0, fmt.Errorf("P_Key %s could be hex or decimal: write %v or %v", s, PKey(hex), PKey(dec))
	}
	if key.Full() == fullMember {
		return 0, fmt.Errorf("P_Key %v names no partition: use 0x8001 to 0xffff", key)
	}
	return key, nil
}

// PSN is a 24-bit packet sequence number.
type PSN uint32

// Add returns the PSN n packets after p.
func (p PSN) Add(n int) PSN { return (p + PSN(n)) & 0xffffff }

// Sub returns how many packets p is ahead of q; behind is negative.
func (p PSN) Sub(q PSN) int { return int(int32((p-q)<<8) >> 8) }
