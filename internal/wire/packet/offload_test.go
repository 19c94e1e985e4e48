package packet_test

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// tcpPacket has gopacket build a finished packet.
func tcpPacket(t failer, v4 bool, id uint16, tcp layers.TCP, data []byte) packet.IP {
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: layers.IPProtocolTCP, SrcIP: host6.AsSlice(), DstIP: peer6.AsSlice()}
	if v4 {
		ip = &layers.IPv4{Version: 4, TTL: 64, Id: id, Protocol: layers.IPProtocolTCP, SrcIP: host4.AsSlice(), DstIP: peer4.AsSlice()}
	}
	must(t, tcp.SetNetworkLayerForChecksum(ip))
	buf := gopacket.NewSerializeBuffer()
	must(t, gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, ip, &tcp, gopacket.Payload(data)))
	return buf.Bytes()
}

// unfinish puts the sum of the pseudo-header in place of the checksum, as Linux does for a card.
func unfinish(ip packet.IP) {
	t, _ := ip.Transport()
	pseudo := slices.Concat(ip.Src().AsSlice(), ip.Dst().AsSlice(), []byte{0, byte(packet.TCP)})
	pseudo = binary.BigEndian.AppendUint16(pseudo, uint16(len(ip)-t.Offset))
	binary.BigEndian.PutUint16(ip[t.Offset+packet.TCPChecksumAt:], ^gopacket.FoldChecksum(gopacket.ComputeChecksum(pseudo, 0)))
}

func TestSegmentsAreThoseThatGopacketBuilds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		v4, id := rapid.Bool().Draw(t, "v4"), rapid.Uint16().Draw(t, "id")
		size := rapid.IntRange(int(packet.MinGSOSize), 9000).Draw(t, "size")
		data := noise(rapid.IntRange(0, min(50*size, 65000)).Draw(t, "length"))
		tcp := layers.TCP{
			Seq: rapid.Uint32().Draw(t, "seq"), ACK: true, PSH: true, FIN: rapid.Bool().Draw(t, "fin"), CWR: rapid.Bool().Draw(t, "cwr"),
			Options: []layers.TCPOption{{OptionType: layers.TCPOptionKindTimestamps, OptionData: noise(8)}},
		}
		whole := tcpPacket(t, v4, id, tcp, data)
		finished := slices.Clone(whole)
		unfinish(whole)
		u, ok := whole.Offloaded(packet.Offload(size))
		pieces := slices.Collect(slices.Chunk(data, size))
		if !ok || u.Segments() != max(len(pieces), 1) || u.ReducesWindow() != tcp.CWR {
			t.Fatalf("%v, with %d segments for %d", ok, u.Segments(), len(pieces))
		}
		if len(pieces) < 2 {
			if packet.FinishChecksum(whole[u.Header:], packet.TCPChecksumAt); !bytes.Equal(whole, finished) || u.Largest() != len(whole) {
				t.Fatalf("got %x, want %x", whole[:u.Data], finished[:u.Data])
			}
			return
		}
		for n, piece := range pieces {
			one, last := tcp, n == len(pieces)-1
			one.Seq, one.CWR, one.FIN, one.PSH = tcp.Seq+uint32(n*size), tcp.CWR && n == 0, tcp.FIN && last, last
			got, want := u.Segment(make([]byte, u.Largest()), n), tcpPacket(t, v4, id+uint16(n), one, piece)
			if !bytes.Equal(got, want) {
				t.Fatalf("segment %d begins %x, not %x", n, got[:u.Data], want[:u.Data])
			}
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
	for _, from := range []netip.Addr{host4, host6} {
		f.Add([]byte(tcpPacket(f, from.Is4(), 1, layers.TCP{}, noise(100))), uint16(30))
	}
	f.Fuzz(func(t *testing.T, b []byte, offload uint16) {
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
