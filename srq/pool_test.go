package srq

import (
	"errors"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

type poolRig struct {
	*Pool
	t    fataler
	dev  *fakeDevice
	now  time.Time
	held []Slot
}

func newPoolRig(t fataler, slots int, slow bool) *poolRig {
	r := &poolRig{t: t, dev: newFakeDevice(t, oldestFirst, slow), now: epoch}
	var err error
	if r.Pool, err = NewPool(r.dev, int64(slots)*SlotSize, r.dev.setup, nil); err != nil {
		t.Fatalf("%v", err)
	}
	r.dev.inSetup = false
	return r
}

// get takes up to n slots, and returns how many it got.
func (r *poolRig) get(n int) int {
	for i := range n {
		s, ok := r.Get(r.now)
		if !ok {
			return i
		}
		r.held = append(r.held, s)
	}
	return n
}

func (r *poolRig) putAll() {
	for _, s := range r.held {
		r.Put(s)
	}
	r.held = r.held[:0]
}

func (r *poolRig) wait(d time.Duration) {
	end := r.now.Add(d)
	for spins := 0; ; spins++ {
		r.dev.finishJobs()
		at := r.Deadline()
		if at.IsZero() || at.After(end) {
			break
		}
		if at.After(r.now) {
			r.now, spins = at, 0
		} else if spins > 2 {
			r.t.Fatalf("Tick does not move the deadline")
		}
		r.Tick(r.now)
	}
	r.now = end
}

func panics(f func()) (did bool) {
	defer func() { did = recover() != nil }()
	f()
	return false
}

func TestPoolChecksOwnership(t *testing.T) {
	r := newPoolRig(t, 40, false)
	r.get(1)
	s := r.held[0]
	r.Put(s)
	for name, f := range map[string]func(){
		"a second Put":     func() { r.Put(s) },
		"Buffer after Put": func() { r.Buffer(s) },
		"a foreign slot":   func() { r.Put(40) },
	} {
		if !panics(f) {
			t.Errorf("%s went unnoticed", name)
		}
	}
}

func TestPoolReusesTheWarmestSlot(t *testing.T) {
	r := newPoolRig(t, 256, true)
	r.get(10)
	r.Put(r.held[7])
	r.Put(r.held[3])
	r.dev.finishJobs() // a fresh chunk arrives
	r.get(2)
	if want := []Slot{r.held[3], r.held[7]}; !slices.Equal(r.held[10:], want) || r.dev.allocs != 2 {
		t.Errorf("got %v after %d allocations, want %v after 2", r.held[10:], r.dev.allocs, want)
	}
}

func TestPoolKeepsAChunkAhead(t *testing.T) {
	r := newPoolRig(t, 200, true)
	for len(r.held) < 200 {
		if n := min(chunkSlots, 200-len(r.held)); r.get(n) != n {
			t.Fatalf("ran dry at %d slots", len(r.held))
		}
		r.dev.finishJobs()
	}
	if r.get(1) != 0 || r.available() != 0 || r.dev.memory != 200*SlotSize {
		t.Errorf("at the limit: %d available, %d bytes", r.available(), r.dev.memory)
	}
}

func TestPoolBacksOff(t *testing.T) {
	r := newPoolRig(t, 256, false)
	r.dev.failAlloc = true
	for range 1000 {
		r.get(1)
		r.wait(10 * time.Millisecond)
	}
	if len(r.held) != chunkSlots || r.available() != 0 || !errors.Is(r.Err(), errDevice) || r.dev.attempts > 10 {
		t.Fatalf("%d slots, %d available, %d attempts, error %v", len(r.held), r.available(), r.dev.attempts, r.Err())
	}
	r.dev.failAlloc = false
	r.wait(maxBackoff)
	if r.Err() != nil || r.available() != 256-chunkSlots {
		t.Errorf("%d available, error %v", r.available(), r.Err())
	}
}

func TestPoolDoesNotThrash(t *testing.T) {
	r := newPoolRig(t, 1024, false)
	for range 60 {
		r.get(500)
		r.putAll()
		r.wait(time.Second)
	}
	if r.dev.frees != 0 {
		t.Errorf("freed %d chunks between bursts", r.dev.frees)
	}
}

// After a burst the warmest slots lie all over the chunks, and light traffic keeps using them.
func TestPoolShrinksUnderLightTraffic(t *testing.T) {
	r := newPoolRig(t, 1024, false)
	r.get(1024)
	slices.SortFunc(r.held, func(a, b Slot) int { return int(a%chunkSlots) - int(b%chunkSlots) })
	for range 40 {
		r.putAll()
		r.get(20)
		r.wait(100 * time.Millisecond)
	}
	if r.dev.memory != chunkSlots*SlotSize || !r.Deadline().IsZero() {
		t.Errorf("%d bytes remain, with deadline %v", r.dev.memory, r.Deadline())
	}
}

func TestPoolProperties(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		limit := rapid.IntRange(1, 300).Draw(t, "limit")
		r := newPoolRig(t, limit, rapid.Bool().Draw(t, "slow"))
		t.Repeat(map[string]func(*rapid.T){
			"get": func(t *rapid.T) {
				n, available := rapid.IntRange(1, 150).Draw(t, "n"), r.available()
				if got := r.get(n); got < min(n, available) && !r.dev.failAlloc {
					t.Fatalf("got %d of %d, with %d available", got, n, available)
				}
			},
			"put": func(t *rapid.T) {
				for range rapid.IntRange(0, len(r.held)).Draw(t, "n") {
					i := r.dev.rand.IntN(len(r.held))
					r.Put(r.held[i])
					r.held = slices.Delete(r.held, i, i+1)
				}
			},
			"job": func(*rapid.T) {
				if n := len(r.dev.jobs); n > 0 {
					r.dev.finishJob(r.dev.rand.IntN(n))
				}
			},
			"tick":  func(*rapid.T) { r.now = r.now.Add(reviewPeriod); r.Tick(r.now) },
			"wait":  func(*rapid.T) { r.wait(2 * time.Second) },
			"fault": func(*rapid.T) { r.dev.failAlloc = !r.dev.failAlloc },
			"": func(t *rapid.T) {
				if r.InUse() != len(r.held) || r.MemoryBytes() != r.dev.memory || r.dev.memory > int64(limit)*SlotSize {
					t.Fatalf("%d in use of %d held; %d bytes of %d on the device", r.InUse(), len(r.held), r.MemoryBytes(), r.dev.memory)
				}
				type place struct {
					key   uint32
					first *byte
				}
				seen := map[place]bool{}
				for _, s := range r.held {
					b := r.Buffer(s)
					at := place{b.Key, &b.Data[0]}
					if seen[at] || r.dev.regions[b.Key] == nil || cap(b.Data) != SlotSize {
						t.Fatalf("slot %d has freed or shared memory", s)
					}
					seen[at] = true
				}
			},
		})
		r.dev.failAlloc = false
		r.putAll()
		r.wait(maxBackoff + 3*reviewPeriod)
		if r.dev.memory > int64(chunkSlots+r.ahead)*SlotSize || !r.Deadline().IsZero() || r.get(1) != 1 {
			t.Fatalf("at rest: %d bytes, deadline %v, %d available", r.dev.memory, r.Deadline(), r.available())
		}
	})
}

// available returns how many times Get would succeed now, unless an allocation fails.
func (p *Pool) available() int {
	if p.ahead > 0 || !p.retry.until.IsZero() {
		return len(p.free) + p.spare
	}
	return len(p.out) - p.used
}
