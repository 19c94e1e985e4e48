package srq

import "time"

// Fit brings the queue to its share of the budget. What is beyond that is drained at once, but for the buffers of credits that are out.
func (q *Queue) Fit(now time.Time) {
	if q.closing {
		return
	}
	q.pool.Fit()
	if q.pool.limit < q.capacity {
		q.draining, q.effort, q.armed = true, compactionEffort*q.posted, false
	}
	q.capacity = q.pool.limit
	q.fill(now)
	q.shrink(now)
}

func (q *Queue) minSlots() int {
	if q.ledger.countsAny() {
		return minWindowSlots
	}
	return minReceiveSlots
}

// setWindowed says whether a peer's windows call for buffers.
func (q *Queue) setWindowed(peer Peer, windowed bool) {
	before := q.minSlots()
	q.ledger.setWindowed(peer, windowed)
	if slots := q.minSlots(); slots != before {
		q.pool.share.SetMin(int64(slots) * SlotSize)
	}
}

// lowWater returns the SRQ's limit, or 0 for none.
func (q *Queue) lowWater() int {
	if q.cfg.Size >= q.capacity {
		return 0 // the floor has all there is
	}
	return max(q.cfg.Size/2, 1)
}

// clamps reports whether a peer's windows are made to fit. Where memory is short, that is all that
// keeps a peer without credits from RNR, on which a kernel's gives up its connection.
func (q *Queue) clamps(peer Peer) bool {
	return q.cfg.Policy == Clamp || q.cfg.Policy != Fixed && q.capacity < q.depth && q.ledger.counts(peer)
}
