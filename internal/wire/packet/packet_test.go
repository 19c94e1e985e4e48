package packet_test

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

var (
	host4, peer4 = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	host6, peer6 = netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")
)

// failer is what testing.T and rapid.T share.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

// spec describes a packet for gopacket to build.
type spec struct {
	src, dst netip.Addr
	protocol packet.Protocol // UDP, with a header, if zero
	data     []byte

	flags   layers.IPv4Flag
	offset  uint16
	options []layers.IPv4Option

	extensions []layers.IPProtocol // each of 8 bytes, which a host passes over
}

const specID = 0x1234

func (s spec) build(t failer) packet.IP {
	t.Helper()
	protocol := layers.IPProtocol(s.protocol)
	if protocol == 0 {
		protocol = layers.IPProtocolUDP
	}
	var network gopacket.NetworkLayer
	var stack []gopacket.SerializableLayer
	kind := packet.IPv4
	if s.src.Is4() {
		ip := &layers.IPv4{
			Version: 4, TTL: 64, Id: specID, Protocol: protocol, SrcIP: s.src.AsSlice(), DstIP: s.dst.AsSlice(),
			Flags: s.flags, FragOffset: s.offset, Options: s.options,
		}
		network, stack = ip, append(stack, ip)
	} else {
		chain := append(slices.Clone(s.extensions), protocol)
		ip := &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: chain[0], SrcIP: s.src.AsSlice(), DstIP: s.dst.AsSlice()}
		network, stack, kind = ip, append(stack, ip), packet.IPv6
		for _, next := range chain[1:] {
			stack = append(stack, gopacket.Payload{byte(next), 0, 0, 0, 0, 0, 0, 0})
		}
	}
	if s.protocol == 0 {
		udp := &layers.UDP{SrcPort: 7, DstPort: 7}
		must(t, udp.SetNetworkLayerForChecksum(network))
		stack = append(stack, udp)
	}
	buf := gopacket.NewSerializeBuffer()
	must(t, gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, append(stack, gopacket.Payload(s.data))...))
	ip, err := packet.ParseIP(kind, buf.Bytes())
	must(t, err)
	return ip
}

const (
	hop   = layers.IPProtocolIPv6HopByHop
	dest  = layers.IPProtocolIPv6Destination
	route = layers.IPProtocolIPv6Routing
	frag  = layers.IPProtocolIPv6Fragment
)

var (
	recordRoute = layers.IPv4Option{OptionType: 7, OptionLength: 8, OptionData: []byte{9, 0, 0, 0, 0, 0}}
	copied      = layers.IPv4Option{OptionType: 0x9e, OptionLength: 4, OptionData: []byte{0xab, 0xcd}} // RFC 4727
)

func TestChecksum(t *testing.T) {
	// The worked example of RFC 1071 §3 sums to ddf2.
	if got := packet.Checksum([]byte{0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7}); got != ^uint16(0xddf2) {
		t.Errorf("got %#x", got)
	}
	rapid.Check(t, func(t *rapid.T) {
		b := rapid.SliceOfN(rapid.OneOf(rapid.Just[byte](0xff), rapid.Byte()), 0, 200).Draw(t, "data")
		if got, want := packet.Checksum(b), gopacket.FoldChecksum(gopacket.ComputeChecksum(b, 0)); got != want {
			t.Fatalf("got %#x, gopacket %#x", got, want)
		}
	})
}

func TestViews(t *testing.T) {
	for _, c := range []struct {
		spec
		offset int
	}{
		{spec{src: host4, dst: peer4}, 20},
		{spec{src: host4, dst: peer4, options: []layers.IPv4Option{recordRoute}}, 28},
		{spec{src: host6, dst: peer6}, 40},
		{spec{src: host6, dst: peer6, extensions: []layers.IPProtocol{hop, route, dest}}, 64},
	} {
		c.data = noise(33)
		whole := c.build(t)
		ip, err := packet.ParseIP(whole.Type(), append(slices.Clone(whole), 0, 0, 0))
		must(t, err)
		if !bytes.Equal(ip, whole) || ip.Src() != c.src || ip.Dst() != c.dst {
			t.Errorf("%+v: got %v to %v, %d bytes", c, ip.Src(), ip.Dst(), len(ip))
		}
		if got, ok := ip.Transport(); !ok || got != (packet.Transport{Protocol: packet.UDP, Offset: c.offset}) {
			t.Errorf("%+v: got %+v", c, got)
		}
		if sum := ip.TransportChecksum(packet.UDP, c.offset); sum != 0 {
			t.Errorf("%+v: gopacket's checksum is off by %#x", c, sum)
		}
		for n := range whole {
			if _, err := packet.ParseIP(whole.Type(), whole[:n]); err == nil {
				t.Errorf("%+v: took the first %d bytes", c, n)
			}
		}
		if _, err := packet.ParseIP(whole.Type()^packet.IPv4^packet.IPv6, whole); err == nil {
			t.Errorf("%+v: taken for the other version", c)
		}
	}
}

