package srq

import (
	"math"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/srq/credit"
)

const (
	// spareSlots are posted beyond all promises, for compaction to borrow.
	spareSlots = 2
	// A message of fullMessage bytes earns a whole credit. A shorter one earns its part, and at least
	// leastEarned: its sender could have packed more into it, had it been short of credits.
	fullMessage = SlotSize / 4
	leastEarned = 0.25
	// burstAfter is the pause, TCP's least timeout, after which a sender starts again with a burst.
	burstAfter = 200 * time.Millisecond
	// Busy connections share out ampleSlots credits whatever their rate, and one whose grants are scant gets up to scantSlots of those.
	// The slower a host, the longer it waits for a CPU, and the more each grant costs it.
	ampleSlots, scantSlots = 64, 8
	// sparseFor is how long one small packet of another flow keeps grants scant. It is short, since that costs speed.
	sparseFor = 200 * time.Millisecond
	// A sender loses its connection if hoardReviews in a row find it with more than twice the credits that it has used since the last.
	hoardEvery   = 2 * time.Second
	hoardReviews = 3
)

// promises are the buffers that a Queue has promised to the connections that have credits.
type promises struct {
	awake    []*Promise // those that have had a message lately
	granting int        // of those, the ones with a Grantor

	// In buffers: the promises that count in full, those that share the floor, and what connections could use besides.
	owed, shared, wanted int
}

// Promise is the buffers that one QP's peer may fill without asking. While the connection is idle, its
// first few are shared with those of the other idle ones, so that together they take no more than the floor.
type Promise struct {
	queue        *Queue
	least        int // it never has fewer
	buffers      int
	wanted       int
	grants       bool
	awake, heard bool // the second since the last review
}

// ExpectGrants posts the buffers for the grants that a dialled connection gets. It should not send while [Queue.Growing] is true.
func (q *Queue) ExpectGrants(now time.Time) *Promise {
	p := &Promise{queue: q, least: credit.MaxGrants}
	p.open(now)
	return p
}

func (p *Promise) open(now time.Time) {
	p.count(1)
	p.Wake(now)
}

func (p *Promise) count(sign int) {
	all := &p.queue.promises
	all.owed += sign * max(p.buffers-p.least, 0)
	all.wanted += sign * max(p.wanted-max(p.buffers, p.least), 0)
	switch {
	case !p.awake:
		all.shared += sign * p.least
		return
	case p.grants:
		all.granting += sign
	}
	all.owed += sign * p.least
}

func (p *Promise) set(buffers, wanted int, awake bool) {
	p.count(-1)
	p.buffers, p.wanted, p.awake = buffers, wanted, awake
	p.count(1)
}

// Wake says that the connection is in use.
func (p *Promise) Wake(now time.Time) {
	if q := p.queue; !p.awake {
		p.set(p.buffers, p.wanted, true)
		q.promises.awake = append(q.promises.awake, p)
		q.fill(now)
	}
	p.heard = true
}

// Close takes the promise back, once its QP has closed.
func (p *Promise) Close() {
	q := p.queue
	p.count(-1)
	p.least, p.buffers, p.wanted, p.grants = 0, 0, 0, false // the next review forgets it
	p.heard = false
	q.retarget()
}

// reviewPromises puts the connections to sleep that a whole period has not heard from.
func (q *Queue) reviewPromises() {
	q.promises.awake = slices.DeleteFunc(q.promises.awake, func(p *Promise) bool {
		p.set(p.buffers, 0, p.heard)
		p.heard = false
		return !p.awake
	})
}

// promised returns the buffers that must be posted for the connections that have credits.
func (q *Queue) promised() int { return q.promises.owed + min(q.promises.shared, q.cfg.Size) }

// Grantor is the side of a connection that grants credits. The grant is what the connection has lately
// used, or what a TCP window that has just opened would let it, within an equal share of the memory.
type Grantor struct {
	Promise
	balance credit.Balance
	use     credit.Use
	started bool      // a message has come, so the sender's QP can take a grant
	burst   int       // that the next grant is to cover
	fullAt  time.Time // when a full one last came

	// large has a bit for the flows that have had large packets, in this period of sparseFor and in the last.
	large                [2]uint64
	largeSince, sparseAt time.Time

	received, hoarded int // messages since the last review, and reviews in a row that found too many credits
	reviewAt          time.Time
}

// Grant posts the first buffers of a connection that a peer has dialled. It should not be answered while [Queue.Growing] is true.
func (q *Queue) Grant(now time.Time, peer Peer) *Grantor {
	q.setWindowed(peer, false)
	g := &Grantor{Promise: Promise{queue: q, least: credit.Initial, grants: true}, balance: credit.NewBalance()}
	g.open(now)
	return g
}

