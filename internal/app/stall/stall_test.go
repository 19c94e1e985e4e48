package stall_test

import (
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/stall"
	"github.com/ipoibd/ipoibd/verbs"
)

// metronome is a device on which a message arrives every millisecond, numbered from 0.
type metronome struct {
	verbs.Device
	start   time.Time
	polled  uint64
	flushes int
	broken  error
}

func (m *metronome) next() time.Time {
	return m.start.Add(time.Duration(m.polled+1) * time.Millisecond)
}

func (m *metronome) Poll(now time.Time, out []verbs.Completion) (n int) {
	for ; n < len(out) && !m.next().After(now); n++ {
		out[n] = verbs.Completion{ID: m.polled}
		m.polled++
	}
	return n
}

func (m *metronome) OpenQueue() (verbs.Queue, error) { return &metronome{start: m.start}, nil }

func (m *metronome) Flush(time.Time) { m.flushes++ }

func (m *metronome) Wait(_ []unix.PollFd, deadline time.Time) error {
	if m.broken != nil {
		return m.broken
	}
	if deadline.IsZero() || m.next().Before(deadline) {
		deadline = m.next()
	}
	time.Sleep(time.Until(deadline))
	return nil
}

func TestHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d stall.Device
		inner := &metronome{start: time.Now()}
		device := d.Wrap(inner)
		var got []uint64
		turn := func() time.Duration {
			began := time.Now()
			if err := device.Wait(nil, time.Time{}); err != nil {
				t.Fatal(err)
			}
			var out [4]verbs.Completion
			for _, c := range out[:device.Poll(time.Now(), out[:])] {
				got = append(got, c.ID)
			}
			return time.Since(began)
		}

		if took := turn(); took != time.Millisecond || len(got) != 1 || inner.flushes != 0 {
			t.Fatalf("without a hold, a turn took %v, gave %v and flushed %d times", took, got, inner.flushes)
		}
		d.Hold(10 * time.Millisecond)
		if took := turn(); took != 11*time.Millisecond || inner.polled != 12 || inner.flushes < 10 {
			t.Fatalf("a held turn took %v, in which the transport reached message %d and flushed %d times", took, inner.polled, inner.flushes)
		}
		time.Sleep(time.Millisecond) // one more comes while the owner is behind
		if took := turn(); took != 0 || inner.polled != 13 {
			t.Fatalf("catching up took %v, with the transport at message %d", took, inner.polled)
		}
		if took := turn(); took != 0 {
			t.Fatalf("the owner slept %v with completions waiting", took)
		}
		if took := turn(); took != time.Millisecond {
			t.Errorf("after catching up, a turn took %v", took)
		}
		if want := []uint64{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}; !slices.Equal(got, want) {
			t.Errorf("got %v, want each once and in order", got)
		}
	})
}

func TestQueuesStallTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d stall.Device
		start := time.Now()
		d.Wrap(&metronome{start: start})
		further, err := d.OpenQueue()
		if err != nil {
			t.Fatal(err)
		}
		d.Hold(10 * time.Millisecond)
		var owners sync.WaitGroup
		for i, q := range []verbs.Queue{&d, further} {
			owners.Go(func() {
				time.Sleep(time.Duration(i) * 4 * time.Millisecond)
				q.Poll(time.Now(), make([]verbs.Completion, 4))
				if took := time.Since(start); took != 10*time.Millisecond {
					t.Errorf("queue %d went on after %v", i, took)
				}
			})
		}
		owners.Wait()
	})
}

func TestBrokenDeviceEndsTheHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d stall.Device
		inner := &metronome{start: time.Now().Add(-time.Millisecond), broken: errors.New("gone")}
		d.Wrap(inner)
		d.Hold(time.Hour)
		if n := d.Poll(time.Now(), make([]verbs.Completion, 4)); n != 1 {
			t.Errorf("got %d completions, want the one that came before", n)
		}
		if err := d.Wait(nil, time.Time{}); !errors.Is(err, inner.broken) {
			t.Errorf("Wait gave %v", err)
		}
	})
}
