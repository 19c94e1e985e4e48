package ibcm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/test/capture"
	"github.com/ipoibd/ipoibd/test/need"
)

// cmPayload returns the CM MAD in a packet that runs from BTH to ICRC, or nil.
func cmPayload(packet []byte) []byte {
	const udSendOnly = 0x64
	if packet[0] != udSendOnly || binary.BigEndian.Uint32(packet[4:])&0xffffff != 1 {
		return nil
	}
	if p := capture.Payload(packet); mad.Class(p[1]) == mad.ClassCM {
		return p
	}
	return nil
}

// kernelMADs returns the CM MADs that Linux wrote in the captures of rxe.
func kernelMADs(t testing.TB) (all [][]byte) {
	for _, name := range capture.AllRXE(t) {
		for i, d := range capture.RoCE(t, capture.RXE(name)) {
			handMade := name == "cm-ipoib-service-id-rej" && i != 1 && i != 3
			if p := cmPayload(d.Data); p != nil && !handMade {
				all = append(all, p)
			}
		}
	}
	return all
}

// reencode checks that each MAD survives the codec, and counts them by type.
func reencode(t *testing.T, mads [][]byte) map[string]int {
	counts := map[string]int{}
	for _, want := range mads {
		tid, msg, err := decode(want)
		if err != nil {
			t.Fatalf("%v: %x", err, want)
		}
		if got := encode(tid, msg); !bytes.Equal(got[:], want) {
			t.Errorf("%T:\n got %x\nwant %x", msg, got, want)
		}
		counts[reflect.TypeOf(msg).Elem().Name()]++
	}
	return counts
}

func TestReencodeRXE(t *testing.T) {
	counts := reencode(t, kernelMADs(t))
	for _, name := range []string{"req", "rep", "rtu", "rej", "dreq", "drep"} {
		if counts[name] < 3 {
			t.Errorf("too few of %s in the captures: %v", name, counts)
		}
	}
}

func TestReencodeInfiniBand(t *testing.T) {
	var mads [][]byte
	for _, p := range capture.InfiniBand(t) {
		if m := cmPayload(p.Data); m != nil {
			mads = append(mads, m)
		}
	}
	if got, want := reencode(t, mads), map[string]int{"req": 3, "rep": 3, "rtu": 3}; !maps.Equal(got, want) {
		t.Errorf("found %v, want %v", got, want)
	}
}

func everyMessage() []message {
	return []message{new(req), new(rep), new(rtu), new(mra), new(rej), new(dreq), new(drep)}
}

func TestLayoutsFillTheMAD(t *testing.T) {
	for _, msg := range everyMessage() {
		c := cursor{data: make([]byte, mad.Len)}
		if msg.layout(&c); c.bit != 8*(mad.Len-mad.HeaderLen) {
			t.Errorf("%T has %d bits", msg, c.bit)
		}
	}
}

// No capture has an MRA, and tshark does not dissect one.
func TestMRALayout(t *testing.T) {
	m := encode(0, &mra{commIDs: commIDs{0x01020304, 0x05060708}, about: aboutREP, timeout: 20, private: [222]byte{9}})
	if want := []byte{1, 2, 3, 4, 5, 6, 7, 8, 1 << 6, 20 << 3, 9}; !bytes.HasPrefix(m.Data(), want) || m.Header().Attribute != 0x11 {
		t.Errorf("got %x", m[:36])
	}
}

// tshark reads too few bytes of this word, so it cannot judge these two fields.
func TestFlowLabelAndRateLayout(t *testing.T) {
	m := encode(0, &req{primary: reqPath{flowLabel: 0xabcde, rate: 0x3f}})
	equal(t, "bytes 88 to 91", binary.BigEndian.Uint32(m.Data()[88:]), 0xabcde03f)
}

