package srq

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/base/budget"
)

// testBudget gives its pools together what the test sets.
type testBudget struct {
	*budget.Member
	total int64
}

func newTestBudget(total int64) *testBudget {
	b := &testBudget{total: total}
	b.Member = budget.New(func(int64) budget.Reading { return budget.Reading{Spare: 2 * b.total, HeapFull: b.total == 0} }).Join(func() {})
	return b
}

func (b *testBudget) set(total int64) {
	b.total = total
	b.Budget().Refresh()
}

func TestQueueFollowsItsBudget(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		mib := rapid.SampledFrom([]int64{0, 2, 6, 16, 40, 100, 1000})
		b := newTestBudget(mib.Draw(t, "at first") << 20)
		r := newRig(t, oldestFirst, rapid.Bool().Draw(t, "slow"), Config{Budget: b.Member, Policy: rapid.SampledFrom([]Policy{Windows, Fixed, Clamp}).Draw(t, "policy")})
		conns := r.bulk()
		t.Repeat(map[string]func(*rapid.T){
			"change": func(t *rapid.T) {
				b.set(mib.Draw(t, "budget") << 20)
				r.Fit(r.now)
			},
			"announce": func(t *rapid.T) {
				rapid.SampledFrom(conns).Draw(t, "conn").announce(rapid.Uint16().Draw(t, "window"))
			},
			"wait": func(t *rapid.T) { r.wait(pauses.Draw(t, "pause")) },
			"": func(t *rapid.T) {
				r.settle() // in which no time passes
				if s := r.Stats(); r.dev.memory > max(b.total, minWindowSlots*SlotSize) || s.Posted < s.Target {
					t.Fatalf("%d bytes on the device under a budget of %d: %+v", r.dev.memory, b.total, s)
				}
			},
		})
		b.set(1 << 30)
		r.Fit(r.now)
		r.finish()
	})
}

func TestWindowsFitWhileMemoryIsShort(t *testing.T) {
	b := newTestBudget(2 << 20)
	r := newRig(t, oldestFirst, false, Config{Policy: Credits, Budget: b.Member})
	r.Withhold(r.now, 1)
	conns := r.bulk()
	if s := r.Stats(); s.ClampedFlows != len(conns) || s.UncoveredBytes > 0 || s.MemoryBytes > 8<<20 {
		t.Errorf("while short: %+v", s)
	}
	b.set(1 << 30)
	r.Fit(r.now)
	for _, c := range conns {
		c.announce(8192)
	}
	if s := r.Stats(); s.ClampedFlows != 0 || s.UncoveredBytes > 0 || s.OpenWindowBytes != 64<<20 {
		t.Errorf("afterwards: %+v", s)
	}
}

func TestLedgerStopsGrowingWithTheHeap(t *testing.T) {
	b := newTestBudget(0)
	r := newRig(t, oldestFirst, false, Config{Budget: b.Member})
	for n := range 2 * minFlows {
		r.conn(n).accept()
	}
	if s := r.Stats(); s.Flows != minFlows || s.FlowsRefused == 0 {
		t.Errorf("got %+v", s)
	}
}

func TestPoolShrinksAsItsSlotsComeBack(t *testing.T) {
	b, dev := newTestBudget(8<<20), newFakeDevice(t, oldestFirst, false)
	p, err := NewPool(dev, 128<<20, inline, b.Member)
	if err != nil {
		t.Fatal(err)
	}
	takeAll := func() (slots []Slot) {
		for s, ok := p.Get(epoch); ok; s, ok = p.Get(epoch) {
			slots = append(slots, s)
		}
		return slots
	}
	slots := takeAll()
	b.set(0)
	p.Fit()
	for _, s := range slots {
		p.Put(s)
	}
	first := len(slots)
	if slots = takeAll(); first != 128 || len(slots) != 64 || dev.memory != 4<<20 || slots[reserveSlots-1] >= reserveSlots {
		t.Errorf("%d slots and then %v, in %d bytes", first, slots, dev.memory)
	}
	p.Tick(epoch.Add(time.Minute))
	if at := p.Deadline(); !at.IsZero() {
		t.Errorf("a pool at its limit wakes at %v", at)
	}
	b.set(16 << 20)
	p.Fit()
	if n := len(takeAll()); n != 256-64 {
		t.Errorf("it grew by %d slots", n)
	}
}
