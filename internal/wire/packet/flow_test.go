package packet_test

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// The values are wire format. They were worked out apart from this code, by the rule in docs/internals/wire.md.
const (
	ports4, addrs4 = 0x259a1602, 0x1e16ffb3
	ports6, addrs6 = 0x841284c4, 0x7c8f6e75
)

var flowPorts = []byte{40000 >> 8, 40000 & 0xff, 5201 >> 8, 5201 & 0xff}

func TestFlowHash(t *testing.T) {
	for name, c := range map[string]struct {
		spec
		want4, want6 uint32 // zero where the case is not of that version
	}{
		"TCP":              {spec{protocol: packet.TCP, data: flowPorts}, ports4, ports6},
		"UDP":              {spec{protocol: packet.UDP, data: flowPorts}, ports4, ports6},
		"other direction":  {spec{protocol: packet.TCP, data: slices.Concat(flowPorts[2:], flowPorts[:2])}, ports4, ports6},
		"ports cut short":  {spec{protocol: packet.TCP, data: flowPorts[:3]}, addrs4, addrs6},
		"ICMP":             {spec{protocol: packet.ICMP, data: flowPorts}, addrs4, addrs6},
		"DF":               {spec{protocol: packet.TCP, data: flowPorts, flags: layers.IPv4DontFragment}, ports4, 0},
		"options":          {spec{protocol: packet.TCP, data: flowPorts, options: []layers.IPv4Option{recordRoute}}, ports4, 0},
		"first fragment":   {spec{protocol: packet.UDP, data: flowPorts, flags: layers.IPv4MoreFragments}, addrs4, 0},
		"last fragment":    {spec{protocol: packet.UDP, data: flowPorts, offset: 1}, addrs4, 0},
		"fragment header":  {spec{protocol: packet.UDP, data: flowPorts, extensions: []layers.IPProtocol{frag}}, 0, addrs6},
		"extension header": {spec{protocol: packet.TCP, data: flowPorts, extensions: []layers.IPProtocol{dest}}, 0, addrs6},
	} {
		check := func(src, dst netip.Addr, want uint32) {
			c.src, c.dst = src, dst
			if got := c.build(t).FlowHash(); want != 0 && got != want {
				t.Errorf("%s from %v: got %#x, want %#x", name, src, got, want)
			}
		}
		check(host4, peer4, c.want4)
		check(peer4, host4, c.want4)
		check(host6, peer6, c.want6)
		check(peer6, host6, c.want6)
	}
}

func TestFlowHashOfSocket(t *testing.T) {
	for ends, want := range map[[2]string]uint32{
		{"192.0.2.1:40000", "192.0.2.2:5201"}:                   ports4,
		{"[::ffff:192.0.2.1]:40000", "[::ffff:192.0.2.2]:5201"}: ports4,
		{"[2001:db8::1%ib0]:40000", "[2001:db8::2]:5201"}:       ports6,
	} {
		a, b := netip.MustParseAddrPort(ends[0]), netip.MustParseAddrPort(ends[1])
		if there, back := packet.FlowHash(a, b), packet.FlowHash(b, a); there != want || back != want {
			t.Errorf("%v: got %#x and %#x, want %#x", ends, there, back, want)
		}
		if testing.AllocsPerRun(10, func() { packet.FlowHash(a, b) }) != 0 {
			t.Errorf("%v: it allocates", ends)
		}
	}
}

// Linux gives connect even ports, and programs that bind often count upward.
func TestFlowHashSpreadsPorts(t *testing.T) {
	const flows = 32
	server := netip.AddrPortFrom(peer4, 5201)
	for _, step := range []uint16{1, 2, 4} {
		for _, workers := range []uint32{2, 4, 8, 16} {
			for first := uint16(32768); first < 61000; first += 7 {
				var load [16]uint32
				for i := range uint16(flows) {
					load[packet.FlowHash(netip.AddrPortFrom(host4, first+i*step), server)%workers]++
				}
				if slices.Max(load[:]) > flows/workers+2 {
					t.Fatalf("ports from %d by %d: the workers have %v", first, step, load[:workers])
				}
			}
		}
	}
}

func BenchmarkFlowHash(b *testing.B) {
	for _, src := range []netip.Addr{host4, host6} {
		p := spec{src: src, dst: src.Next()}.build(b)
		b.Run(src.String(), func(b *testing.B) {
			for b.Loop() {
				p.FlowHash()
			}
		})
	}
}
