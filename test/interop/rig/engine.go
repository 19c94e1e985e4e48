package rig

import (
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

// AckTimeout is 1.07 s, which outlasts the pauses of a guest on a busy machine.
const AckTimeout verbs.Timeout = 18

// Engine is the embedded engine on a host, for a test to drive.
type Engine struct {
	verbs.Device
	t       testing.TB
	buffers []verbs.Buffer // for receiving, by ID
}

// Engine starts the embedded engine on one of a host's addresses.
func (m *Machine) Engine(t testing.TB, addr netip.Addr) *Engine {
	t.Helper()
	e := &Engine{t: t}
	lab.Check(t, m.Host.Do(func() (err error) {
		e.Device, err = soft.Open(soft.Config{Device: addr.String()})
		return err
	}))
	t.Cleanup(func() { lab.Check(t, e.Close()) })
	return e
}

// Buffer returns size bytes of registered memory.
func (e *Engine) Buffer(size int) verbs.Buffer {
	e.t.Helper()
	region, err := e.Alloc(size)
	lab.Check(e.t, err)
	return region.Buffer().Slice(0, size)
}

// Copy returns data in registered memory.
func (e *Engine) Copy(data []byte) verbs.Buffer {
	e.t.Helper()
	b := e.Buffer(len(data))
	copy(b.Data, data)
	return b
}

// Receiver is an SRQ or a UD QP.
type Receiver interface {
	PostRecv(id uint64, b verbs.Buffer) error
}

// Offer posts n new receive buffers.
func (e *Engine) Offer(q Receiver, n, size int) {
	e.t.Helper()
	for range n {
		e.buffers = append(e.buffers, e.Buffer(size))
		lab.Check(e.t, q.PostRecv(uint64(len(e.buffers)-1), e.buffers[len(e.buffers)-1]))
	}
}

// Take returns a copy of what a receive has brought, from offset on, and offers its buffer again.
func (e *Engine) Take(q Receiver, c verbs.Completion, offset int) []byte {
	e.t.Helper()
	b := e.buffers[c.ID]
	message := append([]byte{}, b.Data[offset:][:c.Len]...)
	lab.Check(e.t, q.PostRecv(c.ID, b))
	return message
}

// Path returns the way to an address.
func (e *Engine) Path(to netip.Addr) verbs.Path {
	return verbs.Path{DGID: verbs.GIDFromAddr(to), PKey: verbs.DefaultPKey, MTU: e.Port().MTU, HopLimit: 64}
}

// Until drives the engine, and hands its completions to handle, until done says so.
// It asks done after each turn, and at least every few milliseconds.
func (e *Engine) Until(what string, done func() bool, handle func(verbs.Completion)) {
	e.t.Helper()
	var out [16]verbs.Completion
	for end := time.Now().Add(Patience); !done(); {
		if time.Now().After(end) {
			drops := e.Counters().Drops
			e.t.Fatalf("waited %v for %s; drops: %v", Patience, what, drops.ByName())
		}
		e.Flush(time.Now())
		lab.Check(e.t, e.Wait(nil, time.Now().Add(10*time.Millisecond)))
		for _, c := range out[:e.Poll(time.Now(), out[:])] {
			handle(c)
		}
	}
	e.Flush(time.Now())
}
