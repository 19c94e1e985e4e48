//go:build interop

package ibv

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

const madLen = 256

// dreq returns a request to end a connection that does not exist. All have one
// transaction ID, and end in mark.
func dreq(mark byte) []byte {
	mad := make([]byte, madLen)
	copy(mad, []byte{1, cmClass, cmVersion, methodSend, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0x15})
	mad[madLen-1] = mark
	return mad
}

// The kernel's CM keeps QP 1 to itself, but understands what umad sends it.
func TestGSIBesideKernelCM(t *testing.T) {
	o := open(t)
	_, err := o.OpenGSI(1, 1)
	if wantMessage(t, err, "ib_cm"); !errors.Is(err, verbs.ErrGSIBusy) {
		t.Errorf("got %v", err)
	}
	config := umad.Config{Device: "rxe0", Port: 1, Class: cmClass, Version: cmVersion, Methods: []uint8{methodSend}}
	if _, err := umad.Open(config); !errors.Is(err, umad.ErrInUse) {
		t.Errorf("the kernel's own refusal reads as %v", err)
	}

	config.Methods = nil
	agent, err := umad.Open(config)
	check(t, err)
	defer func() { check(t, agent.Close()) }()
	before := o.sysfs.text("cm_rx_msgs", "dreq")
	check(t, agent.Send(dreq(0), umad.Address{
		QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Global: true, GID: o.port.GID, GIDIndex: uint8(o.gid.Index), HopLimit: 64,
	}))
	for deadline := time.Now().Add(patience); o.sysfs.text("cm_rx_msgs", "dreq") == before; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the kernel's CM counted no DREQ")
		}
	}
}

func TestGSI(t *testing.T) {
	run(t, "rmmod rdma_ucm rdma_cm ib_cm")
	defer run(t, "modprobe rdma_ucm")

	t.Run("Unavailable", func(t *testing.T) {
		wantMessage(t, child(t, "gsi", "libibumad.so.3"), "install libibumad3")
		wantMessage(t, child(t, "gsi-nobody", ""), "/dev/infiniband/umad0", "permission denied", "udev")
		run(t, "rmmod ib_umad")
		defer run(t, "modprobe ib_umad")
		wantMessage(t, unavailableGSI(open(t)), "modprobe ib_umad")
	})
	t.Run("Exchange", testGSIExchange)
	t.Run("Again", func(t *testing.T) { // closing the device has let go of it
		_, err := open(t).OpenGSI(1, 1)
		check(t, err)
	})
}

func testGSIExchange(t *testing.T) {
	const depth, slot = 8, 512
	o := open(t)
	qp, err := o.OpenGSI(depth, depth)
	check(t, err)
	if _, err := open(t).OpenGSI(1, 1); !errors.Is(err, verbs.ErrGSIBusy) {
		t.Errorf("a second claim gives %v", err)
	}
	handle, err := o.CreateAH(o.path())
	check(t, err)
	to := verbs.Destination{AH: handle, QPN: verbs.GSIQPN, QKey: verbs.GSIQKey}
	buffer := func(i uint64) verbs.Buffer { return o.memory.Slice(int(i)*slot, int(i+1)*slot) }
	send := func(i uint64) error {
		b := buffer(depth+i).Slice(0, madLen)
		copy(b.Data, dreq(byte(i)))
		return qp.PostSend(i, b, to)
	}

	for i := range uint64(depth) {
		check(t, qp.PostRecv(i, buffer(i)))
		check(t, send(i))
	}
	if s, r := send(depth), qp.PostRecv(0, buffer(0)); !errors.Is(s, verbs.ErrQueueFull) || !errors.Is(r, verbs.ErrQueueFull) {
		t.Errorf("full queues give %v and %v", s, r)
	}
	var sent, received uint64
	from := verbs.Source{GID: o.port.GID, QPN: verbs.GSIQPN, PKey: verbs.DefaultPKey}
	for deadline := time.Now().Add(patience); sent+received < 2*depth; {
		for _, c := range o.turn(deadline) {
			if c == (verbs.Completion{Kind: verbs.Sent, QPN: verbs.GSIQPN, ID: sent}) {
				sent++
				continue
			}
			if c != (verbs.Completion{Kind: verbs.Received, QPN: verbs.GSIQPN, ID: c.ID, Len: madLen, From: from}) {
				t.Fatalf("got %+v", c)
			}
			got, want := buffer(c.ID).Data[verbs.GRHLen:][:madLen], dreq(byte(received))
			copy(want[8:12], got[8:]) // the kernel's half of the transaction ID
			if !bytes.Equal(got, want) {
				t.Fatalf("MAD %d arrived as %x", received, got)
			}
			received++
		}
		if time.Now().After(deadline) {
			t.Fatalf("sent %d and received %d", sent, received)
		}
	}

	// With no buffer, a MAD is dropped rather than left to keep Wait awake.
	check(t, send(0))
	for deadline := time.Now().Add(patience); o.Counters().Drops[drop.NoUDBuffer] != 1; o.turn(time.Now().Add(time.Second / 10)) {
		if time.Now().After(deadline) {
			t.Fatal("no drop was counted")
		}
	}

	foreign := o.path()
	foreign.PKey = 0x8001
	to.AH, err = o.CreateAH(foreign)
	check(t, err)
	wantMessage(t, send(0), "not in partition 0x8001")
}
