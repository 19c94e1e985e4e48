//go:build interop

package interop

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/internal/rmpp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

const tableRecords = 1000

type class struct {
	name    string
	number  mad.Class
	version uint8
	oui     uint32
	// encode returns a message in the form that RMPP takes.
	encode func(samad.Message) []byte
}

var classes = []class{
	{"pathd", pathmad.Class, pathmad.Version, pathmad.OUI, func(m samad.Message) []byte { return pathmad.Message{Message: m}.Bytes() }},
	{"SA", mad.ClassSA, samad.Version, 0, func(m samad.Message) []byte {
		headers := m.MAD()
		return append(headers[:56], m.Data...)
	}},
}

// table returns a message with records that differ from each other, and from those of another method.
func (c class) table(method mad.Method, tid uint64, records int) []byte {
	m := samad.Message{Method: method, TID: tid, Attribute: samad.AttrPath, Header: samad.Header{SMKey: 0x0123456789abcdef, Stride: samad.PathLen}}
	for i := range records {
		m.Data = samad.PathRecord{ServiceID: uint64(i+1) * 0x9e3779b97f4a7c15, DLID: verbs.LID(i), SLID: verbs.LID(method)}.Append(m.Data)
	}
	return c.encode(m)
}

// lossy drops the first MAD of each name that it lists, and keeps count.
type lossy map[string]bool

func (l lossy) drops(direction string, b []byte) bool {
	name := fmt.Sprint(direction, " ", []string{1: "DATA", "ACK", "STOP", "ABORT"}[b[25]], " ", binary.BigEndian.Uint32(b[28:]))
	if b[26]&4 != 0 {
		name = direction + " DATA last"
	}
	defer delete(l, name)
	return l[name]
}

// TestRMPP runs itself in the guest. There our RMPP, on fabric/umad as in pathd, and
// the kernel's are two agents of one port, with Soft-RoCE's loopback between them.
// It takes IPv6: over IPv4, Linux matches no response to its request.
func TestRMPP(t *testing.T) {
	if os.Getenv("RXE_VM_SHARE") == "" {
		self, err := os.Executable()
		lab.Check(t, err)
		guest := rig.Guest(t)
		out := guest.Run(t, "GUEST_ADDRESS=%v %s -test.run '^TestRMPP$' -test.v", guest.IPv6, self)
		if t.Log(out); !strings.Contains(out, "--- PASS: TestRMPP/pathd/") {
			t.Error("the guest ran no test")
		}
		return
	}
	var gid verbs.GID
	lab.Check(t, gid.UnmarshalText([]byte(os.Getenv("GUEST_ADDRESS"))))
	for _, c := range classes {
		for _, asker := range []string{"we", "Linux"} {
			run := func(name string, asked, answered int, loss lossy) {
				t.Run(fmt.Sprintf("%s/%s ask/%s", c.name, asker, name), func(t *testing.T) {
					exchange(t, c, gid, asker == "we", asked, answered, loss)
				})
			}
			run("empty", 1, 0, nil)
			run("whole", tableRecords, tableRecords, nil)
			loss := lossy{"in DATA 2": true, "in DATA 130": true, "in DATA last": true, "in ACK 1": true, "in ACK 129": true,
				"out DATA 1": true, "out DATA 30": true, "out DATA 65": true, "out DATA 200": true, "out DATA last": true, "out ACK 1": true}
			run("lossy", tableRecords, tableRecords, loss)
		}
	}
}

// exchange sends a table as a request, and another back as its response.
func exchange(t *testing.T, c class, gid verbs.GID, weAsk bool, asked, answered int, loss lossy) {
	const tid = 0x1234
	config := umad.Config{Device: "rxe0", Port: 1, Class: uint8(c.number), Version: c.version, OUI: c.oui, Timeout: time.Second}
	var kernel *kernelAgent
	if weAsk {
		kernel = openKernelAgent(t, c, gid, mad.MethodGetTable)
	} else {
		kernel, config.Methods = openKernelAgent(t, c, gid), []uint8{uint8(mad.MethodGetTable)}
	}
	agent, err := umad.Open(config)
	lab.Check(t, err)
	defer func() { lab.Check(t, agent.Close()) }()
	to := umad.Address{QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Global: true, GID: gid, GIDIndex: rig.GIDv6, HopLimit: 64}
	ours := rmpp.New[verbs.GID](rmpp.Limits{Message: 1 << 17, Transfers: 2, Bytes: 1 << 18})
	send := func(message []byte) { lab.Check(t, ours.Send(time.Now(), gid, message)) }

	ask, respond := kernel.send, send
	if weAsk {
		ask, respond = send, kernel.send
	}
	delivered := 0
	deliver := func(got []byte) {
		if got == nil {
			return
		}
		h, records := pathmad.Header(got), answered
		if delivered++; !h.Method.IsResponse() {
			records = asked
			respond(c.table(h.Method.Response(), h.TID, answered))
		}
		if want := c.table(h.Method, h.TID, records); uint32(h.TID) != tid || !bytes.Equal(got[36:], want[36:]) {
			t.Fatalf("%+v: got %d bytes, which are not the %d sent", h, len(got), len(want))
		}
	}

	ask(c.table(mad.MethodGetTable, tid, asked))
	buffer := make([]byte, 1<<17)
	for end := time.Now().Add(rig.Patience); delivered < 2 || ours.Stats().Sent == 0; {
		if time.Now().After(end) || ours.Stats().Failed != 0 {
			t.Fatalf("%d messages arrived; %+v", delivered, ours.Stats())
		}
		b, _, err := agent.RecvWithin(10 * time.Millisecond)
		lab.Check(t, err)
		if b == nil {
			ours.Tick(time.Now())
			deliver(kernel.receive(buffer))
		} else if !loss.drops("in", b) {
			got, err := ours.Receive(time.Now(), gid, b)
			if errors.Is(err, rmpp.ErrMalformed) {
				t.Fatalf("%v: %x", err, b[:40])
			}
			deliver(got)
		}
		for _, m, ok := ours.NextMAD(); ok; _, m, ok = ours.NextMAD() {
			if !loss.drops("out", m[:]) {
				lab.Check(t, agent.Send(m[:], to))
			}
		}
	}
	if t.Logf("%+v", ours.Stats()); len(loss) != 0 || delivered != 2 {
		t.Errorf("%d messages arrived, and these were never there to lose: %v", delivered, loss)
	}
}
