package soft

import (
	"cmp"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// backoffCeiling stops the doubling of a short timeout, so that seven tries
	// find a dead peer in about half a second.
	backoffCeiling = 128 * time.Millisecond
	// mostCarried bounds the timeout that lateness alone can establish.
	mostCarried = 2 * backoffCeiling
	// A connection whose whole first window has had no answer waits firstPatience after
	// patientFrom timeouts. It may be behind a long queue, to which each replacement would add its window.
	firstPatience = time.Second
	patientFrom   = 6
	// leastProbeWait is about what it takes to wake a peer.
	leastProbeWait = 200 * time.Microsecond
)

// ackClock makes the ACK timeout follow the round trip, as RFC 6298 does for TCP.
type ackClock struct {
	least              time.Duration
	smoothed, variance time.Duration
	latest             time.Duration
	floor              time.Duration // the shortest round trip: that of the path with its queues empty
	// The shortest of this period and of the last, each about half a round trip long.
	// A host that waits for a CPU delays some answers, and a queue delays all.
	low, lowBefore, lowUntil time.Duration

	misses int // timeouts since the last progress
	probes int // early probes since then
	// carried is the backed-off timeout that last saw progress. It holds until the
	// next sample, or a path that became slower could never yield one (RFC 6298 §5).
	carried time.Duration
}

// init lets the handshake stand in for the first sample. Otherwise a path that is slower
// than the least timeout and all its retries would fail every connection in turn.
func (c *ackClock) init(least, handshake time.Duration) {
	c.least, c.carried = least, min(3*handshake, mostCarried)
}

func (c *ackClock) timeout() time.Duration {
	base := max(c.least, c.smoothed+max(4*c.variance, c.smoothed/2), c.carried)
	return min(base<<c.misses, max(backoffCeiling, 2*base))
}

// probeWait is how long to wait before an early probe (RFC 8985 §7.2).
func (c *ackClock) probeWait() time.Duration { return max(2*c.smoothed, leastProbeWait) << c.probes }

// recent is the round trip of late. One slow answer does not raise it, and one quick answer lowers it.
func (c *ackClock) recent() time.Duration { return min(c.latest, c.smoothed) }

// queue is the delay that has stood on the path of late.
func (c *ackClock) queue() time.Duration { return min(c.low, c.lowBefore) - c.floor }

func (c *ackClock) expired() { c.misses = min(c.misses+1, int(verbs.RetryForever)) }

func (c *ackClock) progressed() {
	c.probes = 0
	if c.misses > 0 {
		c.carried, c.misses = min(c.timeout(), mostCarried), 0
	}
}

// sample takes the round trip of a packet that was sent only once.
func (c *ackClock) sample(at, trip time.Duration) {
	c.latest, c.carried = trip, 0
	c.low = min(c.low, trip)
	if at >= c.lowUntil {
		c.low, c.lowBefore, c.lowUntil = trip, cmp.Or(c.low, trip), at+trip/2
	}
	if c.floor == 0 || trip < c.floor {
		c.floor = trip
	}
	if c.smoothed == 0 {
		c.smoothed, c.variance = trip, trip/2
		return
	}
	c.variance += ((c.smoothed - trip).Abs() - c.variance) / 4
	c.smoothed += (trip - c.smoothed) / 8
}
