package soft

import "time"

const (
	minWindow          = 4
	initialWindowBytes = 128 << 10
	// minPacketCost is what even a tiny packet takes of the receiver's burst.
	minPacketCost = 1024
	// minGrowth is the bytes that a window in use gains in a second, however long the round trip.
	minGrowth = 100 << 10
	// A connection that has been idle for restartAfter knows its path no better than a new one.
	restartAfter = time.Second

	// Delay below hostDelay is the two hosts' own work, and no sign of a queue.
	hostDelay = time.Millisecond
	// Slow start ends at a queue of startQueue, or of a quarter of the round trip if that is more.
	startQueue = 4 * time.Millisecond

	// The rate of loss is an average over about lossMemory packets. From someLoss a
	// connection probes early, and from heavyLoss it is congested whatever the delay says.
	lossMemory = 256
	someLoss   = 0.0001
	heavyLoss  = 0.03
	// cubicBeta is what congestion leaves of the window, as in CUBIC (RFC 9438).
	cubicBeta = 0.7

	// A paced QP wakes every paceStep, and sends no more than paceBurst's worth at once, unless it woke late.
	paceStep  = 500 * time.Microsecond
	paceBurst = 1500 * time.Microsecond
)

// window is a congestion window, in packets. RC expects a link that does not
// drop, and an IP network does, so the engine adds what TCP has: slow start, one
// packet more each round trip, and a cut on loss. The cut is only as deep as it
// takes to empty the queue that the round trip shows, so stray loss costs nothing.
type window struct {
	size      int
	first     int
	maxSize   int // what the receiver's socket can hold
	limit     int // our share of that
	threshold int // where slow start ends
	credit    int // toward the next increase
	growEvery time.Duration

	loss  float64
	cutAt uint64 // the last transmission before the last cut, which has answered for all up to it
	// Transmissions up to blind left in one burst, since the path was not known to be
	// long. Their loss shows that its queue is short, not that it is full.
	blind uint64

	due     time.Duration // when the next packet may leave, on the QP's clock
	waiting bool          // the last turn ended with a packet ready
}

func packetsIn(bytes, mtu int) int { return max(minWindow, bytes/max(mtu, minPacketCost)) }

func (w *window) init(burst, mtu int) {
	w.growEvery = time.Second * time.Duration(max(mtu, minPacketCost)) / minGrowth
	w.maxSize = packetsIn(burst, mtu)
	w.first, w.limit = packetsIn(initialWindowBytes, mtu), w.maxSize
	w.size, w.threshold = min(w.maxSize, w.first), w.maxSize
}

func (w *window) restart() { w.size, w.threshold = min(w.size, w.first), w.maxSize }

// setCredits takes the receiver's word for how many packets it has room for.
func (w *window) setCredits(packets int) {
	w.limit = min(max(packets, minWindow), w.maxSize)
	w.size = min(w.size, w.limit)
}

// arrived takes note of n packets, of inFlight.
func (w *window) arrived(n, inFlight int, f *flight, c *rttEstimator) {
	w.loss *= lossMemory / float64(lossMemory+n)
	if w.loss < someLoss {
		w.loss = 0
	}
	switch queue := c.queue(); {
	case 2*inFlight < w.size || f.newest.serial <= w.cutAt:
		// This window has not been tested.
	case w.size < w.threshold && queue > max(startQueue, c.minRTT/4):
		w.threshold = w.size
	case w.size < w.threshold:
		w.size = min(w.size+n, w.threshold, w.limit)
	default:
		// One packet a round trip would take many seconds to fill a long path, or to win a share of it.
		step := max(1, int(c.recent()/w.growEvery))
		if queue < max(hostDelay, c.minRTT/32) {
			step += w.size / 16
		}
		w.credit += n * step
		w.size, w.credit = min(w.size+w.credit/w.size, w.limit), w.credit%w.size
	}
}

// lost takes note of n packets that were lost while others arrived. Last is the latest of their transmissions.
func (w *window) lost(n int, last uint64, f *flight, c *rttEstimator) {
	if last <= w.blind {
		return
	}
	w.loss += (1 - w.loss) * float64(n) / float64(lossMemory+n)
	switch empty := c.minRTT + hostDelay; {
	case w.loss >= heavyLoss:
		w.cut(cubicBeta, last, f)
	case c.recent() > empty:
		w.cut(max(cubicBeta, float64(empty)/float64(c.recent())), last, f)
	}
}

// wentBack halves the window, since each loss costs all of it again.
func (w *window) wentBack(f *flight) {
	w.loss = max(w.loss, 1.0/lossMemory)
	w.cut(0.5, f.At(0).serial, f)
}

// cut shrinks the window, unless it has been cut since the transmission that was lost.
func (w *window) cut(to float64, lost uint64, f *flight) {
	if lost <= w.cutAt {
		return
	}
	w.cutAt = f.serial
	w.size = max(minWindow, int(to*float64(w.size)))
	w.threshold = w.size
}

// wake limits how much of the time since the last turn can be made up for.
func (w *window) wake(at, minRTT time.Duration) {
	bound := paceBurst
	if w.waiting {
		bound = max(bound, minRTT/2)
	}
	w.due = max(w.due, at-bound)
}

// askEvery returns after how many packets to ask for an ACK: twice a window, so
// that one is on its way while the rest is sent. A busy responder answers many at once.
func (w *window) askEvery(paced bool) int {
	bound := 16
	if paced {
		bound = min(bound, max(4, w.size/32)) // each ACK lets as many go at once
	}
	return min(bound, w.size/2)
}

// gap returns the time between packets that spreads the window over most of a
// round trip. On a path shorter than paceBurst that never holds a packet back.
func (w *window) gap(minRTT time.Duration) time.Duration {
	if minRTT < paceBurst {
		return 0
	}
	if w.size < w.threshold {
		return minRTT / time.Duration(2*w.size)
	}
	return minRTT * 4 / time.Duration(5*w.size)
}
