package packet_test

import (
	"bytes"
	"testing"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/gso"
)

func TestSegmentsAreThoseThatGopacketBuilds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		shape, least := rapid.SampledFrom(gso.Shapes()).Draw(t, "shape"), int(packet.MinGSOSize)
		if shape.UDP {
			least = 1
		}
		size := rapid.IntRange(least, 9000).Draw(t, "size")
		p := shape.Build(size, rapid.IntRange(1, min(50*size, 65000)).Draw(t, "length"))
		u, ok := p.Offloaded()
		if !ok || u.Segments() != len(p.Segments) || u.Largest() != len(p.Segments[0]) || u.ReducesWindow() == shape.UDP || u.TunnelChecksum() != shape.TunnelChecksum {
			t.Fatalf("%v, with %d segments for %d", ok, u.Segments(), len(p.Segments))
		}
		for n, want := range p.Segments {
			if got := u.Segment(make([]byte, u.Largest()), n); !bytes.Equal(got, want) {
				t.Fatalf("segment %d begins %x, not %x", n, got[:u.Data], want[:u.Data])
			}
		}
		if len(p.Segments) > 1 {
			return
		}
		u.Finish()
		if !bytes.Equal(u.IP, p.Segments[0]) {
			t.Fatalf("finished, it begins %x, not %x", u.IP[:u.Data], p.Segments[0][:u.Data])
		}
	})
}

func TestUDPChecksumIsNeverZero(t *testing.T) {
	udp := []byte{0xff, 0xff, 0, 0, 0, 0, 0, 0}
	if packet.FinishChecksum(udp, 6); udp[6] != 0xff || udp[7] != 0xff {
		t.Errorf("got %x", udp)
	}
}

func FuzzUnfinished(f *testing.F) {
	for _, shape := range gso.Shapes() {
		p := shape.Build(30, 100)
		f.Add([]byte(p.IP), uint32(p.Work))
	}
	f.Fuzz(func(t *testing.T, b []byte, offload uint32) {
		ip, err := packet.ParseIP(packet.IPv4, b)
		if err != nil {
			if ip, err = packet.ParseIP(packet.IPv6, b); err != nil {
				return
			}
		}
		u, ok := ip.Offloaded(packet.Offload(offload))
		if !ok || u.Segments() == 1 {
			return
		}
		var data []byte
		for n := range u.Segments() {
			s, err := packet.ParseIP(ip.Type(), u.Segment(make([]byte, u.Largest()), n))
			must(t, err)
			data = append(data, s[u.Data:]...)
		}
		if !bytes.Equal(data, ip[u.Data:]) {
			t.Fatal("the segments do not add up to the packet")
		}
	})
}
