package timer

import (
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestTimersExpireInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var h Heap[int]
		var timers [8]Timer[int]
		model := map[int]time.Time{}
		for range 30 {
			i, at := rapid.IntRange(0, 7).Draw(t, "timer"), rapid.Int64Range(0, 20).Draw(t, "at")
			timers[i].Owner = i
			if at == 0 {
				h.Stop(&timers[i])
				delete(model, i)
			} else {
				model[i] = time.Unix(at, 0)
				h.Set(&timers[i], model[i])
			}
		}
		for len(model) > 0 {
			var next time.Time
			for _, at := range model {
				next = Earliest(next, at)
			}
			if _, early := h.Expired(next.Add(-1)); early || !h.Deadline().Equal(next) {
				t.Fatalf("deadline %v, want %v", h.Deadline(), next)
			}
			i, ok := h.Expired(next)
			if !ok || !model[i].Equal(next) || timers[i].Running() {
				t.Fatalf("timer %d expired at %v", i, next)
			}
			delete(model, i)
		}
		if !h.Deadline().IsZero() {
			t.Fatal("a timer is left")
		}
	})
}
