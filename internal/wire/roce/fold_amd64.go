package roce

import "github.com/klauspost/cpuid/v2"

// canFold is whether the CPU multiplies polynomials in 256-bit registers. That is twice
// the speed of hash/crc32, which uses wide registers only where there is AVX-512.
var canFold = cpuid.CPU.Supports(cpuid.AVX2, cpuid.VPCLMULQDQ)

// fold reduces head and the whole 16-byte blocks of data to 16 bytes that have the same CRC.
//
//go:noescape
func fold(head *[headLen]byte, data []byte, k *[3][2]uint64, out *[32]byte)

// distances has, for each of fold's strides, the powers of x that move the two halves of a block that far.
var distances = func() (k [3][2]uint64) {
	for i, stride := range []int{128, 32, 16} {
		k[i] = [2]uint64{uint64(power(8*stride+32)) << 1, uint64(power(8*stride-32)) << 1}
	}
	return k
}()

func power(n int) uint32 {
	p := uint32(one)
	for range n {
		p = multiply(one>>1, p)
	}
	return p
}

// sum returns the CRC of the head, the headers that follow the BTH, and data.
func (c *ICRC) sum(extended, data []byte) uint32 {
	if !canFold {
		return c.sumPlainly(extended, data)
	}
	// Those headers take the place of as many of the head's leading zeros.
	copy(c.head[headLen:], extended)
	fold((*[headLen]byte)(c.head[len(extended):]), data, &distances, &c.rest)
	return update(cleared, c.rest[:16+copy(c.rest[16:], data[len(data)&^15:])])
}
