//go:build interop

package interop

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

// TestSAResponses runs itself in the guest. Unlike ibsim, Linux lets a response through
// only while its request waits, and hands back a request that has waited in vain.
func TestSAResponses(t *testing.T) {
	if os.Getenv("RXE_VM_SHARE") == "" {
		self, err := os.Executable()
		lab.Check(t, err)
		guest := rig.Guest(t)
		out := guest.Run(t, "GUEST_ADDRESS=%v %s -test.run '^TestSAResponses$' -test.v", guest.IPv6, self)
		if t.Log(out); !strings.Contains(out, "--- PASS: TestSAResponses") {
			t.Error("the guest ran no test")
		}
		return
	}
	port, err := umad.ReadPort("rxe0", 0)
	if err != nil || port.Number != 1 || port.LinkLayer != verbs.Ethernet || !port.State.Active || port.State.PKeyIndex(verbs.DefaultPKey) != 0 {
		t.Fatalf("read %+v, %v", port, err)
	}
	to := umad.Address{QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Global: true, GIDIndex: rig.GIDv6, HopLimit: 64}
	lab.Check(t, to.GID.UnmarshalText([]byte(os.Getenv("GUEST_ADDRESS"))))
	open := func(timeout time.Duration, methods ...uint8) *umad.Agent {
		a, err := umad.Open(umad.Config{Device: "rxe0", Port: 1, Class: uint8(mad.ClassSA), Version: samad.Version, Methods: methods, Timeout: timeout})
		lab.Check(t, err)
		t.Cleanup(func() { lab.Check(t, a.Close()) })
		return a
	}
	send := func(a *umad.Agent, m samad.Message) {
		wire := m.MAD()
		lab.Check(t, a.Send(wire[:], to))
	}
	receive := func(a *umad.Agent) (m samad.Message) {
		lab.Eventually(t, rig.Patience, func() error {
			payload, _, err := a.RecvWithin(time.Second)
			lab.Check(t, err)
			m, err = samad.Parse(payload)
			return err
		})
		return m
	}

	const brief = 20 * time.Millisecond
	server, patient, hasty, deaf := open(0, uint8(mad.MethodGet)), open(rig.Patience), open(brief), open(0)
	for _, client := range []*umad.Agent{hasty, deaf, patient} {
		question := samad.Request(mad.MethodGet, samad.PathDLID, samad.PathRecord{DLID: 8})
		question.TID = 0x1234
		send(client, question)
		if answer := receive(server); client != hasty {
			answer.Method = answer.Method.Response()
			send(server, answer)
		}
	}
	if m := receive(patient); uint32(m.TID) != 0x1234 || m.Method != mad.MethodGet.Response() {
		t.Errorf("got %+v", m)
	}
	lab.Eventually(t, rig.Patience, func() error {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(hasty.FD()), Events: unix.POLLIN}}, 0); n != 1 {
			return errors.New("the request that timed out has not come back")
		}
		return nil
	})
	for _, client := range []*umad.Agent{hasty, deaf} {
		if payload, _, err := client.Recv(); payload != nil || err != nil {
			t.Errorf("got %x, %v", payload, err)
		}
	}
}
