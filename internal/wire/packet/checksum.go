package packet

import (
	"encoding/binary"
	"math/bits"
)

var le = binary.LittleEndian

// Checksum returns the Internet checksum of b (RFC 1071). It is zero for data
// that includes its own correct checksum.
func Checksum(b []byte) uint16 { return ^fold(sum(0, b)) }

// TransportChecksum is Checksum over the pseudo-header and the message of the
// given protocol that starts at offset.
func (p IP) TransportChecksum(protocol Protocol, offset int) uint16 {
	return ^fold(sum(uint64(p.PseudoHeaderSum(protocol, offset)), p[offset:]))
}

// PseudoHeaderSum returns what the checksum field of such a message holds while its checksum is left to be made.
func (p IP) PseudoHeaderSum(protocol Protocol, offset int) uint16 {
	addresses := p[12:20]
	if !p.Is4() {
		addresses = p[8:40]
	}
	return fold(sum(uint64(protocol)+uint64(len(p)-offset), addresses))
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
	blocks, b := sumBlocks(b)
	s, carry := bits.Add64(s, blocks, 0)
	for ; len(b) >= 8; b = b[8:] {
		s, carry = bits.Add64(s, be.Uint64(b), carry)
	}
	var tail [8]byte
	copy(tail[:], b)
	s, carry = bits.Add64(s, be.Uint64(tail[:]), carry)
	return s + carry // the tail ends in a zero byte, so this cannot carry again
}

// sumBlocksPlainly returns the ones' complement sum of b's whole blocks of 64 bytes, and what
// is left of b. The sum's byte order follows that of the words (RFC 1071 §2), so they
// are added as most machines hold them.
func sumBlocksPlainly(b []byte) (uint64, []byte) {
	var s uint64
	for ; len(b) >= 64; b = b[64:] {
		var carry uint64
		s, carry = bits.Add64(s, le.Uint64(b), 0)
		s, carry = bits.Add64(s, le.Uint64(b[8:]), carry)
		s, carry = bits.Add64(s, le.Uint64(b[16:]), carry)
		s, carry = bits.Add64(s, le.Uint64(b[24:]), carry)
		s, carry = bits.Add64(s, le.Uint64(b[32:]), carry)
		s, carry = bits.Add64(s, le.Uint64(b[40:]), carry)
		s, carry = bits.Add64(s, le.Uint64(b[48:]), carry)
		s, carry = bits.Add64(s, le.Uint64(b[56:]), carry)
		s, carry = bits.Add64(s, 0, carry)
		s += carry
	}
	return bits.ReverseBytes64(s), b
}

func fold(s uint64) uint16 {
	for s > 0xffff {
		s = s>>16 + s&0xffff
	}
	return uint16(s)
}
