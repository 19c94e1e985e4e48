package packet_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const freshID = 0xabcd5678

func collect(t failer, kind packet.EtherType, f packet.Fragments, mtu int) (all []packet.IP) {
	t.Helper()
	for f.More() {
		buf := make([]byte, mtu)
		n := f.Next(buf)
		ip, err := packet.ParseIP(kind, buf[:n])
		if err != nil || len(ip) != n {
			t.Fatalf("fragment %d is %x: %v", len(all), buf[:n], err)
		}
		all = append(all, ip)
	}
	return all
}

// split fragments ip for each MTU in turn, with another ID on offer each time.
func split(t failer, ip packet.IP, mtus ...int) []packet.IP {
	t.Helper()
	all := []packet.IP{ip}
	for round, mtu := range mtus {
		var next []packet.IP
		for _, piece := range all {
			f, err := piece.ForceFragment(mtu, freshID+uint32(round))
			must(t, err)
			next = append(next, collect(t, ip.Type(), f, mtu)...)
		}
		all = next
	}
	return all
}

func drawMTUs(t *rapid.T, size int) []int {
	return []int{rapid.IntRange(100, size).Draw(t, "first MTU"), rapid.IntRange(100, 2044).Draw(t, "second MTU")}
}

func TestIPv4FragmentsAsGopacketReadsThem(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := spec{
			src: host4, dst: peer4, data: noise(rapid.IntRange(100, 65480).Draw(t, "size")),
			flags:   rapid.SampledFrom([]layers.IPv4Flag{0, layers.IPv4DontFragment}).Draw(t, "flags"),
			options: rapid.SliceOfN(rapid.SampledFrom([]layers.IPv4Option{recordRoute, copied}), 0, 3).Draw(t, "options"),
		}
		ip, wantID := s.build(t), uint16(specID)
		if s.flags != 0 {
			wantID = freshID & 0xffff
		}
		pieces := split(t, ip, drawMTUs(t, len(s.data))...)
		var data []byte
		for i, piece := range pieces {
			var got layers.IPv4
			must(t, got.DecodeFromBytes(piece, gopacket.NilDecodeFeedback))
			wantFlags := layers.IPv4MoreFragments
			if i == len(pieces)-1 {
				wantFlags = 0
			}
			if _, sum := got.VerifyChecksum(); !sum.Valid || got.Id != wantID || got.Flags != wantFlags || 8*int(got.FragOffset) != len(data) {
				t.Fatalf("fragment %d, after %d bytes: %x", i, len(data), got.Contents)
			}
			wantOptions := slices.DeleteFunc(slices.Clone(s.options), func(o layers.IPv4Option) bool { return i > 0 && o.OptionType != copied.OptionType })
			gotOptions := slices.DeleteFunc(got.Options, func(o layers.IPv4Option) bool { return o.OptionType == 1 })
			if !slices.EqualFunc(gotOptions, wantOptions, func(a, b layers.IPv4Option) bool { return a.String() == b.String() }) {
				t.Fatalf("fragment %d has options %v, want %v", i, gotOptions, wantOptions)
			}
			data = append(data, got.Payload...)
		}
		if !bytes.Equal(data, ip[len(ip)-8-len(s.data):]) {
			t.Fatalf("the data changed")
		}
	})
}

