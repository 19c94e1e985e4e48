package roce

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"net/netip"
	"os"
	"regexp"
	"testing"

	"github.com/ipoibd/ipoibd/test/capture"
	"github.com/ipoibd/ipoibd/verbs"
)

// reproduce checks a packet that others made: our ICRC equals theirs, the IP ID
// can be solved for, and its headers come back out as they went in.
func reproduce(t *testing.T, d capture.Datagram) {
	t.Helper()
	var c ICRC
	c.SetFlow(d.Src, d.Dst)
	if id, ok := c.Check(d.Data); !ok || id != d.ID {
		t.Fatalf("Check = ID %#x, %v; the capture has ID %#x: %x", id, ok, d.ID, d.Data)
	}
	end := len(d.Data) - ICRCLen
	headers, payload := d.Data[:BTHLen], d.Data[BTHLen:end]
	if p, ok := roundTrip(t, d.Data[:end]); ok {
		headers, payload = d.Data[:end-len(p)-Pad(len(p))], p
	}
	got := c.Sum(d.ID, headers, payload)
	if want := binary.LittleEndian.Uint32(d.Data[end:]); got != want {
		t.Fatalf("Sum = %#x, want %#x: %x", got, want, d.Data)
	}
}

func roundTrip(t *testing.T, packet []byte) (payload []byte, ok bool) {
	t.Helper()
	var h Header
	payload, err := h.Parse(packet)
	if errors.Is(err, ErrOpcode) {
		return nil, false
	}
	if err != nil {
		t.Fatalf("%v: %x", err, packet)
	}
	want := bytes.Clone(packet[:len(packet)-len(payload)-Pad(len(payload))])
	want[4], want[8] = 0, want[8]&0x80 // congestion marks and reserved bits are not kept
	if got := h.Append(nil, len(payload)); !bytes.Equal(got, want) {
		t.Fatalf("headers %x came back as %x", want, got)
	}
	return payload, true
}

func TestLinuxCaptures(t *testing.T) {
	for _, name := range capture.AllRXE(t) {
		t.Run(name, func(t *testing.T) {
			for _, d := range capture.RoCE(t, capture.RXE(name)) {
				reproduce(t, d)
			}
		})
	}
}

func TestAdapterCapture(t *testing.T) {
	packets := capture.RoCE(t, capture.Public(t, "roce-rc-send.pcap"))
	if len(packets) != 105 {
		t.Fatalf("read %d packets", len(packets))
	}
	for _, d := range packets {
		reproduce(t, d)
	}
}

func TestInfiniBandCapture(t *testing.T) {
	for i, p := range capture.InfiniBand(t) {
		if _, ok := roundTrip(t, p.Data[:len(p.Data)-ICRCLen]); !ok {
			t.Errorf("frame %d has an opcode that is not understood", i+1)
		}
	}
}

func TestVectors(t *testing.T) {
	text, err := os.ReadFile(capture.Public(t, "vectors.txt"))
	if err != nil {
		t.Fatal(err)
	}
	vectors := regexp.MustCompile(`kind: eth-rocev2\nhex: (\w+)`).FindAllSubmatch(text, -1)
	if len(vectors) != 5 {
		t.Fatalf("found %d RoCEv2 vectors", len(vectors))
	}
	for _, v := range vectors {
		frame, err := hex.DecodeString(string(v[1]))
		if err != nil {
			t.Fatal(err)
		}
		reproduce(t, capture.ParseRoCE(t, frame))
	}
}

func TestEveryFlippedBitIsCaught(t *testing.T) {
	for _, name := range []string{"rc-65524-mtu4096", "ipv6-rc"} {
		d := capture.RoCE(t, capture.RXE(name))[0]
		var c ICRC
		c.SetFlow(d.Src, d.Dst)
		for bit := range 8 * len(d.Data) {
			d.Data[bit/8] ^= 1 << (bit % 8)
			if _, ok := c.Check(d.Data); ok != (bit/8 == 4) { // routers may change byte 4
				t.Fatalf("%s: with bit %d flipped, Check = %v", name, bit, ok)
			}
			d.Data[bit/8] ^= 1 << (bit % 8)
		}
	}
}

func TestSyndromesOfLinux(t *testing.T) {
	if got := RNRNak(verbs.RNRTimerFromCode(24)); got != 0x38 {
		t.Errorf("RNR NAK for code 24 is %#x", got)
	}
	for s, want := range map[Syndrome]bool{0x1f: false, 0x20: true, 0x3f: true, 0x40: false, 0x60: false} {
		if _, got := s.RNRTimer(); got != want {
			t.Errorf("%#x is an RNR NAK: %v", s, got)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, name := range []string{"ud", "rc-small-mtu1024"} {
		for _, d := range capture.RoCE(f, capture.RXE(name)) {
			f.Add(d.Data[:len(d.Data)-ICRCLen], d.ID)
		}
	}
	f.Fuzz(func(t *testing.T, packet []byte, id uint16) {
		var h, again Header
		payload, err := h.Parse(packet)
		if err != nil || len(packet)+ICRCLen > MaxPacketLen {
			return
		}
		var c ICRC
		c.SetFlow(netip.MustParseAddrPort("192.0.2.1:4791"), netip.MustParseAddrPort("192.0.2.2:4791"))
		headers := h.Append(nil, len(payload))
		out := append(append(bytes.Clone(headers), payload...), zeros[:Pad(len(payload))]...)
		if p, err := again.Parse(out); err != nil || again != h || !bytes.Equal(p, payload) {
			t.Fatalf("%+v came back as %+v, %v", h, again, err)
		}
		if got, ok := c.Check(binary.LittleEndian.AppendUint32(out, c.Sum(id, headers, payload))); !ok || got != id {
			t.Fatalf("ID %#x came back as %#x, %v", id, got, ok)
		}
	})
}

func BenchmarkCheck(b *testing.B) {
	d := capture.RoCE(b, capture.RXE("rc-65524-mtu4096"))[0]
	var c ICRC
	c.SetFlow(d.Src, d.Dst)
	b.SetBytes(int64(len(d.Data)))
	for b.Loop() {
		c.Check(d.Data)
	}
}
