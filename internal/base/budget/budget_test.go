package budget

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

func TestLimitsAreFairAndWithinTheBudget(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var spare int64
		b := New(func(int64) Reading { return Reading{Spare: spare} })
		told := false
		m := b.Join(func() { told = true })
		limits := map[*Share]int64{}
		var shares []*Share
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				s := m.Share(Step, rapid.Int64Range(1, 64).Draw(t, "max")*Step)
				shares, limits[s] = append(shares, s), s.Limit()
			},
			"close": func(t *rapid.T) {
				if len(shares) == 0 {
					t.Skip()
				}
				shares[0].Close()
				shares = shares[1:]
			},
			"read": func(t *rapid.T) {
				for _, s := range shares {
					s.Hold(rapid.Int64Range(0, s.Limit()).Draw(t, "held"))
				}
				spare = rapid.Int64Range(-Step, 400*Step).Draw(t, "spare")
				b.Refresh()
				if total := b.Total(); total > max(spare, 0)/2 || total < spare/2-2*Step {
					t.Fatalf("a budget of %d from %d", total, spare)
				}
			},
			"": func(t *rapid.T) {
				var sum, least, most int64
				for _, s := range shares {
					limit := s.Limit()
					if limit < s.min || limit > s.max || limit != limits[s] && !told {
						t.Fatalf("the limit went from %d to %d, of at most %d; told: %v", limits[s], limit, s.max, told)
					}
					limits[s], sum, least, most = limit, sum+limit, least+s.min, most+s.max
					for _, other := range shares {
						if limit < s.demand() && other.Limit() > limit+Step {
							t.Fatalf("one has %d while another, which wants more, has %d", other.Limit(), limit)
						}
					}
				}
				if want := min(max(b.Total(), least), most); sum != want {
					t.Fatalf("the limits add up to %d, want %d", sum, want)
				}
				told = false
			},
		})
	})
}

func TestOnlyWorkHasReadingsTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var readings atomic.Int64
		m := New(func(int64) Reading { readings.Add(1); return Reading{} }).Join(func() {})
		time.Sleep(time.Hour)
		if n := readings.Load(); n != 1 {
			t.Errorf("%d readings while idle", n)
		}
		for range 1000 {
			m.Touch(time.Now())
			time.Sleep(time.Millisecond)
		}
		if n := readings.Load(); n != 1+int64(time.Second/minPeriod) {
			t.Errorf("%d readings after a second of work", n)
		}
	})
}

func TestAMemberThatLeavesGivesUpItsShares(t *testing.T) {
	b := New(func(int64) Reading { return Reading{Spare: 20 * Step, Source: "the test"} })
	leaves, stays := b.Join(func() {}), b.Join(func() {})
	leaves.Standby(Step, 100*Step)
	s := stays.Share(Step, 10*Step)
	s.Hold(5 * Step)
	b.Refresh()
	if got, want := b.Status(), (Status{BudgetBytes: 10 * Step, Source: "the test", HeldBytes: 5 * Step, Limiting: true}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	leaves.Leave()
	if s.Limit() != 10*Step || b.Status().Limiting {
		t.Errorf("a limit of %d, with %+v", s.Limit(), b.Status())
	}
}
