//go:build ib

package ib

import (
	"bytes"
	"encoding/binary"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// capture is what has crossed the cable, either way, since a moment. Each packet is cut to about 500 bytes.
type capture struct {
	t    testing.TB
	path string
	skip int // frames that came before
}

// capture starts a capture.
func (s *subnet) capture() *capture {
	s.t.Helper()
	need.Tools(s.t, "tshark")
	c := &capture{t: s.t, path: s.frames}
	c.eachFrame(func([]byte, gopacket.CaptureInfo) { c.skip++ })
	return c
}

func (c *capture) eachFrame(f func([]byte, gopacket.CaptureInfo)) {
	c.t.Helper()
	file, err := os.Open(c.path)
	lab.Check(c.t, err)
	defer func() { _ = file.Close() }()
	r, err := pcapgo.NewReader(file)
	lab.Check(c.t, err)
	for n, skip := 0, c.skip; ; n++ {
		frame, info, err := r.ZeroCopyReadPacketData()
		if err != nil { // the end, or a frame that QEMU is still writing
			return
		}
		if n >= skip {
			f(frame, info)
		}
	}
}

// pcap returns the packets so far as ibdump would write them, each behind an ERF header.
func (c *capture) pcap() *bytes.Buffer {
	const (
		linkTypeERF   = layers.LinkType(197)
		erfLen        = 16
		erfInfiniBand = 21
		erfVarying    = 4
		ethernetLen   = 14
		holdsPacket   = 0x88b5
	)
	var out bytes.Buffer
	w := pcapgo.NewWriter(&out)
	lab.Check(c.t, w.WriteFileHeader(1<<16, linkTypeERF))
	c.eachFrame(func(frame []byte, info gopacket.CaptureInfo) {
		if binary.BigEndian.Uint16(frame[ethernetLen-2:]) != holdsPacket {
			return
		}
		packet, length, at := frame[ethernetLen:], info.Length-ethernetLen, info.Timestamp
		record := binary.LittleEndian.AppendUint64(nil, uint64(at.Unix())<<32|uint64(at.Nanosecond())<<32/1e9)
		record = append(record, erfInfiniBand, erfVarying)
		for _, field := range []int{erfLen + len(packet), 0, length} { // the record's length, losses, the packet's length
			record = binary.BigEndian.AppendUint16(record, uint16(field))
		}
		info.CaptureLength, info.Length = erfLen+len(packet), erfLen+length
		lab.Check(c.t, w.WritePacket(info, append(record, packet...)))
	})
	return &out
}

// fields returns these fields, by tshark's names, of each packet so far that a display filter matches.
// Of frame.time_epoch only differences count.
func (c *capture) fields(filter string, names ...string) (rows [][]string) {
	c.t.Helper()
	tshark := exec.Command("tshark", "-r", "-", "-n", "-Y", filter, "-T", "fields",
		"--disable-protocol", "rpcordma", "--disable-protocol", "infiniband_sdp")
	for _, name := range names {
		tshark.Args = append(tshark.Args, "-e", name)
	}
	var complaints bytes.Buffer
	tshark.Stdin, tshark.Stderr = c.pcap(), &complaints
	out, err := tshark.Output()
	if err != nil {
		c.t.Fatalf("%v: %v: %s", tshark.Args, err, &complaints)
	}
	for line := range strings.Lines(string(out)) {
		rows = append(rows, strings.Split(strings.TrimSuffix(line, "\n"), "\t"))
	}
	return rows
}

// count returns how many packets so far a display filter matches.
func (c *capture) count(filter string) int {
	c.t.Helper()
	return len(c.fields(filter, "frame.number"))
}
