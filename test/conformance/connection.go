package conformance

import (
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	srqID = 0xfeed_0000_0000_0001

	rnrTimer     verbs.RNRTimer = 14 // 1.28 ms
	longTimeout  verbs.Timeout  = 17 // 537 ms, which a busy machine still meets
	shortTimeout verbs.Timeout  = 12 // 17 ms
)

func (h *host) srq(depth int) verbs.SRQ {
	h.t.Helper()
	srq, err := h.CreateSRQ(depth, srqID)
	check(h.t, err)
	return srq
}

func (h *host) rc(srq verbs.SRQ, depth int) verbs.RC {
	h.t.Helper()
	qp, err := h.CreateRC(verbs.RCConfig{SRQ: srq, PKey: verbs.DefaultPKey, SendDepth: depth})
	check(h.t, err)
	delete(h.closed, qp.QPN()) // numbers may be used again
	return qp
}

// params returns settings under which a connection outlasts any delay.
func (h *host) params(to *host, remote verbs.QPN) verbs.RCParams {
	return verbs.RCParams{
		Path:       h.pathTo(to),
		RemoteQPN:  remote,
		SendPSN:    0x123456,
		RecvPSN:    0x123456,
		RNRTimer:   rnrTimer,
		RNRRetry:   verbs.RetryForever,
		Retry:      6,
		AckTimeout: max(h.Port().AckTimeout, longTimeout),
		Burst:      to.Port().Burst,
	}
}

func (h *host) trySend(qp verbs.RC, b verbs.Buffer) error {
	return h.post(qp.QPN(), func(id uint64) error { return qp.PostSend(id, b) })
}

// send posts one message of each size, and returns them.
func (h *host) send(qp verbs.RC, sizes ...int) []verbs.Buffer {
	h.t.Helper()
	messages := make([]verbs.Buffer, len(sizes))
	for i, size := range sizes {
		messages[i] = h.message(size)
		check(h.t, h.trySend(qp, messages[i]))
	}
	return messages
}

// connection carries messages from a QP of a to a QP of b.
type connection struct {
	a, b     *host
	from, to verbs.RC
	srq      verbs.SRQ // b's
	back     verbs.SRQ // a's
	depth    int
}

// connect makes a connection whose queues all hold depth entries. If adjust is
// not nil, it may change the sender's settings, which the receiver's mirror.
func connect(a, b *host, depth int, adjust func(*verbs.RCParams)) connection {
	a.t.Helper()
	return connection{a: a, b: b, srq: b.srq(depth), back: a.srq(depth), depth: depth}.another(adjust)
}

// another makes a new connection on the SRQs of c.
func (c connection) another(adjust func(*verbs.RCParams)) connection {
	c.a.t.Helper()
	c.from, c.to = c.a.rc(c.back, c.depth), c.b.rc(c.srq, c.depth)
	if c.from.QPN() == c.to.QPN() { // which would hide a mix-up of the two
		c.to = c.b.rc(c.srq, c.depth)
	}
	out, in := c.a.params(c.b, c.to.QPN()), c.b.params(c.a, c.from.QPN())
	out.RecvPSN = 0xabcdef
	if adjust != nil {
		adjust(&out)
	}
	in.Path.MTU, in.SendPSN, in.RecvPSN = out.Path.MTU, out.RecvPSN, out.SendPSN
	check(c.a.t, c.to.Connect(in))
	check(c.a.t, c.from.Connect(out))
	return c
}

// reversed returns the same QPs with their roles exchanged.
func (c connection) reversed() connection {
	return connection{a: c.b, b: c.a, from: c.to, to: c.from, srq: c.back, back: c.srq, depth: c.depth}
}

// delivered checks that messages arrive in order, and that their sends succeed.
func (c connection) delivered(messages []verbs.Buffer) {
	c.a.t.Helper()
	c.a.sent(len(messages), verbs.Success)
	for i, r := range c.b.take(verbs.Received, len(messages)) {
		r.holds(c.a.t, c.to.QPN(), 0, messages[i])
	}
}

// transfer carries one message of each size.
func (c connection) transfer(sizes ...int) {
	c.a.t.Helper()
	largest := 1
	for _, size := range sizes {
		largest = max(largest, size)
	}
	c.b.offer(c.srq, len(sizes), largest)
	c.delivered(c.a.send(c.from, sizes...))
}

// connectToSilence returns a QP of a that soon gives up on its peer, which
// exists but is not connected, and so answers nothing.
func connectToSilence(a, b *host) verbs.RC {
	a.t.Helper()
	qp := a.rc(a.srq(1), 8)
	p := a.params(b, b.rc(b.srq(1), 1).QPN())
	p.Retry, p.AckTimeout = 1, shortTimeout
	check(a.t, qp.Connect(p))
	return qp
}
