package pair

import (
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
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
