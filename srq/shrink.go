package srq

import (
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

const (
	loopbackDepth = 32
	// compactionEffort bounds a compaction, in sends for each posted buffer. One
	// is enough where the oldest buffer is consumed first. At random, a buffer
	// outlasts sixteen once in nine million times. Where the newest is, none would do.
	compactionEffort = 16
)

// shrinker is the part of a Queue that gives memory back. A posted buffer cannot
// be taken back, so it is used up by an empty message that the port sends to
// itself. First the surplus is drained. Then the emptiest chunks are retired, and
// further messages turn the queue over until none of their buffers is left in it.
type shrinker struct {
	peak     int // of target and taken slots together, since the last review
	reviewAt time.Time

	draining bool
	keep     int // while draining: the peak of the period before
	effort   int // sends left for compaction

	loop loopback
}

// loopback is an RC QP that is connected to itself.
type loopback struct {
	qp       verbs.RC // nil until it is needed, and again once it has closed
	creating bool
	closing  bool
	keyless  bool // the port had no P_Key for it, when it was last needed
	sends    int  // that have not completed
	arrivals int  // messages sent whose buffers have not come back
	retry    backoff
	err      error
}

// review starts to give back what the past period has not needed.
func (q *Queue) review(now time.Time) {
	q.keep, q.draining = q.peak, true
	q.peak, q.reviewAt = 0, now.Add(reviewPeriod)
}

func (q *Queue) shrinkDeadline() time.Time {
	l := &q.loop
	stuck := l.qp == nil && !l.creating && !l.keyless && !q.replacing && !l.retry.until.IsZero() && (q.surplus() > 0 || q.compacting())
	switch {
	case stuck && l.retry.until.Before(q.reviewAt):
		return l.retry.until
	case q.compacting(), q.floor > q.cfg.Size, len(q.promises.awake) > 0, q.posted > q.target, q.pool.oversized(q.target + q.taken()):
		return q.reviewAt
	}
	return time.Time{}
}

// surplus returns how many more buffers are to be drained.
func (q *Queue) surplus() int {
	if !q.draining {
		return 0
	}
	return q.posted - q.loop.arrivals - max(min(max(q.keep, q.peak), q.capacity), q.target)
}

// compacting reports whether compaction has use for another send. It borrows an
// eighth of the target, or one buffer, so as to keep clear of the SRQ's limit, and none that is promised.
func (q *Queue) compacting() bool {
	least := max(q.target-max(q.target/8, 1), q.promised())
	return q.effort > 0 && q.pool.stranded > 0 && q.posted-q.loop.arrivals > least
}

// shrink sends as many empty messages as are called for now.
func (q *Queue) shrink(now time.Time) {
	if q.closing {
		q.continueClose()
		return
	}
	l := &q.loop
	for q.surplus() > 0 {
		if !q.sendEmpty(now) {
			return
		}
	}
	if q.draining {
		if l.arrivals > 0 {
			return
		}
		q.draining = false
		if q.pool.retire(max(q.keep, q.peak, q.pool.used) + q.pool.ahead) {
			q.effort = compactionEffort * q.posted
		}
	}
	for q.compacting() && q.sendEmpty(now) {
		q.effort--
	}
}

// sendEmpty sends one message on the loopback QP, if it can take one.
func (q *Queue) sendEmpty(now time.Time) bool {
	l := &q.loop
	if l.qp == nil && !l.creating && !q.replacing && !l.retry.waiting(now) {
		q.createLoopback()
	}
	if l.qp == nil || l.closing || max(l.sends, l.arrivals) >= loopbackDepth {
		return false
	}
	if err := l.qp.PostSend(0, verbs.Buffer{}); err != nil {
		l.fail(now, err)
		return false
	}
	l.sends++
	l.arrivals++
	return true
}

func (q *Queue) createLoopback() {
	l := &q.loop
	key, ok := q.cfg.LoopbackKey()
	if l.keyless = !ok; l.keyless {
		return
	}
	port := q.dev.Port()
	params := verbs.RCParams{
		Path: verbs.Path{DGID: port.GID, DLID: port.LID, SLID: port.LID, PKey: key, MTU: verbs.MTU256, HopLimit: 1},
		// Nothing waits for these messages, so they can be patient: 1.28 ms and 67 ms.
		RNRTimer: verbs.RNRTimerFromCode(14), RNRRetry: 6,
		AckTimeout: max(port.AckTimeout, 14), Retry: 3,
	}
	var qp verbs.RC
	var err error
	returned := false
	l.creating = true
	q.setup(func() {
		if qp, err = q.dev.CreateRC(verbs.RCConfig{SRQ: q.srq, PKey: key, SendDepth: loopbackDepth}); err != nil {
			qp = nil
			return
		}
		params.RemoteQPN = qp.QPN()
		err = qp.Connect(params)
	}, func() {
		l.creating, l.qp = false, qp
		if err != nil {
			l.fail(q.pool.now, err)
		} else if returned {
			q.shrink(q.pool.now)
		}
	})
	returned = true
}

// fail gives up the QP. Another is made when it has closed and the back-off is over.
func (l *loopback) fail(now time.Time, err error) {
	if l.closing {
		return
	}
	l.err = fmt.Errorf("the SRQ shrinks only by being replaced: loopback QP: %w", err)
	l.retry.fail(now)
	if l.qp != nil {
		l.closing = true
		l.qp.Close()
	}
}

func (q *Queue) handleLoopback(now time.Time, c verbs.Completion) bool {
	l := &q.loop
	if l.qp == nil || c.QPN != l.qp.QPN() {
		return false
	}
	switch c.Kind {
	case verbs.Received:
		l.arrivals = max(l.arrivals-1, 0)
		s, _ := q.Take(c)
		q.Release(now, s)
	case verbs.Sent:
		l.sends--
		if c.Status != verbs.Success {
			l.fail(now, fmt.Errorf("send ended with %v", c.Status))
		} else if !l.closing {
			l.err, l.retry = nil, backoff{}
		}
	case verbs.Closed:
		*l = loopback{retry: l.retry, err: l.err}
	default:
		l.fail(now, fmt.Errorf("QP %v entered the error state", c.QPN))
	}
	q.shrink(now)
	return true
}
