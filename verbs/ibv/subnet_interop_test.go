//go:build interop

package ibv

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// rxe has no subnet manager, but its QPs and its QP 1 are the kernel's own.

func TestReservedUDChangesKeys(t *testing.T) {
	const depth, slot = 4, 4200
	o := open(t)
	if s := o.State(); !s.Active || s.GID != o.port.GID || s.MTU != o.port.MTU || s.PKeyIndex(verbs.DefaultPKey) != 0 {
		t.Errorf("the state is %+v", s)
	}
	qp, err := o.ReserveUD(depth, depth)
	check(t, err)
	handle, err := o.CreateAH(o.path())
	check(t, err)
	wantMessage(t, qp.Bind(0x8001, 1), "not in partition 0x8001")

	for key := verbs.QKey(1); key <= 3; key++ {
		check(t, qp.Bind(verbs.DefaultPKey, key))
		for i := range depth {
			check(t, qp.PostRecv(uint64(i), o.memory.Slice(i*slot, (i+1)*slot)))
		}
		// The first has the key of the round before, and is not admitted.
		for size, qkey := range []verbs.QKey{key - 1, key} {
			check(t, qp.PostSend(0, o.memory.Slice(depth*slot, depth*slot+8+size), verbs.Destination{AH: handle, QPN: qp.QPN(), QKey: qkey}))
		}
		received := func(c verbs.Completion) bool { return c.Kind == verbs.Received }
		got := o.until(verbs.Received, 1)
		if c := got[slices.IndexFunc(got, received)]; c.Status != verbs.Success || c.Len != 9 {
			t.Fatalf("with Q_Key %d: %+v", key, got)
		}
		for o.senders[qp.QPN()].done < uint64(2*key) {
			o.until(verbs.Sent, 1)
		}
		check(t, qp.Unbind())
		for _, c := range o.until(verbs.Received, depth-1) {
			if received(c) && c.Status != verbs.Flushed {
				t.Fatalf("after Unbind: %+v", c)
			}
		}
	}
}

const agentsAddress = "2001:db8:1::1"

// openOnIPv6 is for responses, which the kernel matches to requests by a GRH that IPv4 lacks.
func openOnIPv6(t *testing.T) *owner {
	o := open(t)
	o.gid = GIDEntry{GID: gid(agentsAddress), RoCEv2: true, NetDevice: "eth0"}
	for deadline := time.Now().Add(patience); !o.Active(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%s is not in the GID table", agentsAddress)
		}
	}
	o.port.GID = o.gid.GID
	return o
}

// One agent asks and another answers, while ib_cm has its own share of QP 1.
func TestAgentsBesideKernelCM(t *testing.T) {
	const get, response, slot = 0x01, 0x80, 512
	run(t, "ip addr add "+agentsAddress+"/64 dev eth0 nodad")
	defer run(t, "ip addr del "+agentsAddress+"/64 dev eth0")
	for _, config := range []verbs.AgentConfig{{Class: 0x03, Version: 2}, {Class: 0x4f, Version: 1, OUI: 0x024942}} {
		config.Depth, config.Window = 1, patience
		client, server := openOnIPv6(t), openOnIPv6(t)
		asking, err := client.OpenAgent(config)
		check(t, err)
		config.Methods = []uint8{get}
		answering, err := server.OpenAgent(config)
		check(t, err)
		if _, err := open(t).OpenAgent(config); !errors.Is(err, verbs.ErrGSIBusy) {
			t.Errorf("a second receiver gets %v", err)
		}

		m := make([]byte, madLen)
		copy(m, []byte{1, config.Class, config.Version, get, 15: 7, 37: 0x02, 0x49, 0x42})
		pass := func(from, to *owner, tx, rx verbs.UD) {
			t.Helper()
			handle, err := from.CreateAH(from.path())
			check(t, err)
			out := from.memory.Slice(slot, slot+madLen)
			copy(out.Data, m)
			check(t, rx.PostRecv(0, to.memory.Slice(0, slot)))
			check(t, tx.PostSend(0, out, verbs.Destination{AH: handle, QPN: verbs.GSIQPN, QKey: verbs.GSIQKey}))
			if sent := from.until(verbs.Sent, 1); sent[len(sent)-1].Status != verbs.Success {
				t.Fatalf("class %#x: sending gave %+v", config.Class, sent)
			}
			got := to.until(verbs.Received, 1)
			method := m[3]
			copy(m, to.memory.Data[verbs.GRHLen:])
			if c := got[len(got)-1]; c.QPN != rx.QPN() || c.QPN == verbs.GSIQPN || m[3] != method || m[15] != 7 {
				t.Fatalf("class %#x: got %+v with %x", config.Class, got, m)
			}
		}
		pass(client, server, asking, answering)
		m[3] |= response
		pass(server, client, answering, asking)
	}
}
