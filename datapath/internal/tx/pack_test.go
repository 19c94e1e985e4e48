package tx

import (
	"bytes"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

func unpacked(wire []byte) (all [][]byte, ok bool) {
	ok = Unpack(wire, func(message []byte) { all = append(all, message) })
	return all, ok
}

func TestPackedPacketsComeOutAsTheyWentIn(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.SliceOfN(rapid.SampledFrom([]int{1, 40, 41, 1400, 32764, 65000, srq.SlotSize - HeaderLen}), 1, 2*MaxPacked).Draw(t, "sizes")
		var p Pack
		var want [][]byte
		room := srq.SlotSize
		for n, size := range sizes {
			m := Message{buffer: verbs.Buffer{Data: bytes.Repeat([]byte{byte(n)}, srq.SlotSize)}}
			m.Seal(packet.IPv4, size)
			added := n == 0 || p.Add(&m)
			if n == 0 {
				p = NewPack(&m)
			}
			if fits := HeaderLen+size <= room && len(want) < MaxPacked; added != fits {
				t.Fatalf("packet %d: added is %t, with room for %d bytes", n, added, room)
			}
			if added {
				want, room = append(want, slices.Clone(m.IP())), room-HeaderLen-size
			}
		}
		got, ok := unpacked(p.Wire.Data)
		if !ok || p.Packets != len(want) || !slices.EqualFunc(got, want, func(m, ip []byte) bool { return Type(m) == packet.IPv4 && bytes.Equal(m[HeaderLen:], ip) }) {
			t.Fatalf("%d packets of %d came out, and ok is %t", len(got), len(want), ok)
		}
	})
}

func TestMalformedPacksGiveNothing(t *testing.T) {
	one := []byte{8, 0, 0, 1, 0xaa}
	for name, wire := range map[string][]byte{
		"a length past the end": {8, 0, 0, 2, 0xaa},
		"half a header":         slices.Concat(one, one[:2]),
		"a later length of 0":   slices.Concat(one, []byte{8, 0, 0, 0}),
		"too many":              bytes.Repeat(one, MaxPacked+1),
	} {
		if got, ok := unpacked(wire); ok || got != nil {
			t.Errorf("%s: got %x", name, got)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	f.Add([]byte{8, 0, 0, 1, 0xaa, 0x86, 0xdd, 0, 2, 1, 2})
	f.Add([]byte{8, 0, 0, 0, 0x45})
	f.Fuzz(func(t *testing.T, wire []byte) {
		if got, ok := unpacked(wire); len(got) > MaxPacked || ok != (got != nil) || ok && !bytes.Equal(slices.Concat(got...), wire) {
			t.Fatalf("got %x, and ok is %t", got, ok)
		}
	})
}
