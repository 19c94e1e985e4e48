package srq

import (
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// SlotSize is the size of every buffer: room for the largest IPoIB message.
const SlotSize = 65536

const (
	chunkSlots   = 32 // 2 MiB are allocated and freed together
	chunksPerJob = 16 // so that a large growth becomes usable in steps
	// A pool may have this many slots whatever the budget is. Each ACK that the host sends takes a slot. A peer without
	// credits can be slowed only by its windows, which are never under two segments, and loses its connection to one RNR NAK.
	minSendSlots, minReceiveSlots, minWindowSlots = 2 * chunkSlots, chunkSlots, 4 * chunkSlots
	// reserveSlots of a pool that has a budget are always in memory, and are the first to be
	// used. So packets move, if slowly, when the host has no page to give.
	reserveSlots = 8

	// reviewPeriod is how long demand must stay low before memory is given back.
	// That happens between one and two periods after the fall.
	reviewPeriod = 1500 * time.Millisecond

	minBackoff = 100 * time.Millisecond
	maxBackoff = 30 * time.Second
)

// Slot names one buffer of a [Pool]. It serves as the ID of a work request.
type Slot uint32

// Setup runs work, which makes set-up calls, off the owner's goroutine, and then
// done on it. Where set-up is fast it may run both before it returns.
type Setup func(work, done func())

func inline(work, done func()) {
	work()
	done()
}

// backoff spaces out attempts at something that keeps failing.
type backoff struct {
	until time.Time // zero while all is well
	wait  time.Duration
}

func (b *backoff) fail(now time.Time) {
	b.wait = min(max(2*b.wait, minBackoff), maxBackoff)
	b.until = now.Add(b.wait)
}

func (b *backoff) waiting(now time.Time) bool { return now.Before(b.until) }

// Pool hands out buffers of registered memory, which it allocates in chunks as
// demand rises and frees a few seconds after demand has fallen, or at once when
// its share of the budget has. It belongs to the goroutine that owns its device, and
// lasts as long as the device.
type Pool struct {
	dev   verbs.Queue
	setup Setup
	ahead int    // free slots to keep in hand, where set-up is slow
	ready func() // if set, called when a set-up job has ended in a later turn

	chunks   []chunk
	absent   []*chunk
	retiring []*chunk
	out      []bool // by slot: handed out
	free     []Slot // of live chunks; the one freed last is at the end

	used      int // slots handed out
	live      int // slots of live chunks
	allocated int // slots of all chunks that hold memory
	stranded  int // slots handed out whose chunk is retiring
	spare     int // the other slots of retiring chunks

	// Slots of the chunks that hold memory or are about to. Beyond own they are taken from shared, unless that is nil.
	claimed, own int
	shared       *atomic.Int64

	share    *budget.Share
	limit    int  // in slots, as the share last said
	reserved Slot // the slots below it are the reserve

	jobs       int // set-up jobs under way
	allocating bool
	retry      backoff
	err        error
	now        time.Time // the latest time seen, for jobs that end between calls

	peak     int // of used, since the last review
	reviewAt time.Time
}

// NewPool returns a pool of at most limit bytes. It allocates the first chunk
// itself, so it can block as a set-up call does.
func NewPool(dev verbs.Queue, limit int64, setup Setup, member *budget.Member) (*Pool, error) {
	return newPool(dev, limit, 1, minSendSlots, setup, member)
}

func newPool(dev verbs.Queue, limit int64, initial, minSlots int, setup Setup, member *budget.Member) (*Pool, error) {
	slots := int(min(limit/SlotSize, math.MaxInt32))
	if slots < 1 {
		return nil, fmt.Errorf("a memory limit of %d bytes holds no buffer: allow at least 64KiB", limit)
	}
	p := &Pool{
		dev:    dev,
		setup:  inline,
		chunks: make([]chunk, (slots-1)/chunkSlots+1),
		out:    make([]bool, slots),
		share:  member.Share(int64(minSlots)*SlotSize, int64(slots)*SlotSize),
	}
	p.limit = int(p.share.Limit() / SlotSize)
	for i := len(p.chunks) - 1; i >= 0; i-- {
		p.chunks[i] = chunk{first: Slot(i * chunkSlots), end: Slot(min((i+1)*chunkSlots, slots))}
		p.absent = append(p.absent, &p.chunks[i])
	}
	if dev.Port().SlowSetup {
		p.ahead = chunkSlots
	}
	p.reserve(initial)
	if p.live < min(initial, p.limit) {
		err := p.err
		p.retire(0)
		p.share.Close()
		return nil, err
	}
	if member != nil {
		p.reserved = Slot(min(reserveSlots, slots))
		if e, ok := dev.(verbs.Elastic); ok {
			e.KeepResident(p.chunks[0].buffer.Slice(0, int(p.reserved)*SlotSize))
		}
	}
	p.setup = setup
	return p, nil
}

// Limit returns how many slots the pool may have now.
func (p *Pool) Limit() int { return p.limit }

// Fit brings the pool to its share of the budget. A chunk beyond that is freed when its last slot comes back.
func (p *Pool) Fit() {
	p.limit = int(p.share.Limit() / SlotSize)
	p.retire(p.limit)
}

// Get hands out the slot that was freed last. It fails at the limit, while a
// chunk is being allocated in the background, and after a failed allocation.
func (p *Pool) Get(now time.Time) (Slot, bool) {
	p.now = now
	p.reserve(1)
	if len(p.free) == 0 {
		return 0, false
	}
	return p.pop(), true
}

func (p *Pool) pop() Slot {
	last := len(p.free) - 1
	s := p.free[last]
	p.free = p.free[:last]
	p.out[s] = true
	p.chunks[s/chunkSlots].used++
	p.used++
	p.peak = max(p.peak, p.used)
	return s
}

// Put takes a slot back. It panics if the slot is not handed out.
func (p *Pool) Put(s Slot) {
	c := p.chunkOf(s)
	p.out[s] = false
	p.used--
	c.used--
	if c.retiring == 0 {
		at := len(p.free)
		for s >= p.reserved && at > 0 && p.free[at-1] < p.reserved {
			at--
		}
		p.free = slices.Insert(p.free, at, s)
		return
	}
	p.stranded--
	p.spare++
	if c.used == 0 {
		p.release(c)
	}
}

// Buffer returns the memory of a slot. It panics if the slot is not handed out.
func (p *Pool) Buffer(s Slot) verbs.Buffer {
	c := p.chunkOf(s)
	from := int(s-c.first) * SlotSize
	return verbs.Buffer{Data: c.buffer.Data[from : from+SlotSize : from+SlotSize], Key: c.buffer.Key}
}

func (p *Pool) chunkOf(s Slot) *chunk {
	if uint64(s) >= uint64(len(p.out)) || !p.out[s] {
		panic(fmt.Sprintf("srq: slot %d is not handed out", s))
	}
	return &p.chunks[s/chunkSlots]
}

// InUse returns how many slots are handed out.
func (p *Pool) InUse() int { return p.used }

// MemoryBytes returns how much memory is allocated.
func (p *Pool) MemoryBytes() int64 { return int64(p.allocated) * SlotSize }

// Err returns the latest failure to allocate or free, until an allocation succeeds.
func (p *Pool) Err() error { return p.err }

// Deadline returns when Tick is next due, or the zero time.
func (p *Pool) Deadline() time.Time {
	var at time.Time
	if p.oversized(max(p.used, 1)) {
		at = due(p.reviewAt, p.now)
	}
	if p.starved() {
		at = timer.Earliest(at, p.retry.until)
	}
	return at
}

// due returns at, or now for a deadline that has never been set.
func due(at, now time.Time) time.Time {
	if at.IsZero() {
		return now
	}
	return at
}

// Tick tries a failed allocation again, and frees what demand no longer needs.
func (p *Pool) Tick(now time.Time) {
	p.now = now
	if p.starved() {
		p.reserve(1)
	}
	if !now.Before(p.reviewAt) {
		p.retire(max(p.peak, 1) + p.ahead)
		p.peak, p.reviewAt = p.used, now.Add(reviewPeriod)
	}
}

// starved reports whether only a failed allocation keeps the pool from having slots in hand.
func (p *Pool) starved() bool {
	return !p.retry.until.IsZero() && !p.allocating && p.mayAllocate() && len(p.free) <= p.ahead
}

// oversized reports whether a whole chunk could go if demand slots were needed.
func (p *Pool) oversized(demand int) bool { return p.live-chunkSlots >= demand+p.ahead }
