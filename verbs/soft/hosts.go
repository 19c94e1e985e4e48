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
	// queuedWait is what each retry is worth a second time, to a QP that seems to wait behind others.
	// A segmented send takes that long to cross a path of 1 Mbit/s.
	queuedWait = 550 * time.Millisecond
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
	seen    uint32 // the host's arrivals at this QP's first timeout, or at its last extra wait
	waits   int    // extra ones, since its own last progress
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

// queued reports whether a QP that is out of retries is to wait on, since it hears nothing while packets still come from its host.
func (q *rc) queued() bool {
	return q.waits < int(q.params.Retry) && q.watch.echoes == 0 && q.host.arrivals.Load() != q.seen
}