// dissected lists fields of msg under tshark's names.
func dissected(msg message) map[string]string {
	f := map[string]string{}
	put := func(name string, v any) { f["infiniband.cm."+name] = fmt.Sprintf("%d", v) }
	flag := func(name string, v bool) { put(name, map[bool]int{true: 1}[v]) }
	switch m := msg.(type) {
	case *req:
		put("req", m.localID)
		put("req.serviceid", m.service)
		put("req.localcaguid", m.guid)
		put("req.localqkey", m.qkey)
		put("req.localqpn", m.qpn)
		put("req.responderres", m.responderResources)
		put("req.initdepth", m.initiatorDepth)
		put("req.remoteresptout", m.remoteTimeout)
		put("req.transpsvctype", m.transport)
		flag("req.e2eflowctrl", m.flowControl)
		put("req.startpsn", m.psn)
		put("req.localresptout", m.localTimeout)
		put("req.retrcount", m.retry)
		put("req.pkey", m.pkey)
		put("req.pppmtu", m.mtu)
		put("req.rnrretrcount", m.rnrRetry)
		put("req.maxcmretr", m.maxRetries)
		flag("req.srq", m.srq)
		put("req.ext_transport", m.extendedTransport)
		for prefix, p := range map[string]reqPath{"req.prim_": m.primary, "req.alt_": m.alternate} {
			put(prefix+"locallid", p.localLID)
			put(prefix+"remotelid", p.remoteLID)
			put(prefix+"tfcclass", p.trafficClass)
			put(prefix+"hoplim", p.hopLimit)
			put(prefix+"sl", p.sl)
			flag(prefix+"subnetlocal", p.subnetLocal)
			put(prefix+"localacktout", p.ackTimeout)
		}
	case *rep:
		put("rep", m.local)
		put("rep.remotecommid", m.remote)
		put("rep.localqpn", m.qpn)
		put("rep.startpsn", m.psn)
		put("rep.respres", m.responderResources)
		put("rep.initdepth", m.initiatorDepth)
		put("rep.tgtackdelay", m.ackDelay)
		put("rep.failoveracc", m.failover)
		flag("rep.e2eflowctrl", m.flowControl)
		put("rep.rnrretrcount", m.rnrRetry)
		flag("rep.srq", m.srq)
		put("rep.localcaguid", m.guid)
	case *rtu:
		put("rtu.localcommid", m.local)
		put("rtu.remotecommid", m.remote)
	case *rej:
		put("rej.localcommid", m.local)
		put("rej.remotecommid", m.remote)
		put("rej.msgrej", m.about)
		put("rej.rejinfolen", m.ariLen)
		put("rej.reason", m.reason)
	case *dreq:
		put("dreq.localcommid", m.local)
		put("dreq.remotecommid", m.remote)
		put("req.remoteqpneecn", m.remoteQPN)
	case *drep:
		put("drsp.localcommid", m.local)
		put("drsp.remotecommid", m.remote)
	}
	return f
}

// Captures leave most fields zero, and one layout both reads and writes, so two
// swapped fields would survive a round trip. tshark reads random values instead.
func TestFieldsAgainstTshark(t *testing.T) {
	need.Tools(t, "tshark")
	frame := capture.Frames(t, capture.RXE("cm-rej"))[0]
	const icrcLen = 4
	slot := frame[len(frame)-icrcLen-mad.Len:]

	var pcap bytes.Buffer
	w := pcapgo.NewWriter(&pcap)
	must(t, w.WriteFileHeader(65535, layers.LinkTypeEthernet))
	random := rand.NewChaCha8([32]byte{})
	var want []map[string]string
	all := map[string]string{}
	for range 8 {
		for _, msg := range everyMessage() {
			noise := make([]byte, mad.Len)
			_, _ = random.Read(noise)
			msg.layout(&cursor{data: noise})
			m := encode(random.Uint64(), msg)
			copy(slot, m[:])
			must(t, w.WritePacket(gopacket.CaptureInfo{CaptureLength: len(frame), Length: len(frame)}, frame))
			want = append(want, dissected(msg))
			maps.Copy(all, dissected(msg))
		}
	}
	path := filepath.Join(t.TempDir(), "cm.pcap")
	must(t, os.WriteFile(path, pcap.Bytes(), 0o600))

	names := slices.Sorted(maps.Keys(all))
	args := []string{"-n", "-r", path, "-T", "fields", "-e", "frame.number"}
	for _, name := range names {
		args = append(args, "-e", name)
	}
	out, err := exec.Command("tshark", args...).Output()
	must(t, err)
	lines := strings.Split(strings.TrimSuffix(string(out), "\n"), "\n")
	if len(lines) != len(want) {
		t.Fatalf("tshark read %d packets of %d", len(lines), len(want))
	}
	for i, line := range lines {
		for j, text := range strings.Split(line, "\t")[1:] {
			ours, has := want[i][names[j]]
			theirs, err := strconv.ParseUint(text, 0, 64)
			if has && (err != nil || strconv.FormatUint(theirs, 10) != ours) {
				t.Errorf("packet %d, %s: wrote %s, tshark reads %q", i+1, names[j], ours, text)
			}
		}
	}
}

func TestDecodeErrors(t *testing.T) {
	good := encode(1, new(rtu))
	with := func(at int, v byte) []byte { m := good; m[at] = v; return m[:] }
	for name, c := range map[string]struct {
		payload []byte
		want    error
	}{
		"empty":         {nil, ErrMalformed},
		"short":         {good[:255], ErrMalformed},
		"base version":  {with(0, 2), ErrMalformed},
		"class version": {with(2, 1), ErrMalformed},
		"method":        {with(3, 0x81), ErrMalformed},
		"SA":            {with(1, 3), ErrStray},
		"LAP":           {with(17, 0x19), ErrStray},
	} {
		if _, _, err := decode(c.payload); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func FuzzCodec(f *testing.F) {
	for _, m := range kernelMADs(f) {
		f.Add(m)
	}
	m := encode(1, new(mra))
	f.Add(m[:])
	f.Fuzz(func(t *testing.T, b []byte) {
		tid, msg, err := decode(b)
		if err != nil {
			return
		}
		m := encode(tid, msg)
		for i := range m {
			if m[i]&^b[i] != 0 {
				t.Fatalf("byte %d: %#x became %#x", i, b[i], m[i])
			}
		}
		if tid2, msg2, err := decode(m[:]); err != nil || tid2 != tid || !reflect.DeepEqual(msg, msg2) {
			t.Fatalf("%+v became %+v, %v", msg, msg2, err)
		}
	})
}
