package soft

import "time"

// A QP is an active sender if it brings activeBytes within one activePeriod.
const (
	activeBytes  = 32 << 10
	activePeriod = 200 * time.Millisecond
)

// activeSenders counts the QPs that are sending in bulk to this engine. They all fill one
// socket, so each is granted an equal part of it. That keeps it from overflowing,
// and gives them equal rates.
type activeSenders struct {
	period          uint32
	endsAt          time.Time
	present, before int // in this period, and in the last
}

// load is what one QP has brought in a period.
type load struct {
	period uint32
	bytes  int
}

func (c *activeSenders) count(l *load, bytes int) {
	if l.period != c.period {
		*l = load{period: c.period}
	}
	if l.bytes < activeBytes {
		l.bytes += max(bytes, minPacketCost)
		if l.bytes >= activeBytes {
			c.present++
		}
	}
}

func (c *activeSenders) size(now time.Time) int {
	if now.After(c.endsAt) {
		*c = activeSenders{period: c.period + 1, endsAt: now.Add(activePeriod), before: c.present}
	}
	return max(c.present, c.before)
}
