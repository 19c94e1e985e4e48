package pair

import (
	"math"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
)

const (
	firstPeriod = 10 * time.Millisecond
	maxSamples  = 1024 // even
)

// timeline samples a run of any length in bounded room: when it is full, it
// merges neighbours and goes on at half the rate.
type timeline struct {
	samples  []record.Sample
	halvings int
	due      time.Time
	backlog  int // the most since the last sample
}

func (t *timeline) add(now time.Time, s record.Sample) {
	if len(t.samples) == maxSamples {
		t.samples = record.Merge(t.samples, 2)
		t.halvings++
	}
	s.Backlog, t.backlog = t.backlog, 0
	t.samples, t.due = append(t.samples, s), now.Add(firstPeriod<<t.halvings)
}

// meter follows an SRQ's memory through a trial.
type meter struct {
	memoryUse
	elapsed     time.Duration
	bytes       int64 // since then
	byteSeconds float64
}

func (m *meter) add(elapsed time.Duration, s srq.Stats) {
	m.byteSeconds += float64(m.bytes) * (elapsed - m.elapsed).Seconds()
	m.elapsed, m.bytes, m.MeanBytes = elapsed, s.MemoryBytes, s.MemoryBytes
	if elapsed > 0 {
		m.MeanBytes = int64(math.Round(m.byteSeconds / elapsed.Seconds()))
	}
	m.PeakBytes, m.PeakTarget = max(m.PeakBytes, s.MemoryBytes), max(m.PeakTarget, s.Target)
}
