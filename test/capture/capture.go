// Package capture gives tests the packet captures that serve as golden data.
package capture

import (
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

func projectRoot() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// RXE returns the path of a capture of Linux's Soft-RoCE, such as "cm-rej".
func RXE(name string) string {
	return filepath.Join(projectRoot(), "testdata", "rxe", name+".pcap")
}

// AllRXE returns the names of all captures of Linux's Soft-RoCE.
func AllRXE(t testing.TB) []string {
	t.Helper()
	names, _ := filepath.Glob(RXE("*"))
	if len(names) == 0 {
		t.Fatalf("nothing matches %s", RXE("*"))
	}
	for i, path := range names {
		names[i] = strings.TrimSuffix(filepath.Base(path), ".pcap")
	}
	return names
}

// Public returns the path of a file that others published, such as
// "infiniband.pcap". The project may not redistribute those, so they lie beside
// the checkout, and the test is skipped where that folder does not exist.
func Public(t testing.TB, file string) string {
	t.Helper()
	dir := filepath.Join(projectRoot(), "..", "shared", "captures", "public")
	if _, err := os.Stat(dir); err != nil {
		t.Skipf("needs the public captures in %s", dir)
	}
	return filepath.Join(dir, file)
}

// Frames returns the records of a pcap file.
func Frames(t testing.TB, path string) [][]byte {
	t.Helper()
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = f.Close() }()
	r, err := pcapgo.NewReader(f)
	if err != nil {
		t.Fatalf("%s: %v", path, err)
	}
	var frames [][]byte
	for {
		data, _, err := r.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return frames
		}
		if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		frames = append(frames, data)
	}
}

// Datagram is one RoCEv2 packet.
type Datagram struct {
	Src, Dst netip.AddrPort
	ID       uint16 // of the IPv4 header
	Data     []byte // BTH to ICRC
}

// ParseRoCE takes the RoCEv2 packet out of an Ethernet frame.
func ParseRoCE(t testing.TB, frame []byte) Datagram {
	t.Helper()
	p := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default)
	udp, ok := p.TransportLayer().(*layers.UDP)
	if !ok {
		t.Fatalf("not UDP: %x", frame)
	}
	src, _ := netip.AddrFromSlice(p.NetworkLayer().NetworkFlow().Src().Raw())
	dst, _ := netip.AddrFromSlice(p.NetworkLayer().NetworkFlow().Dst().Raw())
	d := Datagram{
		Src:  netip.AddrPortFrom(src, uint16(udp.SrcPort)),
		Dst:  netip.AddrPortFrom(dst, uint16(udp.DstPort)),
		Data: udp.Payload,
	}
	if ip, ok := p.NetworkLayer().(*layers.IPv4); ok {
		d.ID = ip.Id
	}
	return d
}

// RoCE returns the packets of a capture of RoCEv2 on Ethernet.
func RoCE(t testing.TB, path string) []Datagram {
	t.Helper()
	var all []Datagram
	for _, frame := range Frames(t, path) {
		all = append(all, ParseRoCE(t, frame))
	}
	return all
}

// Native is one packet of native InfiniBand.
type Native struct {
	SLID, DLID uint16
	GRH        []byte // nil if there is none
	Data       []byte // BTH to ICRC
}

// InfiniBand returns the packets of the public infiniband.pcap: frame N is at N-1.
func InfiniBand(t testing.TB) []Native {
	t.Helper()
	const erfLen, lrhLen, grhLen, nextIsGRH = 16, 8, 40, 3
	var all []Native
	for _, record := range Frames(t, Public(t, "infiniband.pcap")) {
		lrh := record[erfLen:]
		words := int(binary.BigEndian.Uint16(lrh[4:]) & 0x7ff)
		p := Native{DLID: binary.BigEndian.Uint16(lrh[2:]), SLID: binary.BigEndian.Uint16(lrh[6:]), Data: lrh[lrhLen : 4*words]}
		if lrh[1]&3 == nextIsGRH {
			p.GRH, p.Data = p.Data[:grhLen], p.Data[grhLen:]
		}
		all = append(all, p)
	}
	return all
}

// Payload returns what a SEND or ACK carries between its headers and its padding.
// data runs from BTH to ICRC.
func Payload(data []byte) []byte {
	const bthLen, dethLen, icrcLen, udSendOnly = 12, 8, 4, 0x64
	start := bthLen
	if data[0] == udSendOnly {
		start += dethLen
	}
	return data[start : len(data)-icrcLen-int(data[1]>>4&3)]
}
