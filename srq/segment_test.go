package srq

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/test/capture"
)

// header describes a segment, which gopacket then writes.
type header struct {
	flags    tcpFlags
	seq, ack uint32
	window   uint16
	length   int
	options  []layers.TCPOption
}

func offer(mss uint16, scale int) []layers.TCPOption {
	options := []layers.TCPOption{{OptionType: layers.TCPOptionKindMSS, OptionData: binary.BigEndian.AppendUint16(nil, mss)}}
	if scale != noScale {
		options = append(options, layers.TCPOption{OptionType: layers.TCPOptionKindNop},
			layers.TCPOption{OptionType: layers.TCPOptionKindWindowScale, OptionData: []byte{byte(scale)}})
	}
	return options
}

func build(src, dst netip.AddrPort, h header) []byte {
	var ip gopacket.SerializableLayer = &layers.IPv6{Version: 6, NextHeader: layers.IPProtocolTCP, SrcIP: src.Addr().AsSlice(), DstIP: dst.Addr().AsSlice()}
	if src.Addr().Is4() {
		ip = &layers.IPv4{Version: 4, Protocol: layers.IPProtocolTCP, SrcIP: src.Addr().AsSlice(), DstIP: dst.Addr().AsSlice()}
	}
	tcp := &layers.TCP{
		SrcPort: layers.TCPPort(src.Port()), DstPort: layers.TCPPort(dst.Port()), Seq: h.seq, Ack: h.ack, Window: h.window, Options: h.options,
		FIN: h.flags&flagFIN != 0, SYN: h.flags&flagSYN != 0, RST: h.flags&flagRST != 0, ACK: h.flags&flagACK != 0,
	}
	buf := gopacket.NewSerializeBufferExpectedSize(80+h.length, 0)
	if err := gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true}, ip, tcp, gopacket.Payload(arena[:h.length])); err != nil {
		panic(err)
	}
	return buf.Bytes()
}

var (
	local4  = netip.MustParseAddrPort("192.0.2.1:5201")
	remote4 = netip.MustParseAddrPort("192.0.2.2:40000")
	local6  = netip.MustParseAddrPort("[2001:db8::1]:5201")
	remote6 = netip.MustParseAddrPort("[2001:db8::2]:40000")

	udpPacket = append([]byte{0: 0x45, 3: 28, 9: 17}, make([]byte, 18)...)
)

// extend puts an extension header in front of the others of an IPv6 packet.
func extend(packet []byte, kind byte, extension ...byte) []byte {
	p := slices.Concat(packet[:40], extension, packet[40:])
	p[40], p[6] = packet[6], kind
	binary.BigEndian.PutUint16(p[4:], uint16(len(p)-40))
	return p
}

func patch(packet []byte, at int, with ...byte) []byte {
	p := slices.Clone(packet)
	copy(p[at:], with)
	return p
}

type parseCase struct {
	name        string
	packet      []byte
	ok, partial bool
}

func parseCases() []parseCase {
	h := header{flags: flagACK, seq: 1, ack: 2, window: 3, length: 100}
	v4, v6 := build(remote4, local4, h), build(remote6, local6, h)
	eight, sixteen := make([]byte, 8), patch(make([]byte, 16), 1, 1)
	endless := v6
	for range maxExtensions + 1 {
		endless = extend(endless, protoDestination, eight...)
	}
	return []parseCase{
		{"IPv4", v4, true, false},
		{"IPv4 options", patch(slices.Insert(slices.Clone(v4), 20, 1, 1, 1, 1), 0, 0x46, 0, 0, 144), true, false},
		{"IPv4 with padding", slices.Concat(v4, eight), true, false},
		{"IPv4 first fragment", patch(v4, 6, 0x20), true, true},
		{"IPv4 later fragment", patch(v4, 7, 1), false, false},
		{"IPv4 cut short", v4[:139], false, false},
		{"IPv4 header too short", patch(v4, 0, 0x44), false, false},
		{"UDP", patch(v4, 9, 17), false, false},
		{"TCP header too short", patch(v4, 32, 0x40), false, false},
		{"TCP header past the end", patch(patch(v4, 32, 0xf0), 3, 50), false, false},
		{"IPv6", v6, true, false},
		{"IPv6 with padding", slices.Concat(v6, eight), true, false},
		{"IPv6 extensions", extend(extend(extend(v6, protoDestination, sixteen...), protoRouting, eight...), protoHopByHop, eight...), true, false},
		{"IPv6 AH", extend(v6, protoAH, sixteen[:12]...), true, false},
		{"IPv6 atomic fragment", extend(v6, protoFragment, eight...), true, false},
		{"IPv6 first fragment", extend(v6, protoFragment, patch(eight, 3, 1)...), true, true},
		{"IPv6 later fragment", extend(v6, protoFragment, patch(eight, 3, 8)...), false, false},
		{"IPv6 ESP", extend(v6, 50, eight...), false, false},
		{"IPv6 extension past the end", extend(v6, protoRouting, patch(eight, 1, 255)...), false, false},
		{"IPv6 endless extensions", endless, false, false},
		{"empty", nil, false, false},
	}
}