// Withhold posts buffers for the whole windows of a peer that has dialled a connection without credits, and above
// them the floor. That holds until the peer is forgotten or is granted some. It should not be answered while [Queue.Growing] is true.
func (q *Queue) Withhold(now time.Time, peer Peer) {
	q.setWindowed(peer, true)
	q.Fit(now)
}

// Received takes the credit of a message, and reports whether that holds packets rather than a return of credits.
// After an error the connection is to be closed. Either way, Next may have a grant.
func (g *Grantor) Received(now time.Time, message []byte) (data bool, err error) {
	returned, isReturn := credit.Parse(message)
	if err := g.balance.Spend(1 + returned); err != nil {
		return false, err
	}
	g.set(g.balance.Credits(), g.wanted, g.awake)
	if !isReturn {
		g.started = true
		g.received++
		if len(message) >= fullMessage {
			g.fullAt = now
		}
		g.Wake(now)
		g.use.Add(now, min(max(float64(len(message))/fullMessage, leastEarned), 1))
	}
	return !isReturn, nil
}

// Opened takes the window that the host has just advertised to one of the connection's flows, in buffers, and reports
// whether Next may have a grant. That covers TCP's first burst, unless the connection is under way. The rest of a window is earned, since little of it is ever used.
func (g *Grantor) Opened(now time.Time, window int) bool {
	burst := min(window, initialBurst)
	if g.balance.Credits() > burst/2 || now.Sub(g.fullAt) < burstAfter {
		return false
	}
	g.burst = burst
	g.Wake(now)
	return true
}

// Carried takes the hash and the size of each packet that has come. All that is granted can be ahead of a packet
// in the receiver's queue. So while a flow of small packets shares the connection with large ones, grants are kept scant.
func (g *Grantor) Carried(now time.Time, flow uint32, size int) {
	if now.Sub(g.largeSince) >= sparseFor {
		g.large, g.largeSince = [2]uint64{1: g.large[0]}, now
	}
	bit, large := uint64(1)<<(flow>>(32-6)), g.large[0]|g.large[1]
	if size >= fullMessage {
		g.large[0] |= bit
	} else if large != 0 && large&bit == 0 {
		g.sparseAt = now
	}
}

// Acknowledged takes the completion of a grant.
func (g *Grantor) Acknowledged(now, posted time.Time) { g.use.Trip(now, max(now.Sub(posted), 1)) }

// Next returns how many credits are to be granted now, which it takes as done. The taken buffers should have been released.
func (g *Grantor) Next(now time.Time) int {
	q, credits := g.queue, g.balance.Credits()
	// The allowance's reserve is left for the first credits of connections that come or wake.
	b := q.allowance()
	windows := min(q.windowSlots(), int(b.capacity/2))
	room := int(b.capacity-b.reserve) - windows
	wanted := credit.Initial
	if g.awake {
		wanted = max(wanted, min(g.need(now), room/q.promises.granting, credit.Max))
	}
	g.burst = 0
	g.set(credits, wanted, g.awake)
	q.fill(now)

	// The first credits are granted whatever is posted. With too little memory for those, RNR is better than a sender that waits for ever.
	spare := max(min(q.posted-q.loop.arrivals-windows-q.promised(), room-q.promises.owed), 0)
	total := min(wanted, max(credits, credit.Initial)+spare)
	if !g.started || credits > total/2 || !g.balance.MayGrant() {
		return 0
	}
	_ = g.balance.Grant(total - credits) // which all its checks allow
	g.set(total, wanted, g.awake)
	if g.reviewAt.IsZero() && total > credit.Initial {
		g.received, g.reviewAt = 0, now.Add(hoardEvery)
	}
	return total - credits
}

func (g *Grantor) need(now time.Time) int {
	use, slots := g.use.Ample(now), ampleSlots/float64(g.queue.promises.granting)
	if now.Sub(g.sparseAt) < sparseFor {
		use, slots = g.use.Scant(now), min(slots, scantSlots)
	}
	use = max(use, min(g.use.Lately(now), slots))
	return max(credit.Initial+int(math.Round(use)), g.burst)
}

// Deadline returns when Review is due, or the zero time.
func (g *Grantor) Deadline() time.Time { return g.reviewAt }

// Review fails for a sender that does not return its credits, as one that has died does not. Only the end of its connection frees their buffers.
func (g *Grantor) Review(now time.Time) error {
	g.hoarded++
	if held := g.balance.Credits(); held <= credit.Initial || g.received > 0 && held <= max(credit.KeepBusy, 2*g.received) {
		g.hoarded = 0
	}
	g.received, g.reviewAt = 0, now.Add(hoardEvery)
	if g.balance.Credits() <= credit.Initial {
		g.reviewAt = time.Time{}
	}
	if g.hoarded >= hoardReviews {
		return credit.ErrHoarded
	}
	return nil
}
