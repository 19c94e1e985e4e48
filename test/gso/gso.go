// Package gso has gopacket build packets as Linux leaves them for a card to segment, and the segments that they stand for.
package gso

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// Family is a version of IP.
type Family int

// The versions.
const (
	IPv4 Family = 4
	IPv6 Family = 6
)

// Shape is a packet's headers. The zero value is TCP over IPv4.
type Shape struct {
	UDP, IPv6 bool
	// Tunnel, unless 0, puts it in VXLAN over that.
	Tunnel         Family
	TunnelChecksum bool
}

// Shapes returns them all.
func Shapes() (all []Shape) {
	for _, s := range []Shape{{}, {Tunnel: IPv4}, {Tunnel: IPv6}, {Tunnel: IPv4, TunnelChecksum: true}, {Tunnel: IPv6, TunnelChecksum: true}} {
		for _, s.UDP = range []bool{false, true} {
			for _, s.IPv6 = range []bool{false, true} {
				all = append(all, s)
			}
		}
	}
	return all
}

func (s Shape) String() string {
	name := map[bool]string{false: "TCP", true: "UDP"}[s.UDP] + map[bool]string{false: "4", true: "6"}[s.IPv6]
	if s.Tunnel != 0 {
		name += fmt.Sprint(" in VXLAN", s.Tunnel)
	}
	if s.TunnelChecksum {
		name += " with checksums"
	}
	return name
}

// Packet is one with work left on it.
type Packet struct {
	IP   packet.IP
	Work packet.Offload
	// Segments are the finished packets that it stands for.
	Segments []packet.IP
}

// Offloaded is that of the packet and its work.
func (p Packet) Offloaded() (packet.Offloaded, bool) { return p.IP.Offloaded(p.Work) }

// Build returns a packet with length bytes of data, for segments with size bytes each.
func (s Shape) Build(size, length int) (p Packet) {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for at := 0; at < length; at += size {
		p.Segments = append(p.Segments, s.wrap(at/size, s.plain(at/size, at, data[at:min(at+size, length)], at+size >= length)))
	}
	carried := s.plain(0, 0, data, true)
	unfinish(carried)
	p.IP = s.wrap(0, carried)
	if s.TunnelChecksum {
		unfinish(p.IP)
	}
	p.Work = packet.GSO(uint16(size), uint16(len(p.IP)-len(carried)))
	return p
}

// The IDs and the sequence number are about to wrap.
const innerID, outerID, firstSeq = 0xfffe, 0xfffd, 0xfffffff0

// plain returns the nth segment, whose data is from the offset at.
func (s Shape) plain(n, at int, data []byte, last bool) packet.IP {
	if s.UDP {
		return serialize(s.IPv6, innerID+n, layers.IPProtocolUDP, &layers.UDP{SrcPort: 40000, DstPort: 40001}, data)
	}
	tcp := &layers.TCP{
		SrcPort: 40000, DstPort: 40001, Seq: firstSeq + uint32(at), ACK: true, CWR: n == 0, PSH: last, FIN: last,
		Options: []layers.TCPOption{{OptionType: layers.TCPOptionKindTimestamps, OptionData: make([]byte, 8)}},
	}
	return serialize(s.IPv6, innerID+n, layers.IPProtocolTCP, tcp, data)
}

func (s Shape) wrap(n int, carried packet.IP) packet.IP {
	if s.Tunnel == 0 {
		return carried
	}
	vxlan, macs := []byte{8, 0, 0, 0, 0, 0, 1, 0}, []byte{2, 0, 0, 0, 1, 2, 2, 0, 0, 0, 1, 1}
	payload := slices.Concat(vxlan, binary.BigEndian.AppendUint16(macs, uint16(carried.Type())), carried)
	ip := serialize(s.Tunnel == IPv6, outerID+n, layers.IPProtocolUDP, &layers.UDP{SrcPort: 50000, DstPort: 4789}, payload)
	if !s.TunnelChecksum {
		clear(ip[len(ip)-len(payload)-2:][:2])
	}
	return ip
}

type transport interface {
	gopacket.SerializableLayer
	SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
}

func serialize(v6 bool, id int, protocol layers.IPProtocol, header transport, data []byte) packet.IP {
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Id: uint16(id), Protocol: protocol, SrcIP: net.IP{192, 0, 2, 1}, DstIP: net.IP{192, 0, 2, 2}}
	if v6 {
		ip = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: protocol, SrcIP: net.ParseIP("2001:db8::1"), DstIP: net.ParseIP("2001:db8::2")}
	}
	buf := gopacket.NewSerializeBuffer()
	err := header.SetNetworkLayerForChecksum(ip)
	if err == nil {
		err = gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, ip, header, gopacket.Payload(data))
	}
	if err != nil {
		panic(err) // the layers are fixed, and fit each other
	}
	return buf.Bytes()
}

// unfinish puts the sum of the pseudo-header in place of the checksum.
func unfinish(ip packet.IP) {
	t, _ := ip.Transport()
	at := map[packet.Protocol]int{packet.TCP: 16, packet.UDP: 6}[t.Protocol]
	pseudo := slices.Concat(ip.Src().AsSlice(), ip.Dst().AsSlice(), []byte{0, byte(t.Protocol)})
	pseudo = binary.BigEndian.AppendUint16(pseudo, uint16(len(ip)-t.Offset))
	binary.BigEndian.PutUint16(ip[t.Offset+at:], ^gopacket.FoldChecksum(gopacket.ComputeChecksum(pseudo, 0)))
}