func TestParse(t *testing.T) {
	for _, tc := range parseCases() {
		var s segment
		if ok := s.parse(tc.packet); ok != tc.ok {
			t.Errorf("%s: parsed is %v", tc.name, ok)
		} else if ok && (s.partial != tc.partial || s.length != 100 || s.seq != 1 || s.ack != 2 || s.window != 3 || s.dst.port != 5201) {
			t.Errorf("%s: got %+v", tc.name, s)
		}
	}
}

func TestParseOptions(t *testing.T) {
	syn := func(options []layers.TCPOption) []byte {
		return build(remote4, local4, header{flags: flagSYN, options: options})
	}
	for _, tc := range []struct {
		name   string
		packet []byte
		mss    uint16
		scale  int8
	}{
		{"both", syn(offer(65480, 7)), 65480, 7},
		{"none", syn(nil), 536, noScale},
		{"none over IPv6", build(remote6, local6, header{flags: flagSYN}), 1220, noScale},
		{"out of range", syn(offer(1, 200)), minMSS, maxScale},
		{"length zero", patch(syn(offer(1460, 7)), 46, 0), 1460, noScale},
		{"past the header", patch(syn(offer(1460, 7)), 46, 4), 1460, noScale},
	} {
		var s segment
		if !s.parse(tc.packet) || s.mss != tc.mss || s.scale != tc.scale {
			t.Errorf("%s: got %+v", tc.name, s)
		}
	}
}

// agreeWithGopacket checks a parsed packet, and reports whether gopacket could read it too.
func agreeWithGopacket(t *testing.T, packet []byte, s segment) bool {
	first := layers.LayerTypeIPv4
	if packet[0]>>4 == 6 {
		if packet[6] != protoTCP {
			return false // gopacket has its own views on extension headers
		}
		first = layers.LayerTypeIPv6
	}
	p := gopacket.NewPacket(packet, first, gopacket.NoCopy)
	tcp, ok := p.TransportLayer().(*layers.TCP)
	if !ok || p.ErrorLayer() != nil {
		return false
	}
	src, _ := netip.AddrFromSlice(p.NetworkLayer().NetworkFlow().Src().Raw())
	dst, _ := netip.AddrFromSlice(p.NetworkLayer().NetworkFlow().Dst().Raw())
	if s.src != (endpoint{src.As16(), uint16(tcp.SrcPort)}) || s.dst != (endpoint{dst.As16(), uint16(tcp.DstPort)}) ||
		s.seq != seq(tcp.Seq) || s.ack != seq(tcp.Ack) || s.window != tcp.Window || s.length != len(tcp.Payload) ||
		s.has(flagSYN) != tcp.SYN || s.has(flagACK) != tcp.ACK || s.has(flagFIN) != tcp.FIN || s.has(flagRST) != tcp.RST {
		t.Fatalf("got %+v, but gopacket reads %v", s, p)
	}
	return true
}

func FuzzSegment(f *testing.F) {
	for _, tc := range parseCases() {
		f.Add(tc.packet)
	}
	f.Add(build(remote4, local4, header{flags: flagSYN, options: offer(1460, 7)}))
	f.Fuzz(func(t *testing.T, packet []byte) {
		var s segment
		if !s.parse(packet) {
			return
		}
		if s.length < 0 || s.length > len(packet)-40 || s.has(flagSYN) && (s.mss < minMSS || s.scale < noScale || s.scale > maxScale) {
			t.Fatalf("impossible: %+v", s)
		}
		agreeWithGopacket(t, packet, s)
	})
}

// The capture holds what one Linux host sent over IPoIB, and none of the answers.
// Frame numbers and windows are as tshark shows them.
func TestCapturedIPoIB(t *testing.T) {
	const pseudoHeader = 44
	frames := capture.Frames(t, capture.Public(t, "ipoib.pcap"))
	packet := func(frame int) []byte { return frames[frame-1][pseudoHeader:] }
	segments := 0
	for i := range frames {
		var s segment
		if s.parse(packet(i+1)) && agreeWithGopacket(t, packet(i+1), s) {
			segments++
		}
	}
	if segments != 20 {
		t.Errorf("read %d segments of 20", segments)
	}

	r := plainRig(t)
	r.out(packet(9))
	r.expect(32983, 2)
	var syn segment
	syn.parse(packet(9))
	address := func(e endpoint) netip.AddrPort { return netip.AddrPortFrom(netip.AddrFrom16(e.addr).Unmap(), e.port) }
	answer := func(h header) { r.in(build(address(syn.dst), address(syn.src), h)) }
	answer(header{flags: flagSYN | flagACK, seq: 3051049338, ack: 798232823, options: offer(65480, 7)})
	for frame := 10; frame <= 22; frame++ {
		r.out(packet(frame))
		if s := r.Stats(); s.OpenWindowBytes != 8507392 || s.Posted < DefaultSize+8507392/32740 {
			t.Fatalf("after frame %d: %+v", frame, s)
		}
	}
	answer(header{flags: flagFIN | flagACK, seq: 3051051553, ack: 798234262})
	r.out(packet(23))
	r.expect(0, 0)
}