func TestIPv6FragmentsAsGopacketReadsThem(t *testing.T) {
	type chain = []layers.IPProtocol
	cases := []struct{ repeated, rest chain }{
		{}, {chain{hop}, nil}, {nil, chain{dest}}, {chain{hop}, chain{dest}}, {chain{hop, dest, route}, chain{dest}},
	}
	rapid.Check(t, func(t *rapid.T) {
		c := rapid.SampledFrom(cases).Draw(t, "headers")
		s := spec{src: host6, dst: peer6, data: noise(rapid.IntRange(100, 65440).Draw(t, "size")), extensions: slices.Concat(c.repeated, c.rest)}
		ip, cut := s.build(t), 40+8*len(c.repeated)
		wantChain := slices.Concat(c.repeated, chain{frag}, c.rest, chain{layers.IPProtocolUDP})
		pieces := split(t, ip, drawMTUs(t, len(s.data))...)
		var data []byte
		for i, piece := range pieces {
			for j, want := range wantChain[:len(c.repeated)+2] {
				at := 6
				if j > 0 {
					at = 40 + 8*(j-1)
				}
				if piece[at] != byte(want) {
					t.Fatalf("fragment %d: header %d is of type %d, want %v", i, j, piece[at], want)
				}
			}
			got := gopacket.NewPacket(piece[cut:], layers.LayerTypeIPv6Fragment, gopacket.Default).Layers()[0].(*layers.IPv6Fragment)
			if got.Identification != freshID || got.MoreFragments != (i < len(pieces)-1) || 8*int(got.FragmentOffset) != len(data) {
				t.Fatalf("fragment %d, after %d bytes: %x", i, len(data), got.Contents)
			}
			data = append(data, got.Payload...)
		}
		if !bytes.Equal(data, ip[cut:]) {
			t.Fatalf("the data changed")
		}
	})
}

func TestPacketThatFitsIsUntouched(t *testing.T) {
	for _, s := range []spec{{src: host4, dst: peer4, flags: layers.IPv4DontFragment}, {src: host6, dst: peer6}} {
		s.data = noise(2000)
		ip := s.build(t)
		f, err := ip.ForceFragment(len(ip), freshID)
		must(t, err)
		if got := collect(t, ip.Type(), f, len(ip)); len(got) != 1 || !bytes.Equal(got[0], ip) {
			t.Errorf("%v: got %d pieces", s.src, len(got))
		}
	}
}

func TestWhatMayBeFragmented(t *testing.T) {
	for name, c := range map[string]struct {
		spec
		mtu    int
		damage func(packet.IP)
		dont   bool
		want   error
	}{
		"IPv4":               {spec: spec{src: host4, dst: peer4, data: noise(2000)}, mtu: 1020},
		"IPv4 with DF":       {spec: spec{src: host4, dst: peer4, data: noise(2000), flags: layers.IPv4DontFragment}, mtu: 1020, dont: true},
		"IPv6 of 1280":       {spec: spec{src: host6, dst: peer6, data: noise(1232)}, mtu: 1020},
		"IPv6 of 1281":       {spec: spec{src: host6, dst: peer6, data: noise(1233)}, mtu: 1020, dont: true},
		"no room in IPv4":    {spec: spec{src: host4, dst: peer4, data: noise(100)}, mtu: 27, want: packet.ErrNoRoom},
		"no room in IPv6":    {spec: spec{src: host6, dst: peer6, data: noise(100)}, mtu: 55, want: packet.ErrNoRoom},
		"past 64 KiB":        {spec: spec{src: host4, dst: peer4, data: noise(2000), offset: 8000}, mtu: 1020, want: packet.ErrMalformed},
		"ragged fragment":    {spec: spec{src: host4, dst: peer4, data: noise(2001), flags: layers.IPv4MoreFragments}, mtu: 1020, want: packet.ErrMalformed},
		"damaged header":     {spec: spec{src: host4, dst: peer4, data: noise(2000)}, mtu: 1020, damage: func(p packet.IP) { p[8]++ }, want: packet.ErrMalformed},
		"overlong extension": {spec: spec{src: host6, dst: peer6, data: noise(200), extensions: []layers.IPProtocol{hop}}, mtu: 100, damage: func(p packet.IP) { p[41] = 200 }, want: packet.ErrMalformed},
	} {
		ip := c.build(t)
		if c.damage != nil {
			c.damage(ip)
		}
		if ip.MayFragment() == c.dont {
			t.Errorf("%s: MayFragment is %v", name, c.dont)
		}
		if f, err := ip.ForceFragment(c.mtu, freshID); !errors.Is(err, c.want) || f.More() != (c.want == nil) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
