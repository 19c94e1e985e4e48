// Package srq keeps a shared receive queue as full as its senders need.
//
// A peer that takes credits sends only into buffers that a [Grantor] has posted for it. For
// any other, the open TCP windows say what may come. Every window that the host advertises passes through the
// daemon before its sender can see it. A ledger follows those headers, and the [Queue] posts
// buffers before the segment that opens the window goes out:
//
//	target = credits + floor + Σ ⌈open window / segment size⌉ + ACKs due for our own sends
//
// within a memory limit. The floor serves what no window bounds, such as UDP and
// small writes, and rises when the queue runs low. Another [Policy] may grant
// nothing, or make the windows fit the limit.
//
// # Ownership
//
// A Queue or [Pool] belongs to the goroutine that owns its device, is handed the
// time, and wants Tick called at its Deadline. A receive buffer is the pool's,
// then the device's while it is posted, then the caller's from [Queue.Take] to
// [Queue.Release].
package srq

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// floorHold is how long a raised floor outlasts the traffic that needed it.
const floorHold = 3 * time.Second

// Peer is the caller's number for the host at the other end of a flow.
type Peer int

// UnknownPeer owns a flow that a census found, until its first packet.
const UnknownPeer Peer = -1

// Queue owns an SRQ, its buffers and the ledger of windows.
type Queue struct {
	cfg    Config
	dev    verbs.Queue
	srq    verbs.SRQ
	pool   *Pool
	ledger *ledger

	depth    int    // the most that can be posted
	capacity int    // the most that the budget allows now
	isPosted []bool // by slot
	posted   int
	target   int
	retry    backoff // after the SRQ has refused a buffer or its limit
	err      error

	floor     int
	holdUntil time.Time // of a raised floor
	loose     int       // messages since the last review that no window provided for
	armed     bool

	promises promises
	shrinker
	replacement
	closer

	censusAsked time.Time
	censusTook  time.Duration
}

// New creates an SRQ on dev, and the buffers of its floor. It is a set-up call.
func New(now time.Time, dev verbs.Queue, cfg Config) (*Queue, error) {
	var err error
	if cfg.Policy, err = ParsePolicy(string(cmp.Or(cfg.Policy, Credits))); err != nil {
		return nil, err
	}
	cfg.MemoryLimit = cmp.Or(cfg.MemoryLimit, DefaultMemoryLimit)
	if cfg.LoopbackKey == nil {
		cfg.LoopbackKey = func() (verbs.PKey, bool) { return verbs.DefaultPKey, true }
	}
	port := dev.Port()
	depth := int(min(cfg.MemoryLimit/SlotSize, int64(port.MaxSRQDepth)))
	switch {
	case cfg.Setup == nil:
		return nil, errors.New("the SRQ has no way to make set-up calls")
	case cfg.MemoryLimit < SlotSize:
		return nil, fmt.Errorf("an SRQ memory limit of %d bytes holds no buffer: allow at least 64KiB", cfg.MemoryLimit)
	case depth < 1:
		return nil, fmt.Errorf("%s has no shared receive queues", port.Name)
	case cfg.Size < 0:
		return nil, fmt.Errorf("an SRQ size of %d is not a number of buffers: use 1 to %d", cfg.Size, depth)
	case cfg.Policy == Fixed && cfg.Size > port.MaxSRQDepth:
		return nil, fmt.Errorf("an SRQ of %d buffers is more than %s allows: use at most %d", cfg.Size, port.Name, port.MaxSRQDepth)
	case cfg.Policy == Fixed && cfg.Size > depth:
		return nil, fmt.Errorf("an SRQ of %d buffers needs %dKiB: raise the memory limit, or use at most %d", cfg.Size, cfg.Size*(SlotSize>>10), depth)
	}
	cfg.Size = min(cmp.Or(cfg.Size, DefaultSize), depth)

	q := &Queue{cfg: cfg, dev: dev, ledger: newLedger(cmp.Or(cfg.flows, new(atomic.Int64)), cfg.Policy == Credits), depth: depth, floor: cfg.Size}
	if q.srq, err = dev.CreateSRQ(depth, cfg.ID); err != nil {
		return nil, fmt.Errorf("creating an SRQ of %d buffers: %w", depth, err)
	}
	if cfg.Policy == Fixed {
		q.depth = cfg.Size
	}
	q.capacity = q.depth
	if q.pool, err = newPool(dev, int64(q.depth)*SlotSize, q.retarget(), q.minSlots(), q.setup, cfg.Budget); err != nil {
		q.srq.Destroy()
		return nil, err
	}
	q.capacity, q.ledger.budget = q.pool.limit, cfg.Budget.Budget()
	q.pool.ready = func() { q.fill(q.pool.now) }
	q.isPosted = make([]bool, q.depth)
	q.reviewAt = now.Add(reviewPeriod)
	q.pool.own, q.pool.shared = cfg.own, cfg.shared
	return q, nil
}

