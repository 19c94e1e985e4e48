package soft

import (
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// backoffCeiling stops the doubling of a short timeout, so that seven tries
	// find a dead peer in about half a second.
	backoffCeiling = 128 * time.Millisecond
	// mostCarried bounds the timeout that lateness alone can establish.
	mostCarried = time.Second
)

// ackClock makes the ACK timeout follow the round trip, as RFC 6298 does for TCP.
type ackClock struct {
	least              time.Duration
	smoothed, variance time.Duration

	timing  bool // one packet at a time is timed, and never a resent one
	timed   verbs.PSN
	timedAt time.Time

	misses int // timeouts since the last progress
	// carried is the backed-off timeout that last saw progress. It holds until the
	// next sample, or a path that became slower could never yield one (RFC 6298 §5).
	carried time.Duration
}

func (c *ackClock) timeout() time.Duration {
	base := max(c.least, c.smoothed+max(4*c.variance, c.smoothed/2), c.carried)
	return min(base<<c.misses, max(backoffCeiling, 2*base))
}

func (c *ackClock) sent(now time.Time, psn verbs.PSN) {
	if !c.timing {
		c.timing, c.timed, c.timedAt = true, psn, now
	}
}

func (c *ackClock) expired() { c.misses = min(c.misses+1, int(verbs.RetryForever)) }

// acknowledged takes note of progress up to psn.
func (c *ackClock) acknowledged(now time.Time, psn verbs.PSN) {
	if c.misses > 0 {
		c.carried, c.misses = min(c.timeout(), mostCarried), 0
	}
	if !c.timing || psn.Sub(c.timed) <= 0 {
		return
	}
	sample := now.Sub(c.timedAt)
	c.timing, c.carried = false, 0
	if c.smoothed == 0 {
		c.smoothed, c.variance = sample, sample/2
		return
	}
	c.variance += ((c.smoothed - sample).Abs() - c.variance) / 4
	c.smoothed += (sample - c.smoothed) / 8
}
