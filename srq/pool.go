package srq

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// SlotSize is the size of every buffer: room for the largest IPoIB message.
const SlotSize = 65536

const (
	chunkSlots   = 32 // 2 MiB are allocated and freed together
	chunksPerJob = 16 // so that a large growth becomes usable in steps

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

// chunk is one region. It is absent, then live, then retiring: its slots are no
// longer handed out, and it is freed when the last of them comes back.
type chunk struct {
	first, end Slot
	region     verbs.Region
	buffer     verbs.Buffer
	used       int
	retiring   int // place in Pool.retiring plus one, or 0
}

func (c *chunk) size() int { return int(c.end - c.first) }

// Pool hands out buffers of registered memory, which it allocates in chunks as
// demand rises and frees a few seconds after demand has fallen. It belongs to
// the goroutine that owns its device, and lasts as long as the device.
type Pool struct {
	dev   verbs.Device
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
func NewPool(dev verbs.Device, limit int64, setup Setup) (*Pool, error) {
	return newPool(dev, limit, 1, setup)
}

func newPool(dev verbs.Device, limit int64, initial int, setup Setup) (*Pool, error) {
	slots := int(min(limit/SlotSize, math.MaxInt32))
	if slots < 1 {
		return nil, fmt.Errorf("a memory limit of %d bytes holds no buffer: allow at least 64KiB", limit)
	}
	p := &Pool{
		dev:    dev,
		setup:  inline,
		chunks: make([]chunk, (slots-1)/chunkSlots+1),
		out:    make([]bool, slots),
	}
	for i := len(p.chunks) - 1; i >= 0; i-- {
		p.chunks[i] = chunk{first: Slot(i * chunkSlots), end: Slot(min((i+1)*chunkSlots, slots))}
		p.absent = append(p.absent, &p.chunks[i])
	}
	if dev.Port().SlowSetup {
		p.ahead = chunkSlots
	}
	p.reserve(initial)
	if p.live < initial {
		err := p.err
		p.retire(0)
		return nil, err
	}
	p.setup = setup
	return p, nil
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
		p.free = append(p.free, s)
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

// Available returns how many times Get would succeed now, unless an allocation fails.
func (p *Pool) Available() int {
	if p.ahead > 0 || !p.retry.until.IsZero() {
		return len(p.free) + p.spare
	}
	return len(p.out) - p.used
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
	return !p.retry.until.IsZero() && !p.allocating && len(p.absent) > 0 && len(p.free) <= p.ahead
}

// oversized reports whether a whole chunk could go if demand slots were needed.
func (p *Pool) oversized(demand int) bool { return p.live-chunkSlots >= demand+p.ahead }

// reserve sets about having n slots free, and a chunk more where set-up is slow.
func (p *Pool) reserve(n int) {
	for len(p.free) < n+p.ahead {
		switch {
		case len(p.retiring) > 0:
			p.revive(p.retiring[len(p.retiring)-1])
		case p.allocating || len(p.absent) == 0 || p.retry.waiting(p.now):
			return
		default:
			p.allocate(n + p.ahead - len(p.free))
		}
	}
}

// allocate starts one job that allocates chunks for up to n slots.
func (p *Pool) allocate(n int) {
	var batch []*chunk
	for n > 0 && len(p.absent) > 0 && len(batch) < chunksPerJob {
		c := p.absent[len(p.absent)-1]
		p.absent = p.absent[:len(p.absent)-1]
		batch = append(batch, c)
		n -= c.size()
	}
	var regions []verbs.Region
	var err error
	p.allocating = true
	p.run(func() {
		for _, c := range batch {
			var r verbs.Region
			if r, err = p.dev.Alloc(c.size() * SlotSize); err != nil {
				return
			}
			regions = append(regions, r)
		}
	}, func() {
		p.allocating = false
		var fresh []Slot
		for i, r := range slices.Backward(regions) {
			c := batch[i]
			c.region, c.buffer = r, r.Buffer()
			p.allocated += c.size()
			fresh = p.appendFree(fresh, c)
		}
		p.live += len(fresh)
		p.free = slices.Insert(p.free, 0, fresh...) // behind those that are warm
		for _, c := range slices.Backward(batch[len(regions):]) {
			p.absent = append(p.absent, c)
		}
		if err != nil {
			p.err = fmt.Errorf("allocating buffers beyond %d MiB: %w", p.MemoryBytes()>>20, err)
			p.retry.fail(p.now)
		} else {
			p.err, p.retry = nil, backoff{}
		}
	})
}

// run starts a set-up job. One that ends at once leaves the rest to run's
// caller, so that nothing here or in the Queue is entered twice.
func (p *Pool) run(work, done func()) {
	p.jobs++
	returned := false
	p.setup(work, func() {
		p.jobs--
		done()
		if !returned {
			return
		}
		if p.ready != nil {
			p.ready()
		} else if len(p.free) == 0 {
			p.reserve(1)
		}
	})
	returned = true
}

func (p *Pool) appendFree(list []Slot, c *chunk) []Slot {
	for s := c.end; s > c.first; s-- {
		if !p.out[s-1] {
			list = append(list, s-1)
		}
	}
	return list
}

// retire gives up the least used chunks for as long as keep slots remain, and
// reports whether there were any.
func (p *Pool) retire(keep int) bool {
	if p.live <= keep {
		return false
	}
	var live, leaving []*chunk
	for i := range p.chunks {
		if c := &p.chunks[i]; c.region != nil && c.retiring == 0 {
			live = append(live, c)
		}
	}
	slices.SortFunc(live, func(a, b *chunk) int { return cmp.Or(a.used-b.used, cmp.Compare(b.first, a.first)) })
	for _, c := range live {
		if p.live-c.size() < keep {
			continue
		}
		p.retiring = append(p.retiring, c)
		c.retiring = len(p.retiring)
		p.live -= c.size()
		p.stranded += c.used
		p.spare += c.size() - c.used
		leaving = append(leaving, c)
	}
	p.free = slices.DeleteFunc(p.free, func(s Slot) bool { return p.chunks[s/chunkSlots].retiring != 0 })
	for _, c := range leaving {
		if c.used == 0 {
			p.release(c)
		}
	}
	return len(leaving) > 0
}

// unlist takes c out of the retiring chunks.
func (p *Pool) unlist(c *chunk) {
	last := p.retiring[len(p.retiring)-1]
	p.retiring[c.retiring-1], last.retiring = last, c.retiring
	p.retiring, c.retiring = p.retiring[:len(p.retiring)-1], 0
	p.stranded -= c.used
	p.spare -= c.size() - c.used
}

func (p *Pool) revive(c *chunk) {
	p.unlist(c)
	p.live += c.size()
	p.free = p.appendFree(p.free, c)
}

// release frees an empty retiring chunk. It counts against the limit until that is done.
func (p *Pool) release(c *chunk) {
	p.unlist(c)
	region := c.region
	c.region, c.buffer = nil, verbs.Buffer{}
	var err error
	p.run(func() { err = region.Free() }, func() {
		if err != nil {
			// The memory is still there, so its place is not given to more.
			p.err = fmt.Errorf("freeing buffers: %w", err)
			return
		}
		p.allocated -= c.size()
		p.absent = append(p.absent, c)
	})
}
