package soft

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A QP notes arrivals no more often than this.
	noteEvery = 4 * time.Millisecond
	// A QP that seems to wait behind others gets its retries again, with timeouts that double up to
	// maxQueuedWait. A segmented send takes that long to cross a path of 1 Mbit/s.
	maxQueuedWait = 550 * time.Millisecond
)

// remote is what the QPs to one address have in common, on all queues of a device. On a slow path one QP's burst
// holds up the packets and the ACKs of the others for far longer than any round trip that they have seen.
type remote struct {
	qps      int // under the lock of its table
	arrivals atomic.Uint32
}

// hosts has those that QPs are connected to. Only connecting and closing take its lock.
type hosts struct {
	mu     sync.Mutex
	byAddr map[netip.Addr]*remote
}

func (hs *hosts) acquire(addr netip.Addr) *remote {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	h := hs.byAddr[addr]
	if h == nil {
		h = new(remote)
		hs.byAddr[addr] = h
	}
	h.qps++
	return h
}

func (hs *hosts) release(addr netip.Addr) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	h := hs.byAddr[addr]
	h.qps--
	if h.qps == 0 {
		delete(hs.byAddr, addr)
	}
}

// sharing is a QP's part in its host.
type sharing struct {
	host    *remote
	notedAt time.Time
	seen    uint32    // the host's arrivals at this QP's last timeout
	seenAt  time.Time // the last timeout that found more of them than the one before
	waits   int       // beyond its retries, since its own last progress
}

// noteArrival says that a packet has come, and reports whether it is the first for some time.
func (s *sharing) noteArrival(now time.Time) bool {
	if now.Sub(s.notedAt) < noteEvery {
		return false
	}
	s.notedAt = now
	s.host.arrivals.Add(1)
	return true
}

// lookAround is called at each timeout.
func (q *rc) lookAround(now time.Time) {
	arrivals := q.host.arrivals.Load()
	if arrivals != q.seen && q.rtt.backoffs > 0 {
		q.seenAt = now
	}
	q.seen = arrivals
}

// queued reports whether a QP that is out of retries is to wait on, since it hears nothing while packets still come from its host.
func (q *rc) queued(now time.Time) bool {
	return q.waits < int(q.params.Retry) && q.watch.echoes == 0 && now.Sub(q.seenAt) < maxQueuedWait
}