// Start posts the floor.
func (q *Queue) Start(now time.Time) error {
	q.fill(now)
	return q.err
}

// SRQ returns the queue, for new RC QPs to receive from.
func (q *Queue) SRQ() verbs.SRQ { return q.srq }

// Outbound takes note of an IP packet that the host is sending to a peer that
// may answer over RC, and posts buffers for the window that it announces. Unless
// it is ready some are still being allocated, and the caller should hold the
// packet while [Queue.Growing] is true, without presenting it again.
//
// Under [Clamp], or where memory is short, it may rewrite the packet, whose TCP checksum must be complete.
func (q *Queue) Outbound(now time.Time, peer Peer, packet []byte) (ready bool) {
	ready, _ = q.OutboundOffloaded(now, peer, packet, 0)
	return ready
}

// OutboundOffloaded is Outbound for a packet whose TCP checksum is still to be
// made, and which will arrive as the given number of segments. Its window is for [Grantor.Opened].
func (q *Queue) OutboundOffloaded(now time.Time, peer Peer, packet []byte, segments int) (ready bool, window int) {
	s := segment{unfinished: int32(segments)}
	if !s.parse(packet) {
		return true, 0
	}
	var limit *allowance
	if q.clamps(peer) {
		b := q.allowance()
		b.capacity -= min(int64(q.promised()), b.capacity/2)
		limit = &b
	}
	f := q.ledger.sent(now, peer, &s, limit)
	q.fill(now)
	return f == nil || f.share.slots == 0 || !q.Growing(), f.burst()
}

// Growing reports whether the queue is short of its target and waiting for a
// set-up call. At the memory limit, or after a failed allocation, it is not.
func (q *Queue) Growing() bool { return q.posted < q.target && q.pool.jobs > 0 }

// Inbound takes note of an IP packet from a peer, before the host sees it.
func (q *Queue) Inbound(now time.Time, peer Peer, packet []byte) {
	var s segment
	provided := s.parse(packet) && q.ledger.received(now, peer, &s)
	if !provided && q.ledger.counts(peer) {
		q.loose++
	}
	// The packet's own buffer is best replaced by itself, on its release.
	if before := q.target; q.retarget() > before {
		q.fill(now)
	}
}

// ForgetPeer drops the flows of a peer that is gone, or reached only by UD.
func (q *Queue) ForgetPeer(peer Peer) {
	q.setWindowed(peer, false)
	q.ledger.forgetPeer(peer)
	q.retarget()
}

// Take claims the buffer of a Received completion from a QP on this SRQ, and
// returns the message in it, or nil if the receive failed. Either way the slot
// must be released. Take panics if the buffer was not posted.
func (q *Queue) Take(c verbs.Completion) (Slot, []byte) {
	if c.ID >= uint64(len(q.isPosted)) || !q.isPosted[c.ID] {
		panic(fmt.Sprintf("srq: slot %d is not posted", c.ID))
	}
	s := Slot(c.ID)
	q.isPosted[s] = false
	q.posted--
	q.consumed++
	if c.Status != verbs.Success {
		return s, nil
	}
	return s, q.pool.Buffer(s).Data[:c.Len]
}

// Release gives back a taken slot, which is posted again if the target calls for
// it. Release panics if the slot is not taken.
func (q *Queue) Release(now time.Time, s Slot) {
	if uint64(s) < uint64(len(q.isPosted)) && q.isPosted[s] {
		panic(fmt.Sprintf("srq: slot %d is released while posted", s))
	}
	q.pool.Put(s)
	q.fill(now)
}

// Handle deals with a completion if it is the Queue's own, and reports whether
// it was: the SRQ's limit event, or anything on the loopback QP.
func (q *Queue) Handle(now time.Time, c verbs.Completion) bool {
	switch c.Kind {
	case verbs.SRQLimit:
		if c.ID != q.cfg.ID {
			return false
		}
		q.ranLow(now)
		return true
	case verbs.Sent, verbs.Received, verbs.Failed, verbs.Closed:
		return q.handleLoopback(now, c)
	default:
		return false
	}
}

