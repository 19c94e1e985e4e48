package conformance

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

func testRNRRecovery(t *testing.T, a, b *host) {
	c := connect(a, b, 4, nil)
	messages := a.send(c.from, 100, maxMessage, 0)
	a.none(verbs.Sent, verbs.Failed)

	b.offer(c.srq, 1, maxMessage)
	b.take(verbs.Received, 1)[0].holds(t, c.to.QPN(), 0, messages[0])
	b.none(verbs.Received, verbs.Failed)

	b.offer(c.srq, 2, maxMessage)
	a.sent(1, verbs.Success)
	c.delivered(messages[1:])

	if n := b.Counters().RNRNaksSent; n != nil && *n == 0 {
		t.Error("the receiver counted no RNR NAK")
	}
	if n := a.Counters().RNRNaksReceived; n != nil && *n == 0 {
		t.Error("the sender counted no RNR NAK")
	}
}

// The messages before the one that fails succeed, those after it are flushed,
// and the receiver is unharmed.
func testRNRExhaustion(_ *testing.T, a, b *host) {
	c := connect(a, b, 8, nil)
	for _, retries := range []verbs.Retries{0, 2} {
		c = c.another(func(p *verbs.RCParams) { p.RNRRetry = retries })
		b.offer(c.srq, 2, 100)
		messages := a.send(c.from, 100, 99, 98, 97, 96)
		c.delivered(messages[:2])
		a.sent(1, verbs.RNRRetryExceeded)
		a.sent(2, verbs.Flushed)

		a.send(c.from, 100, 0)
		a.sent(2, verbs.Flushed)
		b.none(verbs.Received, verbs.Failed)
	}
	c.another(nil).transfer(100)
}

func testRetryExhaustion(_ *testing.T, a, b *host) {
	qp := connectToSilence(a, b)
	a.send(qp, 100, maxMessage, 0)
	a.sent(1, verbs.RetryExceeded)
	a.sent(2, verbs.Flushed)

	a.send(qp, 100)
	a.sent(1, verbs.Flushed)
	qp.Close()
	a.take(verbs.Closed, 1)
}

// Cards call a message that overruns its buffer an invalid request and a length
// error. Linux's rxe calls it an operation error at both ends.
func testMessageTooLong(t *testing.T, a, b *host) {
	c := connect(a, b, 4, nil)
	for _, room := range []int{100, 5000} { // overrun by the first packet, and by a later one
		c = c.another(nil)
		whole := b.message(2 * room)
		beyond := bytes.Clone(whole.Data[room:])
		check(t, b.tryOffer(c.srq, whole.Slice(0, room)))
		b.none(verbs.Received)

		a.send(c.from, room+1, 1)
		a.sent(1, verbs.RemoteInvalidRequest, verbs.RemoteOperationError)
		a.sent(1, verbs.Flushed)
		r := b.take(verbs.Received, 1)[0]
		if r.QPN != c.to.QPN() || r.Status != verbs.LocalLengthError && r.Status != verbs.LocalQPError {
			t.Fatalf("the overrun buffer came back as %+v", r.Completion)
		}
		if !bytes.Equal(whole.Data[room:], beyond) {
			t.Fatal("the message was written past the end of its buffer")
		}

		b.send(c.to, 1)
		b.sent(1, verbs.Flushed)
	}
	c.another(nil).transfer(100)
}

// closeQP closes a QP, and waits for its last word.
func (h *host) closeQP(qp verbs.RC) {
	h.t.Helper()
	qpn := qp.QPN()
	qp.Close()
	wantError(h.t, "a send while closing", h.trySend(qp, verbs.Buffer{}), verbs.ErrNotReady)
	qp.Close()
	if got := h.take(verbs.Closed, 1)[0]; got.QPN != qpn {
		h.t.Fatalf("closed QP %v, but the event names %v", qpn, got.QPN)
	}
	wantError(h.t, "a send after Closed", h.trySend(qp, verbs.Buffer{}), verbs.ErrNotReady)
	qp.Close()
}

func testCloseUnconnected(_ *testing.T, a, _ *host) {
	srq := a.srq(2)
	a.offer(srq, 2, 100)
	a.closeQP(a.rc(srq, 1))
	a.none(verbs.Closed, verbs.Received)
}

// The send queue is full, of messages that wait for a buffer and of others that
// were never flushed.
func testCloseSender(_ *testing.T, a, b *host) {
	c := connect(a, b, 6, nil)
	c.transfer(10)
	a.send(c.from, 10, maxMessage, 0)
	a.none(verbs.Sent)
	a.send(c.from, 10, maxMessage, 0)
	a.closeQP(c.from)
	a.sent(6, verbs.Flushed)
	a.none(verbs.Sent, verbs.Closed)
}

// The receiver closes in the middle of a stream. Each buffer of its SRQ comes
// back before Closed, or stays for the next connection.
func testCloseReceiver(t *testing.T, a, b *host) {
	const buffers, stream = 16, 12
	c := connect(a, b, buffers, nil)
	const size = maxMessage
	half := slices.Repeat([]int{size}, stream/2)
	b.offer(c.srq, buffers, size)
	messages := a.send(c.from, half...)
	b.take(verbs.Received, 1)[0].holds(t, c.to.QPN(), 0, messages[0])
	messages = append(messages, a.send(c.from, half...)...)
	a.Flush(time.Now())
	b.closeQP(c.to)
	a.closeQP(c.from)
	a.sent(stream, verbs.Success, verbs.Flushed, verbs.RetryExceeded)

	for i, r := range b.take(verbs.Received, len(b.results[verbs.Received])) {
		if r.Status != verbs.Flushed {
			r.holds(t, c.to.QPN(), 0, messages[1+i])
		}
	}
	left := len(b.recvs)
	if left < buffers-stream {
		t.Fatalf("%d messages took %d buffers", stream, buffers-left)
	}
	c = c.another(nil)
	c.delivered(a.send(c.from, slices.Repeat([]int{100}, left)...))
}
