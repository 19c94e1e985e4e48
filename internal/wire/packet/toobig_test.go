package packet_test

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

func TestTooBigAsGopacketReadsIt(t *testing.T) {
	for _, size := range []int{301, 9000} {
		ip := spec{src: host4, dst: peer4, data: noise(size)}.build(t)
		reply := ip.TooBig(noise(packet.MaxTooBigLen), 252)
		p := gopacket.NewPacket(reply, layers.LayerTypeIPv4, gopacket.Default)
		icmp := p.Layer(layers.LayerTypeICMPv4).(*layers.ICMPv4)
		if err, bad := p.VerifyChecksums(); err != nil || len(bad) > 0 || p.NetworkLayer().NetworkFlow().String() != "192.0.2.2->192.0.2.1" ||
			icmp.TypeCode != layers.CreateICMPv4TypeCode(3, 4) || icmp.Id != 0 || icmp.Seq != 252 || !bytes.Equal(icmp.Payload, ip[:min(len(ip), 548)]) {
			t.Errorf("%v: %v", p, err)
		}
	}
	for mtu, want := range map[int]uint32{1020: 1280, 2044: 2044} {
		ip := spec{src: host6, dst: peer6, data: noise(9000)}.build(t)
		p := gopacket.NewPacket(ip.TooBig(noise(packet.MaxTooBigLen), mtu), layers.LayerTypeIPv6, gopacket.Default)
		icmp := p.Layer(layers.LayerTypeICMPv6).(*layers.ICMPv6)
		must(t, icmp.SetNetworkLayerForChecksum(p.NetworkLayer()))
		if err, sum := icmp.VerifyChecksum(); err != nil || !sum.Valid || p.NetworkLayer().NetworkFlow().String() != "2001:db8::2->2001:db8::1" ||
			icmp.TypeCode != layers.CreateICMPv6TypeCode(2, 0) || binary.BigEndian.Uint32(icmp.Payload) != want || !bytes.Equal(icmp.Payload[4:], ip[:1232]) {
			t.Errorf("%v: %v", p, err)
		}
	}
}

func TestWhatDrawsTooBig(t *testing.T) {
	addr := netip.MustParseAddr
	icmp := func(kind byte) []byte { return append([]byte{kind}, noise(2000)...) }
	for name, c := range map[string]struct {
		spec
		want bool
	}{
		"echo request":             {spec{src: host4, dst: peer4, protocol: packet.ICMP, data: icmp(8)}, true},
		"echo reply":               {spec{src: host4, dst: peer4, protocol: packet.ICMP, data: icmp(0)}, true},
		"first fragment":           {spec{src: host4, dst: peer4, flags: layers.IPv4MoreFragments}, true},
		"IPv6 echo":                {spec{src: addr("fe80::1"), dst: addr("fe80::2"), protocol: packet.ICMPv6, data: icmp(128)}, true},
		"ICMP error":               {spec{src: host4, dst: peer4, protocol: packet.ICMP, data: icmp(11)}, false},
		"unknown ICMP":             {spec{src: host4, dst: peer4, protocol: packet.ICMP, data: icmp(200)}, false},
		"ICMPv6 error":             {spec{src: host6, dst: peer6, protocol: packet.ICMPv6, data: icmp(1), extensions: []layers.IPProtocol{hop, dest}}, false},
		"redirect":                 {spec{src: host6, dst: peer6, protocol: packet.ICMPv6, data: icmp(137)}, false},
		"later fragment":           {spec{src: host4, dst: peer4, offset: 100}, false},
		"later IPv6 fragment":      {spec{src: host6, dst: peer6, protocol: packet.Protocol(frag), data: append([]byte{17, 0, 1, 0}, noise(2000)...)}, false},
		"multicast":                {spec{src: host4, dst: addr("239.1.1.1")}, false},
		"broadcast":                {spec{src: host4, dst: addr("255.255.255.255")}, false},
		"IPv6 multicast":           {spec{src: host6, dst: addr("ff02::1")}, false},
		"no source":                {spec{src: addr("0.0.0.0"), dst: peer4}, false},
		"no IPv6 source":           {spec{src: addr("::"), dst: peer6}, false},
		"group as source":          {spec{src: addr("224.0.0.1"), dst: peer4}, false},
		"fits":                     {spec{src: host4, dst: peer4, data: noise(992)}, false},
		"within IPv6's least size": {spec{src: host6, dst: peer6, data: noise(1232)}, false},
	} {
		if c.data == nil {
			c.data = noise(2000)
		}
		if got := c.build(t).TooBig(make([]byte, packet.MaxTooBigLen), 1020) != nil; got != c.want {
			t.Errorf("%s: answered is %v", name, got)
		}
	}
}
