package soft

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// complete acts on an ACK or NAK.
func (q *rc) complete(now time.Time, h *roce.Header, bitmap []byte) {
	q.noteArrival(now)
	n := h.PSN.Sub(q.unacked) // a NAK acknowledges all before the packet that it names
	if n >= q.flight.Len() {
		q.device.drops[drop.OutOfSequence]++
		return
	}
	if h.Syndrome.IsAck() {
		n++
	}
	if n < 0 {
		return // old news
	}
	if h.Syndrome.IsAck() {
		if q.toEngine() {
			q.window.setCredits(h.Syndrome.Credits())
		} else {
			bitmap = nil
		}
		q.watch.answered()
		if q.ecn.capable {
			q.acknowledgeWithECN(now, n, bitmap, h.BECN)
		} else {
			q.acknowledge(now, n, bitmap)
		}
		q.schedule()
		return
	}

	q.acknowledge(now, n, nil)
	wait, isRNR := h.Syndrome.RNRTimer()
	switch {
	case isRNR:
		q.onRNRNak(now, wait)
	case h.Syndrome == roce.NakSequence:
		// Linux's rxe follows an RNR NAK with this one, for the packets behind the
		// refused one. It is no loss, and can be slower than a short RNR timer.
		if q.rnr == flowing {
			q.onSequenceNak(now)
		}
	case h.Syndrome == roce.NakInvalidRequest:
		q.fail(verbs.RemoteInvalidRequest)
	case h.Syndrome == roce.NakAccess:
		q.fail(verbs.RemoteAccessError)
	case h.Syndrome == roce.NakRemoteOperation:
		q.fail(verbs.RemoteOperationError)
	default:
		q.fail(verbs.BadResponse)
	}
}

// acknowledge retires the oldest n packets. Bitmap has a bit for each of the next, set if the responder holds it.
func (q *rc) acknowledge(now time.Time, n int, bitmap []byte) {
	f, at := &q.flight, now.Sub(q.epoch)
	inFlight, newest, arrived := f.count[outstanding], f.newest.serial, 0
	arrive := func(t *transmission) {
		if t.state == held {
			return
		}
		arrived++
		q.watch.arrived(t)
		q.ecn.arrived = q.ecn.arrived || !t.resent && q.device.packet.ECN != verbs.NotECT // ACKs have to pass with it too
		if t.after(&f.newest) > 0 {
			f.newest = *t
		}
	}
	for range n {
		arrive(f.At(0))
		f.retire()
	}
	gaps := 0 // all are before this packet
	for i := range min(8*len(bitmap), f.Len()) {
		// A packet that drew an RNR NAK has to ask again, even though it is held.
		if bitmap[i/8]>>(i%8)&1 != 0 && (i > 0 || q.rnr == flowing) {
			arrive(f.At(i))
			f.mark(i, held)
			gaps = i
		}
	}
	if n > 0 {
		q.progress(n)
	}
	if f.newest.serial != newest && !f.newest.resent {
		first := q.rtt.minRTT == 0
		q.rtt.sample(at, at-f.newest.at)
		if first && q.rtt.minRTT >= paceBurst {
			q.window.blind = f.serial
		}
	}
	if arrived > 0 {
		q.window.arrived(arrived, inFlight, f, &q.rtt)
		q.checkOffload(now)
	}
	q.findLost(gaps, at)

	switch {
	case f.Len() == 0:
		q.device.timers.Stop(&q.timer)
	case n > 0:
		q.await(now)
	case arrived > 0 && q.rnr != waiting:
		q.arm(now)
	}
}

// progress moves on by n packets, and completes the messages that they end.
func (q *rc) progress(n int) {
	q.unacked = q.unacked.Add(n)
	q.rtt.progressed()
	q.retries, q.rnrRetries, q.rnr = q.params.Retry, q.params.RNRRetry, flowing
	q.probeOwed, q.watch.echoes, q.waits = false, 0, 0
	for q.sends.Len() > 0 && q.sends.At(0).end().Sub(q.unacked) <= 0 {
		q.report(verbs.Sent, q.sends.Pop().id, verbs.Success)
		q.cursor--
	}
}

// findLost looks among the oldest n packets for those that others have overtaken for good.
func (q *rc) findLost(n int, at time.Duration) {
	overdue, found, last := at-max(q.rtt.smoothed, q.rtt.latest)*9/8, 0, uint64(0)
	for i := range n {
		if t := q.flight.At(i); q.flight.overtaken(t, overdue) {
			q.watch.missed(t)
			q.flight.mark(i, lost)
			found, last = found+1, max(last, t.serial)
		}
	}
	if found > 0 {
		q.window.lost(found, last, &q.flight, &q.rtt)
	}
}

// onSequenceNak acts on the NAK of a responder that drops all behind a gap.
func (q *rc) onSequenceNak(now time.Time) {
	if q.retries == 0 {
		q.retriesExceeded()
		return
	}
	q.retries--
	q.watch.missed(q.flight.At(0))
	q.window.wentBack(&q.flight)
	q.goBack()
	q.await(now)
	q.schedule()
}

// goBack has the oldest packet sent again, and all behind it that the responder does not hold.
func (q *rc) goBack() {
	for i := range q.flight.Len() {
		if i == 0 || q.flight.At(i).state == outstanding {
			q.flight.mark(i, lost)
		}
	}
	q.unasked, q.probeOwed = 0, false
}

func (q *rc) onRNRNak(now time.Time, wait verbs.RNRTimer) {
	q.device.rnrNaksReceived++
	switch {
	case q.rnr == waiting:
		return // a duplicate
	case q.rnrRetries == 0:
		q.fail(verbs.RNRRetryExceeded)
		return
	case q.rnrRetries != verbs.RetryForever:
		q.rnrRetries--
	}
	q.retries, q.watch.echoes = q.params.Retry, 0 // the packet has arrived
	q.goBack()
	q.rnr = waiting
	q.device.timers.Set(&q.timer, now.Add(wait.Duration()))
}

// expire ends an RNR wait, or a wait for an ACK.
func (q *rc) expire(now time.Time) {
	switch {
	case q.rnr == waiting:
		q.rnr = probing
		q.await(now)
	case now.Before(q.timeoutAt):
		q.rtt.probes++
		q.probeOwed = true
		q.arm(now)
	case q.refusedByKernel():
		q.fail(verbs.RetryExceeded)
	default:
		q.timeOut(now)
	}
	q.schedule()
}

func (q *rc) timeOut(now time.Time) {
	q.lookAround(now)
	switch {
	case q.retries > 0:
		q.retries--
	case q.queued(now):
		q.waits++
	default:
		q.retriesExceeded()
		return
	}
	q.rtt.expired()
	q.probeOwed = true
	q.await(now)
}

func (q *rc) retriesExceeded() {
	q.checkBlackHole()
	q.fail(verbs.RetryExceeded)
}
