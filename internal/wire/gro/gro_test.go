package gro

import (
	"bytes"
	"math/rand/v2"
	"net"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// spec is a segment, for gopacket to make.
type spec struct {
	v6      bool
	ip4     layers.IPv4
	ip6     layers.IPv6
	tcp     layers.TCP
	size    int
	eth     packet.Ethernet
	damaged int // unless 0, the offset of a byte that is changed on the way
}

// stream returns segments of 1000 bytes that follow each other, across the wrap of both the ID and the sequence number.
func stream(v6 bool, port, count int) (all []spec) {
	for n := range count {
		all = append(all, spec{
			v6: v6, size: 1000,
			ip4: layers.IPv4{Version: 4, TTL: 64, Id: 0xfffe + uint16(n), Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolTCP, SrcIP: net.IP{192, 0, 2, 1}, DstIP: net.IP{192, 0, 2, 2}},
			ip6: layers.IPv6{Version: 6, HopLimit: 64, NextHeader: layers.IPProtocolTCP, SrcIP: net.ParseIP("2001:db8::1"), DstIP: net.ParseIP("2001:db8::2")},
			tcp: layers.TCP{
				SrcPort: layers.TCPPort(port), DstPort: 80, Seq: 1<<32 - 1500 + 1000*uint32(n), Ack: 7, ACK: true, Window: 99,
				Options: []layers.TCPOption{{OptionType: layers.TCPOptionKindTimestamps, OptionData: make([]byte, 8)}},
			},
		})
	}
	return all
}

func (s spec) build(tb testing.TB) packet.IP {
	var network interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &s.ip4
	if s.v6 {
		network = &s.ip6
	}
	data, out := make([]byte, s.size), gopacket.NewSerializeBuffer()
	for n := range data {
		data[n] = byte((s.tcp.Seq + uint32(n)) * 2654435761 >> 24)
	}
	_ = s.tcp.SetNetworkLayerForChecksum(network)
	if err := gopacket.SerializeLayers(out, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, network, &s.tcp, gopacket.Payload(data)); err != nil {
		tb.Fatal(err)
	}
	if s.damaged != 0 {
		out.Bytes()[s.damaged] ^= 1
	}
	return out.Bytes()
}

// host cuts what it is given into segments again.
type host struct {
	*Coalescer
	frames   []packet.IP
	counts   []int // of the segments in each
	segments []packet.IP
}

func newHost(tb testing.TB) *host {
	h := &host{}
	h.Coalescer = New(func(_ packet.Ethernet, ip packet.IP, work packet.Offload) {
		ip = slices.Clone(ip)
		h.frames = append(h.frames, ip)
		if work == packet.NoOffload {
			h.counts, h.segments = append(h.counts, 1), append(h.segments, ip)
			return
		}
		u, ok := ip.Offloaded(work)
		if whole, err := packet.ParseIP(ip.Type(), ip); !ok || err != nil || len(whole) != len(ip) || u.Segments() < 2 {
			tb.Fatalf("%x does not stand for segments of %d bytes", ip[:60], work)
		}
		h.counts = append(h.counts, u.Segments())
		for n := range u.Segments() {
			h.segments = append(h.segments, u.Segment(make([]byte, u.Largest()), n))
		}
	})
	return h
}

func same(a, b packet.IP) bool { return bytes.Equal(a, b) }

func TestWhatIsJoined(t *testing.T) {
	apart, rest := []int{2, 1, 2}, []int{2, 3}
	from := func(change func(*spec)) func([]spec) {
		return func(all []spec) {
			for n := range all[2:] {
				change(&all[2+n])
			}
		}
	}
	for name, c := range map[string]struct {
		change func([]spec)
		want   []int
		only4  bool
	}{
		"nothing differs":     {change: func([]spec) {}, want: []int{5}},
		"PSH ends":            {change: func(s []spec) { s[2].tcp.PSH = true }, want: []int{3, 2}},
		"PSH begins nothing":  {change: func(s []spec) { s[0].tcp.PSH = true }, want: []int{1, 4}},
		"FIN ends":            {change: func(s []spec) { s[4].tcp.FIN = true }, want: []int{5}},
		"a short one ends":    {change: func(s []spec) { s[2].size, s[3].tcp.Seq, s[4].tcp.Seq = 999, s[3].tcp.Seq-1, s[4].tcp.Seq-1 }, want: []int{3, 2}},
		"a longer one":        {change: func(s []spec) { s[4].size++ }, want: []int{4, 1}},
		"no data":             {change: func(s []spec) { s[4].size = 0 }, want: []int{4, 1}},
		"CWR":                 {change: func(s []spec) { s[2].tcp.CWR = true }, want: apart},
		"URG":                 {change: func(s []spec) { s[2].tcp.URG = true }, want: apart},
		"RST":                 {change: func(s []spec) { s[2].tcp.RST = true }, want: apart},
		"SYN":                 {change: func(s []spec) { s[2].tcp.SYN = true }, want: apart},
		"ECE":                 {change: from(func(s *spec) { s.tcp.ECE = true }), want: rest},
		"AE":                  {change: from(func(s *spec) { s.tcp.NS = true }), want: rest},
		"a gap":               {change: from(func(s *spec) { s.tcp.Seq++ }), want: rest},
		"the ACK":             {change: from(func(s *spec) { s.tcp.Ack++ }), want: rest},
		"the window":          {change: from(func(s *spec) { s.tcp.Window++ }), want: rest},
		"a timestamp":         {change: from(func(s *spec) { s.tcp.Options[0].OptionData[7]++ }), want: rest},
		"no options":          {change: from(func(s *spec) { s.tcp.Options = nil }), want: rest},
		"a port":              {change: from(func(s *spec) { s.tcp.DstPort++ }), want: rest},
		"an address":          {change: from(func(s *spec) { s.ip4.DstIP[3]++; s.ip6.DstIP[15]++ }), want: rest},
		"a MAC":               {change: from(func(s *spec) { s.eth.Dst[5]++ }), want: rest},
		"an ECN mark":         {change: from(func(s *spec) { s.ip4.TOS, s.ip6.TrafficClass = 3, 3 }), want: rest},
		"the hop limit":       {change: from(func(s *spec) { s.ip4.TTL--; s.ip6.HopLimit-- }), want: rest},
		"the ID or label":     {change: from(func(s *spec) { s.ip4.Id++; s.ip6.FlowLabel++ }), want: rest},
		"damaged data":        {change: func(s []spec) { s[2].damaged = 500 }, want: apart},
		"the first's damaged": {change: func(s []spec) { s[0].damaged = 500 }, want: []int{1, 4}},
		"a damaged header":    {change: func(s []spec) { s[2].damaged = 10 }, want: apart, only4: true},
		"DF":                  {change: from(func(s *spec) { s.ip4.Flags = 0 }), want: rest, only4: true},
		"a fragment":          {change: func(s []spec) { s[2].ip4.Flags = layers.IPv4MoreFragments }, want: apart, only4: true},
		"IP options":          {change: func(s []spec) { s[2].ip4.Options = []layers.IPv4Option{{OptionType: 1}} }, want: apart, only4: true},
	} {
		for _, v6 := range []bool{false, true} {
			if v6 && c.only4 {
				continue
			}
			h, all := newHost(t), stream(v6, 1, 5)
			c.change(all)
			var sent []packet.IP
			for _, s := range all {
				sent = append(sent, s.build(t))
				h.Add(s.eth, s.build(t))
			}
			h.Flush()
			if !slices.Equal(h.counts, c.want) || !slices.EqualFunc(h.segments, sent, same) {
				t.Errorf("%s, IPv6 %v: frames of %v segments, not %v, or not those that were sent", name, v6, h.counts, c.want)
			}
		}
	}
}

func TestAJoinedPacketIsThatOfGopacket(t *testing.T) {
	for _, v6 := range []bool{false, true} {
		h, all := newHost(t), stream(v6, 1, 70)
		for _, s := range all {
			h.Add(s.eth, s.build(t))
		}
		if !slices.Equal(h.counts, []int{65}) {
			t.Fatalf("before a flush, frames of %v segments", h.counts)
		}
		all[0].size = 65000
		u, _ := h.frames[0].Offloaded(1000)
		packet.FinishChecksum(u.IP[u.Header:], packet.TCPChecksumAt)
		if want := all[0].build(t); !same(u.IP, want) {
			t.Errorf("got %x, want %x", u.IP[:80], want[:80])
		}
	}
}

func TestFlowsKeepTheirOrderAmongOthers(t *testing.T) {
	for seed := range uint64(40) {
		random, h := rand.New(rand.NewPCG(seed, 0)), newHost(t)
		flows, sent := make([][]spec, 1+seed%(2*maxFlows)), map[uint32][]packet.IP{}
		for n := range flows {
			flows[n] = stream(n%2 == 0, n, 200)
		}
		for range 200 {
			flow := &flows[random.IntN(len(flows))]
			s := (*flow)[0]
			*flow, s.tcp.PSH = (*flow)[1:], random.IntN(10) == 0
			parsed, _ := parse(s.build(t))
			sent[parsed.ports()] = append(sent[parsed.ports()], s.build(t))
			h.Add(s.eth, parsed.IP)
			clear(parsed.IP)
		}
		h.Flush()
		for _, ip := range h.segments {
			s, _ := parse(ip)
			if !same(ip, sent[s.ports()][0]) {
				t.Fatalf("seed %d: flow %x is out of order", seed, s.ports())
			}
			sent[s.ports()] = sent[s.ports()][1:]
		}
		if len(h.segments) != 200 || len(h.frames) > 180 || len(h.spare) > maxFlows {
			t.Errorf("seed %d: %d segments in %d frames, from %d buffers", seed, len(h.segments), len(h.frames), len(h.spare))
		}
	}
}

// Whatever comes, the host can make the same packets of what it is given. Checksums are mended, or little would be joined.
func FuzzCoalescer(f *testing.F) {
	for _, v6 := range []bool{false, true} {
		all := stream(v6, 1, 3)
		for n := range all {
			all[n].size, all[n].tcp.Seq = 9, 9*uint32(n)
		}
		f.Add([]byte(all[0].build(f)), []byte(all[1].build(f)), []byte(all[2].build(f)), true)
	}
	f.Fuzz(func(t *testing.T, first, second, third []byte, mend bool) {
		h := newHost(t)
		var sent []packet.IP
		for _, b := range [][]byte{first, second, third} {
			ip, err := packet.ParseIP(packet.IPv4, slices.Clone(b))
			if err != nil {
				ip, err = packet.ParseIP(packet.IPv6, slices.Clone(b))
			}
			if err != nil {
				continue
			}
			if s, ok := parse(ip); ok && (mend || s.intact()) { // a checksum of 0 has two forms
				ip.SetLength()
				be.PutUint16(ip[s.tcp+packet.TCPChecksumAt:], ip.PseudoHeaderSum(packet.TCP, s.tcp))
				packet.FinishChecksum(ip[s.tcp:], packet.TCPChecksumAt)
			}
			sent = append(sent, slices.Clone(ip))
			h.Add(packet.Ethernet{}, ip)
		}
		h.Flush()
		for _, all := range [][]packet.IP{sent, h.segments} {
			slices.SortFunc(all, func(a, b packet.IP) int { return bytes.Compare(a, b) })
		}
		if !slices.EqualFunc(sent, h.segments, same) {
			t.Errorf("%x became %x", sent, h.segments)
		}
	})
}

func BenchmarkCoalescer(b *testing.B) {
	var segments []packet.IP
	for _, s := range stream(false, 1, 64) {
		segments = append(segments, s.build(b))
	}
	c := New(func(packet.Ethernet, packet.IP, packet.Offload) {})
	b.SetBytes(64 * 1000)
	b.ReportAllocs()
	for b.Loop() {
		for _, ip := range segments {
			c.Add(packet.Ethernet{}, ip)
		}
		c.Flush()
	}
}