// ranLow doubles the target by raising the floor. Doubling the floor would do
// little for a flood that has just used up the buffers of wide windows as well.
func (q *Queue) ranLow(now time.Time) {
	q.armed = false
	if !q.ledger.countsAny() {
		return // it was armed for a peer that has gone
	}
	q.floor = max(min(q.floor+q.target, q.capacity), q.cfg.Size)
	q.holdUntil = now.Add(floorHold)
	q.fill(now)
}

// reviewFloor keeps a raised floor while loose messages could use half of it
// within a period, and otherwise lowers it to what they could.
func (q *Queue) reviewFloor(now time.Time) {
	if need := 2 * q.loose; need >= q.floor {
		q.holdUntil = now.Add(floorHold)
	} else if !now.Before(q.holdUntil) {
		q.floor = max(need, q.cfg.Size)
	}
	q.loose = 0
}

// windowSlots returns the buffers for the peers that take no credits.
func (q *Queue) windowSlots() int {
	if !q.ledger.countsAny() {
		return 0
	}
	return int(min(int64(q.floor)+q.ledger.slots(), int64(q.capacity)))
}

func (q *Queue) retarget() int {
	q.target = q.windowSlots()
	if q.cfg.Policy == Credits {
		q.target = min(max(q.target, spareSlots)+q.promised()+q.promises.wanted, max(q.capacity, min(q.promises.owed, q.depth)))
	}
	return q.target
}

// fill posts buffers up to the target, as far as the pool has them.
func (q *Queue) fill(now time.Time) {
	if q.closing {
		return
	}
	p := q.pool
	p.now = now
	short := q.retarget() - q.posted
	q.peak = max(q.peak, q.target+q.taken())
	arm := !q.armed && q.lowWater() > 0 && q.ledger.countsAny()
	if short <= 0 && !arm || q.retry.waiting(now) {
		return
	}
	q.retry.until = time.Time{}
	p.reserve(short)
	for q.posted < q.target && len(p.free) > 0 {
		s := p.pop()
		if err := q.srq.PostRecv(uint64(s), p.Buffer(s)); err != nil {
			p.Put(s)
			q.refused(now, fmt.Errorf("posting a receive buffer: %w", err))
			return
		}
		q.isPosted[s] = true
		q.posted++
	}
	// Arming before the buffers are there would raise the floor twice for one cause.
	if arm && q.posted >= q.target {
		if err := q.srq.Arm(q.lowWater()); err != nil {
			q.refused(now, fmt.Errorf("arming the SRQ's limit: %w", err))
			return
		}
		q.armed = true
	}
	q.err, q.retry.wait = nil, 0
}

func (q *Queue) refused(now time.Time, err error) {
	q.err = err
	q.retry.fail(now)
}

// taken returns how many slots the caller holds.
func (q *Queue) taken() int { return q.pool.used - q.posted }

// Deadline returns when Tick is next due, or the zero time.
func (q *Queue) Deadline() time.Time {
	if q.closing {
		return time.Time{}
	}
	at := timer.Earliest(q.ledger.deadline(), q.censusDeadline())
	at = timer.Earliest(at, q.shrinkDeadline())
	switch {
	case !q.retry.until.IsZero():
		return timer.Earliest(at, q.retry.until)
	case q.posted < q.target && len(q.pool.free) == 0 && q.pool.starved():
		return timer.Earliest(at, q.pool.retry.until)
	}
	return at
}

// Tick ages the flows and the floor, gives back what is no longer needed, and
// tries again what has failed. Calling it early is harmless and cheap.
func (q *Queue) Tick(now time.Time) {
	q.ledger.expire(now)
	if !now.Before(q.reviewAt) {
		q.reviewFloor(now)
		q.reviewPromises()
		q.reviewSurplus()
		q.review(now)
	}
	if !q.retry.waiting(now) {
		q.retry.until = time.Time{}
	}
	q.fill(now)
	q.shrink(now)
	q.askForCensus(now)
}

// Err returns the failure, if any, that keeps the queue from growing or shrinking.
// The Queue goes on with what it has, and tries again by itself.
func (q *Queue) Err() error { return cmp.Or(q.err, q.pool.err, q.replaceErr, q.loop.err) }
