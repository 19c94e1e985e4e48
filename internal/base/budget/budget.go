// Package budget divides the memory that a process can spare among its pools.
//
// Each loop that has pools is a [Member], and each pool has a [Share], whose limit it keeps to. The limits
// are max-min fair. They are worked out anew from a fresh [Reading] while any member is at work, and so an idle process sleeps.
//
// A nil Budget, and so a nil Member, limits nothing.
package budget

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Step is the unit in which memory is divided.
	Step = 2 << 20

	// A reading lasts as long as others would need to use up the spare memory at fillRate, in bytes a second.
	fillRate             = 1 << 30
	minPeriod, maxPeriod = 100 * time.Millisecond, time.Second
)

// Reading is the state of memory at one moment.
type Reading struct {
	// Spare is what would be free if the pools held nothing. They get half of it, and the rest is
	// left to the heap, to the kernel's own packet buffers and to other programs.
	Spare int64
	// Source names what sets that.
	Source string
	// HeapFull says that tables are to grow no further.
	HeapFull bool
}

// Budget is the memory of one process. It is for any goroutine.
type Budget struct {
	measure   func(held int64) Reading
	measuring sync.Mutex
	epoch     time.Time
	due       atomic.Int64 // of the next reading, as a time.Duration since epoch
	heapFull  atomic.Bool

	mu     sync.Mutex
	readAt time.Time
	source string
	total  int64
	shares []*Share
}

// New returns a budget that follows measure, which it calls once at a time, with what the pools hold.
func New(measure func(held int64) Reading) *Budget {
	b := &Budget{measure: measure, epoch: time.Now()}
	b.Refresh()
	return b
}

// Refresh takes a reading and divides the memory anew. It can block, so it does not belong on a loop.
func (b *Budget) Refresh() {
	if b == nil {
		return
	}
	b.measuring.Lock()
	defer b.measuring.Unlock()
	r := b.measure(b.held())
	b.heapFull.Store(r.HeapFull)

	b.mu.Lock()
	defer b.mu.Unlock()
	b.readAt, b.source = time.Now(), r.Source
	period := min(max(time.Duration(r.Spare/(fillRate/1000))*time.Millisecond, minPeriod), maxPeriod)
	b.due.Store(int64(b.readAt.Sub(b.epoch) + period))
	// A rise of one step is passed over, or a reading that wavers would have a pool grow and shrink by turns.
	if total := max(r.Spare, 0) / 2 / Step * Step; total != b.total+Step {
		b.total = total
	}
	b.divide()
}

func (b *Budget) held() (bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, s := range b.shares {
		bytes += s.held.Load()
	}
	return bytes
}

// renew is Refresh, unless the last reading is fresh.
func (b *Budget) renew() {
	b.mu.Lock()
	stale := time.Since(b.readAt) >= minPeriod
	b.mu.Unlock()
	if stale {
		b.Refresh()
	}
}

// Total returns what all pools together may hold, by the last reading.
func (b *Budget) Total() int64 {
	if b == nil {
		return math.MaxInt64
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.total
}

// HeapFull reports whether tables are to make room for a new entry, rather than grow.
func (b *Budget) HeapFull() bool { return b != nil && b.heapFull.Load() }

// divide gives each share its least, then its demand, and then whatever else it can use.
func (b *Budget) divide() {
	left := b.total / Step
	for _, s := range b.shares {
		s.steps = steps(s.min)
		left -= s.steps
	}
	left = b.raise(max(left, 0), (*Share).demand)
	b.raise(left, func(s *Share) int64 { return s.max })

	changed := map[*Member]struct{}{}
	for _, s := range b.shares {
		limit := min(s.steps*Step, s.max)
		if was := s.limit.Swap(limit); was != limit && was != 0 {
			changed[s.member] = struct{}{}
		}
	}
	for m := range changed {
		m.changed()
	}
}

// raise hands out so many steps in equal parts, but to no share more than it wants, and returns the rest.
func (b *Budget) raise(left int64, wants func(*Share) int64) int64 {
	for _, s := range b.shares {
		s.lacks = max(steps(wants(s))-s.steps, 0)
	}
	order := slices.SortedStableFunc(slices.Values(b.shares), func(x, y *Share) int { return cmp.Compare(x.lacks, y.lacks) })
	for i, s := range order {
		part := min(s.lacks, left/int64(len(order)-i))
		s.steps += part
		left -= part
	}
	return left
}

func steps(bytes int64) int64 { return (bytes + Step - 1) / Step }

// Status is the state of a budget, as status shows it.
type Status struct {
	// BudgetBytes is what all pools together may hold, and Source what sets that.
	BudgetBytes int64  `json:"budget_bytes"`
	Source      string `json:"source"`
	// HeldBytes is what they have allocated. Each has a little whatever the budget is.
	HeldBytes int64 `json:"held_bytes"`
	// Limiting says that a pool or a table can grow no further, for want of memory.
	Limiting bool `json:"limiting"`
}

// Status returns the state by a fresh reading. It can block as Refresh does.
func (b *Budget) Status() Status {
	b.renew()
	b.mu.Lock()
	defer b.mu.Unlock()
	status := Status{BudgetBytes: b.total, Source: b.source, Limiting: b.heapFull.Load()}
	for _, s := range b.shares {
		held, limit := s.held.Load(), s.limit.Load()
		status.HeldBytes += held
		status.Limiting = status.Limiting || held >= limit && limit < s.max
	}
	return status
}
