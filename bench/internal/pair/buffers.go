package pair

import (
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// buffers is an SRQ with its memory: a [srq.Queue], or else fixed.
type buffers interface {
	SRQ() verbs.SRQ
	Handle(time.Time, verbs.Completion) bool
	Take(verbs.Completion) (srq.Slot, []byte)
	Release(time.Time, srq.Slot)
	Deadline() time.Time
	Tick(time.Time)
	Stats() srq.Stats
	Err() error
}

// openQueue gives an end the daemon's own SRQ.
func (e *end) openQueue(t params) (err error) {
	if e.grants, err = credit.NewMessages(e.device); err != nil {
		return err
	}
	now := time.Now()
	e.queue, err = srq.New(now, e.device, srq.Config{
		Policy: srq.Credits, Size: t.SRQSize, MemoryLimit: t.SRQMemory,
		Setup: func(work, done func()) { work(); done() },
	})
	if err != nil {
		return err
	}
	e.buffers = e.queue
	return e.queue.Start(now)
}

// tend lets the buffers age.
func (e *end) tend(now time.Time) error {
	if at := e.buffers.Deadline(); !at.IsZero() && !now.Before(at) {
		e.buffers.Tick(now)
	}
	return e.buffers.Err()
}

// fixed is an SRQ whose buffers are the size of a message, as perftest's are.
type fixed struct {
	params
	srq    verbs.SRQ
	region verbs.Buffer
	err    error
}

func newFixed(device verbs.Device, t params) (*fixed, error) {
	region, err := device.Alloc(int(t.memory()))
	if err != nil {
		return nil, err
	}
	f := &fixed{params: t, region: region.Buffer()}
	if f.srq, err = device.CreateSRQ(t.SRQSize, 0); err != nil {
		return nil, err
	}
	for s := range srq.Slot(t.SRQSize) {
		f.Release(time.Time{}, s)
	}
	return f, f.err
}

func (f *fixed) buffer(s srq.Slot) verbs.Buffer {
	from := int(s) * f.slot()
	return f.region.Slice(from, from+f.Message)
}

func (f *fixed) Take(c verbs.Completion) (srq.Slot, []byte) {
	s := srq.Slot(c.ID)
	if c.Status != verbs.Success {
		return s, nil
	}
	return s, f.buffer(s).Data[:c.Len]
}

func (f *fixed) Release(_ time.Time, s srq.Slot) {
	if err := f.srq.PostRecv(uint64(s), f.buffer(s)); err != nil {
		f.err = fmt.Errorf("post a receive: %w", err)
	}
}

func (f *fixed) Stats() srq.Stats {
	return srq.Stats{Posted: f.SRQSize, Target: f.SRQSize, MemoryBytes: f.memory()}
}

func (f *fixed) SRQ() verbs.SRQ                        { return f.srq }
func (f *fixed) Err() error                            { return f.err }
func (*fixed) Handle(time.Time, verbs.Completion) bool { return false }
func (*fixed) Deadline() time.Time                     { return time.Time{} }
func (*fixed) Tick(time.Time)                          {}
