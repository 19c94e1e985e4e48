package soft

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// complete acts on an ACK or NAK.
func (q *rc) complete(now time.Time, h *roce.Header) {
	if h.PSN.Sub(q.unacked) < 0 {
		return // old news: duplicates draw repeated ACKs
	}
	if h.PSN.Sub(q.high) >= 0 {
		q.device.drops[drop.OutOfSequence]++
		return
	}
	if h.Syndrome.IsAck() {
		if q.beforeTimeout.size > 0 && h.PSN.Sub(q.next) >= 0 {
			q.resume()
		}
		q.acknowledge(now, h.PSN.Add(1))
		q.schedule()
		return
	}

	// A NAK acknowledges all before the packet that it names.
	q.beforeTimeout = window{}
	q.acknowledge(now, h.PSN)
	wait, isRNR := h.Syndrome.RNRTimer()
	switch {
	case isRNR:
		q.notReady(now, wait)
	case h.Syndrome == roce.NakSequence:
		// Linux's rxe follows an RNR NAK with this one, for the packets behind the
		// refused one. It is no loss, and can be slower than a short RNR timer.
		if q.rnr == flowing {
			q.window.lost(q.high)
			q.retry()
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

// resume undoes a timeout, when an ACK has covered packets that were not sent
// again: the peer was only slow, and the rest is most likely in its socket. If
// not, the next packet draws a NAK. TCP does the same (RFC 5682).
func (q *rc) resume() {
	q.window, q.beforeTimeout = q.beforeTimeout, window{}
	for q.next = q.high; q.cursor < q.sends.Len() && q.sends.At(q.cursor).end().Sub(q.next) <= 0; {
		q.cursor++
	}
}

// acknowledge retires all packets before psn.
func (q *rc) acknowledge(now time.Time, psn verbs.PSN) {
	n := psn.Sub(q.unacked)
	if n == 0 {
		return
	}
	q.window.acknowledged(n, q.high.Sub(q.unacked), psn)
	q.clock.acknowledged(now, psn)
	q.unacked = psn
	if !q.window.recovering {
		q.beforeTimeout = window{}
	}
	q.retries, q.rnrRetries, q.rnr = q.params.Retry, q.params.RNRRetry, flowing

	for q.sends.Len() > 0 && q.sends.At(0).end().Sub(psn) <= 0 {
		q.report(verbs.Sent, q.sends.Pop().id, verbs.Success)
		q.cursor--
	}
	if q.next.Sub(psn) <= 0 {
		// Nothing is in flight. After going back, the ACK may even be ahead.
		q.next, q.cursor = psn, 0
		q.device.timers.Stop(&q.timer)
	} else {
		q.device.timers.Set(&q.timer, now.Add(q.clock.timeout()))
	}
}

func (q *rc) notReady(now time.Time, wait verbs.RNRTimer) {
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
	q.retries = q.params.Retry // the peer is alive
	q.goBack()
	q.rnr = waiting
	q.device.timers.Set(&q.timer, now.Add(wait.Duration()))
}

// expire ends an RNR wait, or gives up waiting for an ACK.
func (q *rc) expire() {
	if q.rnr == waiting {
		q.rnr = probing
		q.schedule()
		return
	}
	q.clock.expired()
	if q.beforeTimeout.size == 0 {
		q.beforeTimeout = q.window
	}
	q.window.timedOut(q.high)
	q.retry()
}

func (q *rc) retry() {
	if q.retries == 0 {
		q.fail(verbs.RetryExceeded)
		return
	}
	q.retries--
	q.goBack()
	q.schedule()
}
