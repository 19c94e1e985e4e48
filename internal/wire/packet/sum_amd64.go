package packet

import (
	"math/bits"

	"github.com/klauspost/cpuid/v2"
)

var hasAVX2 = cpuid.CPU.Supports(cpuid.AVX2)

// sumWide adds up the 32-bit words of b, whose length is a multiple of 64 and below 16 GiB.
//
//go:noescape
func sumWide(b []byte) uint64

// sumBlocks is sumBlocksPlainly, in wide registers where that pays.
func sumBlocks(b []byte) (uint64, []byte) {
	if !hasAVX2 || len(b) < 256 {
		return sumBlocksPlainly(b)
	}
	whole := len(b) &^ 63
	return bits.ReverseBytes64(sumWide(b[:whole])), b[whole:]
}
