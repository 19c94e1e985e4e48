package srq

import "fmt"

// Where no loopback QP works, as on a port that is a limited member of all its
// partitions, only peers' messages use a surplus up. If too few come, the SRQ is
// replaced by an empty one. That costs its connections, so it is the last resort.

const (
	// A surplus is left to the traffic if that would use it up within slowReviews periods.
	slowReviews = 10
	// Otherwise it is borne for so many periods: not long if it is a chunk's worth or more.
	largeSurplusReviews, smallSurplusReviews = 2, 40
)

// replacement is the part of a Queue that decides on that.
type replacement struct {
	consumed   int // buffers, since the last review
	borne      int // reviews in a row that found a surplus which nothing uses up
	overdue    bool
	replacing  bool
	replaceErr error
}

func (q *Queue) reviewSurplus() {
	l, surplus, consumed := &q.loop, q.surplus(), q.consumed
	q.consumed = 0
	if q.compacting() {
		surplus = max(surplus, q.pool.spare)
	}
	if !l.keyless && l.err == nil || surplus <= slowReviews*consumed {
		q.borne, q.overdue = 0, false
		return
	}
	q.borne++
	q.overdue = q.borne >= smallSurplusReviews || q.borne >= largeSurplusReviews && surplus >= chunkSlots
}

// WantsReplacing reports whether the caller should close its QPs on the SRQ, and then call Replace.
func (q *Queue) WantsReplacing() bool {
	return q.overdue && !q.closing && !q.replacing && q.loop.qp == nil && !q.loop.creating
}

// Replace makes a new SRQ with no more buffers than the target, if that is still wanted, and then
// calls done. The caller must have no QP on the SRQ, and makes no QP meanwhile.
func (q *Queue) Replace(done func()) {
	if !q.WantsReplacing() {
		done()
		return
	}
	old := q.srq
	fresh := old
	var err error
	q.replacing, q.overdue, q.borne = true, false, 0
	q.setup(func() { fresh, err = q.dev.CreateSRQ(q.depth, q.cfg.ID) }, func() {
		defer done()
		q.replacing, q.replaceErr = false, nil
		if err != nil {
			q.replaceErr = fmt.Errorf("the SRQ cannot shrink: replacing it: %w", err)
			return
		}
		old.Destroy()
		for s, posted := range q.isPosted {
			if posted {
				q.pool.Put(Slot(s))
			}
		}
		clear(q.isPosted)
		q.srq, q.posted, q.armed, q.draining, q.effort = fresh, 0, false, false, 0
		q.pool.retire(q.retarget() + q.pool.ahead)
		q.fill(q.pool.now)
	})
}
