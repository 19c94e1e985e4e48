package packet

import "math/bits"

// Checksum returns the Internet checksum of b (RFC 1071). It is zero for data
// that includes its own correct checksum.
func Checksum(b []byte) uint16 { return ^fold(sum(0, b)) }

// TransportChecksum is Checksum over the pseudo-header and the message of the
// given protocol that starts at offset.
func (p IP) TransportChecksum(protocol Protocol, offset int) uint16 {
	addresses := p[12:20]
	if !p.Is4() {
		addresses = p[8:40]
	}
	message := p[offset:]
	return ^fold(sum(sum(uint64(protocol)+uint64(len(message)), addresses), message))
}

// SetICMPv6Checksum completes the ICMPv6 message that starts at offset.
func (p IP) SetICMPv6Checksum(offset int) {
	be.PutUint16(p[offset+2:], 0)
	be.PutUint16(p[offset+2:], p.TransportChecksum(ICMPv6, offset))
}

func setV4HeaderChecksum(header []byte) {
	be.PutUint16(header[10:], 0)
	be.PutUint16(header[10:], Checksum(header))
}

// sum adds b to a ones' complement sum, 64 bits at a time.
func sum(s uint64, b []byte) uint64 {
	var carry uint64
	for ; len(b) >= 8; b = b[8:] {
		s, carry = bits.Add64(s, be.Uint64(b), carry)
	}
	var tail [8]byte
	copy(tail[:], b)
	s, carry = bits.Add64(s, be.Uint64(tail[:]), carry)
	return s + carry // the tail ends in a zero byte, so this cannot carry again
}

func fold(s uint64) uint16 {
	for s > 0xffff {
		s = s>>16 + s&0xffff
	}
	return uint16(s)
}
