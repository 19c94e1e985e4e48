package soft

import "time"

// A QP is one of the crowd if it brings crowdBytes within one crowdPeriod.
const (
	crowdBytes  = 32 << 10
	crowdPeriod = 200 * time.Millisecond
)

// crowd counts the QPs that are sending in bulk to this engine. They all fill one
// socket, so each is granted an equal part of it. That keeps it from overflowing,
// and gives them equal rates.
type crowd struct {
	period          uint32
	endsAt          time.Time
	present, before int // in this period, and in the last
}

// load is what one QP has brought in a period.
type load struct {
	period uint32
	bytes  int
}

func (c *crowd) count(l *load, bytes int) {
	if l.period != c.period {
		*l = load{period: c.period}
	}
	if l.bytes < crowdBytes {
		l.bytes += max(bytes, leastPacketCost)
		if l.bytes >= crowdBytes {
			c.present++
		}
	}
}

func (c *crowd) size(now time.Time) int {
	if now.After(c.endsAt) {
		*c = crowd{period: c.period + 1, endsAt: now.Add(crowdPeriod), before: c.present}
	}
	return max(c.present, c.before)
}