func TestMulticastMAC(t *testing.T) {
	for group, want := range map[string]string{
		"224.0.0.1":         "01:00:5e:00:00:01",
		"239.255.255.250":   "01:00:5e:7f:ff:fa",
		"ff02::1:ff00:1895": "33:33:ff:00:18:95",
		"255.255.255.255":   "FF:FF:FF:FF:FF:FF",
		"192.0.2.255":       "ff-ff-ff-ff-ff-ff",
	} {
		var mac packet.MAC
		must(t, mac.UnmarshalText([]byte(want)))
		if got := packet.MulticastMAC(netip.MustParseAddr(group)); got != mac || !got.IsMulticast() {
			t.Errorf("%s: got %v, want %s", group, got, want)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	buf := make([]byte, 2044)
	for _, s := range []spec{{src: host4, dst: peer4, options: []layers.IPv4Option{recordRoute}}, {src: host6, dst: peer6}} {
		s.data = noise(9000)
		whole := s.build(t)
		allocs := testing.AllocsPerRun(10, func() {
			ip, _ := packet.ParseIP(whole.Type(), whole)
			f, _ := ip.ForceFragment(len(buf), 1)
			for f.More() {
				f.Next(buf)
			}
			if ip.TooBig(buf, 2044) == nil || packet.MulticastMAC(ip.Dst()) != packet.Broadcast {
				t.Fatal("wrong answer")
			}
		})
		if allocs != 0 {
			t.Errorf("%v: %v allocations", s.src, allocs)
		}
	}
}

func FuzzIP(f *testing.F) {
	for _, s := range []spec{
		{src: host4, dst: peer4, options: []layers.IPv4Option{recordRoute, copied}},
		{src: host4, dst: peer4, flags: layers.IPv4MoreFragments, offset: 5},
		{src: host4, dst: peer4, protocol: packet.ICMP},
		{src: host6, dst: peer6, extensions: []layers.IPProtocol{hop, dest, route, dest}},
		{src: host6, dst: peer6, extensions: []layers.IPProtocol{hop, frag}},
	} {
		s.data = noise(96)
		f.Add([]byte(s.build(f)), uint16(80))
	}
	f.Add([]byte(spec{src: host6, dst: peer6, protocol: packet.ICMPv6, data: noise(1300)}.build(f)), uint16(1020))
	f.Fuzz(func(t *testing.T, b []byte, mtu uint16) {
		ip, err := packet.ParseIP(packet.IPv6, b)
		if err != nil {
			if ip, err = packet.ParseIP(packet.IPv4, slices.Clone(b)); err != nil {
				return
			}
			// Mend the header's checksum, or the fuzzer would get no further.
			ip[10], ip[11] = 0, 0
			sum := packet.Checksum(ip[:4*(ip[0]&0xf)])
			ip[10], ip[11] = byte(sum>>8), byte(sum)
		}
		if transport, ok := ip.Transport(); ok && transport.Offset > len(ip) {
			t.Fatalf("%+v is past the end", transport)
		}
		if reply := ip.TooBig(make([]byte, packet.MaxTooBigLen), int(mtu)); reply != nil {
			if again, err := packet.ParseIP(ip.Type(), reply); err != nil || len(again) != len(reply) || reply.Dst() != ip.Src() {
				t.Fatalf("bad answer %x", reply)
			}
		}
		if fragments, err := ip.ForceFragment(int(mtu), 1); err == nil {
			collect(t, ip.Type(), fragments, int(mtu))
		}
	})
}
