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
	// maxCarried bounds the timeout that lateness alone can establish.
	maxCarried = 2 * backoffCeiling
	// maxHandshake bounds the round trip that a handshake is believed to show. A longer one has met a host that stood still.
	maxHandshake = time.Second
	// A connection whose whole first window has had no answer waits initialWindowTimeout after
	// initialWindowBackoffs timeouts. It may be behind a long queue, to which each replacement would add its window.
	initialWindowTimeout  = time.Second
	initialWindowBackoffs = 6
	// minProbeWait is about what it takes to wake a peer.
	minProbeWait = 200 * time.Microsecond
)

// rttEstimator makes the ACK timeout follow the round trip, as RFC 6298 does for TCP.
type rttEstimator struct {
	minTimeout         time.Duration
	smoothed, variance time.Duration
	latest             time.Duration
	minRTT             time.Duration // the shortest round trip: that of the path with its queues empty
	// The shortest of this period and of the last, each about half a round trip long.
	// A host that waits for a CPU delays some answers, and a queue delays all.
	low, lowBefore, lowUntil time.Duration
	// A host that has stood still makes a whole flight late, but only one. So the packets sent until boundAt count for
	// no more than bound, and those above it only once. A path has to stay slow to raise the timeout far.
	bound, boundAt time.Duration
	exceeded       bool

	backoffs int // timeouts since the last progress
	probes   int // early probes since then
	// carried is the backed-off timeout that last saw progress. It holds until the
	// next sample, or a path that became slower could never yield one (RFC 6298 §5).
	carried time.Duration
}

// init lets the handshake stand in for the first sample. Otherwise a path that is slower
// than minTimeout and all its retries would fail every connection in turn.
func (c *rttEstimator) init(minTimeout, handshake time.Duration) {
	c.minTimeout, c.carried = minTimeout, min(3*handshake, min(handshake, maxHandshake)+maxCarried)
}

func (c *rttEstimator) timeout() time.Duration {
	base := max(c.minTimeout, c.smoothed+max(4*c.variance, c.smoothed/2), c.carried)
	return min(base<<c.backoffs, max(backoffCeiling, 2*base))
}

// probeWait is how long to wait before an early probe (RFC 8985 §7.2).
func (c *rttEstimator) probeWait() time.Duration {
	return max(cmp.Or(2*c.smoothed, max(backoffCeiling, c.minTimeout)), minProbeWait) << c.probes
}

// recent is the round trip of late. One slow answer does not raise it, and one quick answer lowers it.
func (c *rttEstimator) recent() time.Duration { return min(c.latest, c.smoothed) }

// queue is the delay that has stood on the path of late.
func (c *rttEstimator) queue() time.Duration { return min(c.low, c.lowBefore) - c.minRTT }

func (c *rttEstimator) expired() { c.backoffs = min(c.backoffs+1, int(verbs.RetryForever)) }

func (c *rttEstimator) progressed() {
	if c.smoothed != 0 { // or else a long path would have every packet sent twice, and never yield a sample
		c.probes = 0
	}
	if c.backoffs > 0 {
		c.carried, c.backoffs = max(c.carried, min(c.timeout(), maxCarried)), 0
	}
}

// sample takes the round trip of a packet that was sent only once.
func (c *rttEstimator) sample(at, trip time.Duration) {
	if at-trip >= c.boundAt {
		c.bound, c.boundAt, c.exceeded = max(backoffCeiling, 2*c.timeout()), at, false
	}
	if trip > c.bound {
		if c.exceeded {
			return
		}
		trip, c.boundAt, c.exceeded = c.bound, at, true
	}
	c.latest, c.carried = trip, 0
	c.low = min(c.low, trip)
	if at >= c.lowUntil {
		c.low, c.lowBefore, c.lowUntil = trip, cmp.Or(c.low, trip), at+trip/2
	}
	if c.minRTT == 0 || trip < c.minRTT {
		c.minRTT = trip
	}
	if c.smoothed == 0 {
		c.smoothed, c.variance = trip, trip/2
		return
	}
	c.variance += ((c.smoothed - trip).Abs() - c.variance) / 4
	c.smoothed += (trip - c.smoothed) / 8
}
