package packet

import (
	"errors"
	"net/netip"
)

// Sizes that IP fixes.
const (
	IPv4HeaderLen = 20 // without options
	IPv6HeaderLen = 40
	// MinIPv6MTU is what every IPv6 link must carry (RFC 8200 §5).
	MinIPv6MTU = 1280

	maxLength = 0xffff // of an IPv4 packet or an IPv6 payload
)

// Protocol names what follows an IP header.
type Protocol uint8

// Protocols above IP.
const (
	ICMP   Protocol = 1
	TCP    Protocol = 6
	UDP    Protocol = 17
	ICMPv6 Protocol = 58
)

// IPv6 extension headers.
const (
	hopByHop           Protocol = 0
	routing            Protocol = 43
	fragment           Protocol = 44
	destinationOptions Protocol = 60
)

// Bits of the fragment fields. IPv4 counts its offset in units of 8 bytes, and
// IPv6 shifts the same count so that it reads as bytes.
const (
	v4DontFragment = 0x4000
	v4More         = 0x2000
	v4Offset       = 0x1fff
	v6Offset       = 0xfff8
	v6More         = 0x0001

	fragmentHeaderLen = 8
)

// ErrMalformed means that a packet's headers contradict its type or its size.
var ErrMalformed = errors.New("malformed IP packet")

// IP is exactly one IPv4 or IPv6 packet, whose first header has been checked.
type IP []byte

// ParseIP returns the packet of type t at the start of b, without the padding
// that may follow it. It verifies no checksum: the receiving host does.
func ParseIP(t EtherType, b []byte) (IP, error) {
	switch {
	case t == IPv4 && len(b) >= IPv4HeaderLen && b[0]>>4 == 4:
		header, total := IP(b).v4HeaderLen(), int(be.Uint16(b[2:]))
		if IPv4HeaderLen <= header && header <= total && total <= len(b) {
			return b[:total], nil
		}
	case t == IPv6 && len(b) >= IPv6HeaderLen && b[0]>>4 == 6:
		if total := IPv6HeaderLen + int(be.Uint16(b[4:])); total <= len(b) {
			return b[:total], nil
		}
	}
	return nil, ErrMalformed
}

// Is4 reports whether p is IPv4.
func (p IP) Is4() bool { return p[0]>>4 == 4 }

func (p IP) v4HeaderLen() int { return 4 * int(p[0]&0xf) }

// Type returns the EtherType of p.
func (p IP) Type() EtherType {
	if p.Is4() {
		return IPv4
	}
	return IPv6
}

// Src returns the source address.
func (p IP) Src() netip.Addr {
	if p.Is4() {
		return netip.AddrFrom4([4]byte(p[12:]))
	}
	return netip.AddrFrom16([16]byte(p[8:]))
}

// Dst returns the destination address.
func (p IP) Dst() netip.Addr {
	if p.Is4() {
		return netip.AddrFrom4([4]byte(p[16:]))
	}
	return netip.AddrFrom16([16]byte(p[24:]))
}

// Protocol returns what follows the first header, which all fragments of a packet agree on.
func (p IP) Protocol() Protocol {
	if p.Is4() {
		return Protocol(p[9])
	}
	return Protocol(p[6])
}

// Transport is where a packet's IP headers end.
type Transport struct {
	Protocol Protocol
	Offset   int  // of the protocol's header; at most the packet's length
	Fragment bool // the packet is a first fragment, so more of the message may follow
}

// Transport skips options and extension headers. It fails on a fragment other
// than the first, and on extension headers that are cut short.
func (p IP) Transport() (t Transport, ok bool) {
	if p.Is4() {
		field := be.Uint16(p[6:])
		return Transport{Protocol(p[9]), p.v4HeaderLen(), field&v4More != 0}, field&v4Offset == 0
	}
	t = Transport{Protocol: Protocol(p[6]), Offset: IPv6HeaderLen}
	for t.Protocol.isExtension() {
		size, ok := p.extensionLen(t.Protocol, t.Offset)
		if !ok {
			return t, false
		}
		if t.Protocol == fragment {
			if be.Uint16(p[t.Offset+2:])&v6Offset != 0 {
				return t, false
			}
			t.Fragment = true
		}
		t.Protocol, t.Offset = Protocol(p[t.Offset]), t.Offset+size
	}
	return t, true
}

func (p Protocol) isExtension() bool {
	return p == hopByHop || p == routing || p == fragment || p == destinationOptions
}

// extensionLen returns the size of the extension header at offset, if all of it is there.
func (p IP) extensionLen(kind Protocol, offset int) (size int, ok bool) {
	size = fragmentHeaderLen // also the least of the others
	if kind != fragment && offset+size <= len(p) {
		size += 8 * int(p[offset+1])
	}
	return size, offset+size <= len(p)
}

// SetLength writes len(p) into its header, and for IPv4 renews the header's checksum.
func (p IP) SetLength() {
	if !p.Is4() {
		be.PutUint16(p[4:], uint16(len(p)-IPv6HeaderLen))
		return
	}
	be.PutUint16(p[2:], uint16(len(p)))
	setV4HeaderChecksum(p[:p.v4HeaderLen()])
}

// PutIPv6Header makes all of b one packet, by writing a header at its start.
// The hop limit is 255, which shows the receiver that it crossed no router.
func PutIPv6Header(b []byte, src, dst netip.Addr, next Protocol) IP {
	be.PutUint32(b, 6<<28)
	be.PutUint16(b[4:], uint16(len(b)-IPv6HeaderLen))
	b[6], b[7] = byte(next), 255
	*(*[16]byte)(b[8:]), *(*[16]byte)(b[24:]) = src.As16(), dst.As16()
	return b
}
