package packet

import (
	"bytes"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestMarkCongested(t *testing.T) {
	header := func(v4 bool, class byte, id int) IP {
		if !v4 {
			return append(IP{0x60 | class>>4, class<<4 | 0x0f, 0xff, 0xff}, make([]byte, IPv6HeaderLen-4)...)
		}
		p := append(IP{0x45, class, 0, IPv4HeaderLen, byte(id >> 8), byte(id)}, make([]byte, IPv4HeaderLen-6)...)
		setV4HeaderChecksum(p)
		return p
	}
	for _, v4 := range []bool{true, false} {
		for from, to := range map[verbs.ECN]verbs.ECN{verbs.NotECT: verbs.NotECT, verbs.ECT0: verbs.CE, verbs.ECT1: verbs.CE, verbs.CE: verbs.CE} {
			for id := range 1 << 16 { // so every checksum comes up
				p, want := header(v4, 0x68|byte(from), id), header(v4, 0x68|byte(to), id)
				p.MarkCongested()
				if !bytes.Equal(p, want) || p.ECN() != to {
					t.Fatalf("got %x, want %x", p, want)
				}
			}
		}
	}
}
