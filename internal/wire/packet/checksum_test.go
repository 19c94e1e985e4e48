package packet

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

// The judge is the loop of RFC 1071 §4.1. Bytes of all ones carry the most.
func TestChecksumOfEveryLengthAndAlignment(t *testing.T) {
	random := make([]byte, 1<<16+64)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random)
	for _, data := range [][]byte{random, bytes.Repeat([]byte{0xff}, len(random)), make([]byte, len(random))} {
		for size := 0; size <= 1<<16; size += 1 + size/400*37 {
			b := data[size%61:][:size]
			var want uint64
			for at, v := range b {
				want += uint64(v) << (8 - at%2*8)
			}
			if got := Checksum(b); got != ^fold(want) {
				t.Fatalf("%d bytes have the checksum %#x, not %#x", size, got, ^fold(want))
			}
		}
	}
}
