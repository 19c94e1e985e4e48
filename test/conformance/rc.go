package conformance

import (
	"slices"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

func testSizes(t *testing.T, a, b *host) {
	for mtu := verbs.MTU256; mtu <= a.pathTo(b).MTU; mtu++ {
		t.Logf("path MTU %v", mtu)
		c := connect(a, b, 16, func(p *verbs.RCParams) { p.Path.MTU = mtu })
		n := mtu.Bytes()
		c.transfer(0, 1, 2, 3, n-1, n, n+1, 2*n, maxMessage)
		c.reversed().transfer(n+1, 0)
	}
}

// The queues wrap many times, in bursts of every length up to their depth.
func testOrder(_ *testing.T, a, b *host) {
	const depth = 40
	c := connect(a, b, depth, nil)
	var sizes []int
	for i := range depth {
		sizes = append(sizes, i*i*37%5000)
		c.transfer(sizes...)
	}
}

func testPSNWrap(_ *testing.T, a, b *host) {
	for _, before := range []int{1, 2, 9} { // the wrap falls between messages, and inside one
		c := connect(a, b, 4, func(p *verbs.RCParams) { p.SendPSN = verbs.PSN(0).Add(-before) })
		c.transfer(1, maxMessage, 1, maxMessage)
	}
}

func testSharedSRQ(t *testing.T, a, b *host) {
	const qps, each, size = 24, 4, 6000
	conns := []connection{connect(a, b, qps*each, nil)}
	for len(conns) < qps {
		conns = append(conns, conns[0].another(nil))
	}
	b.offer(conns[0].srq, qps*each, size)

	expected := map[verbs.QPN][]verbs.Buffer{}
	for round := range each {
		for i, c := range conns {
			expected[c.to.QPN()] = append(expected[c.to.QPN()], a.send(c.from, size>>round-i)...)
		}
	}
	a.sent(qps*each, verbs.Success)
	for _, r := range b.take(verbs.Received, qps*each) {
		next := expected[r.QPN]
		if len(next) == 0 {
			t.Fatalf("got %+v, with nothing due on that QP", r.Completion)
		}
		r.holds(t, r.QPN, 0, next[0])
		expected[r.QPN] = next[1:]
	}
}

// Empty messages on a QP that is its own peer take buffers back from an SRQ.
func testLoopback(t *testing.T, a, _ *host) {
	const n = 20
	srq := a.srq(n)
	qp := a.rc(srq, n)
	check(t, qp.Connect(a.params(a, qp.QPN())))
	a.offer(srq, n, 100)
	for range n {
		check(t, a.trySend(qp, verbs.Buffer{}))
	}
	connection{a: a, b: a, from: qp, to: qp}.delivered(make([]verbs.Buffer, n))
}

// Queues hold what they were made for, whatever a card rounds that up to.
func testFullQueues(t *testing.T, a, b *host) {
	const depth = 5
	c := connect(a, b, depth, nil)
	for range 3 {
		messages := a.send(c.from, slices.Repeat([]int{10}, depth)...)
		wantError(t, "a send too many", a.trySend(c.from, a.message(10)), verbs.ErrQueueFull)
		b.offer(c.srq, depth, 10)
		wantError(t, "a buffer too many", b.tryOffer(c.srq, b.buffer(10)), verbs.ErrQueueFull)
		c.delivered(messages)
	}
}

func testInvalidParams(t *testing.T, a, _ *host) {
	srq := a.srq(1)
	qp := a.rc(srq, 1)
	for name, spoil := range map[string]func(*verbs.RCParams){
		"no path MTU":        func(p *verbs.RCParams) { p.Path.MTU = 0 },
		"no RNR timer":       func(p *verbs.RCParams) { p.RNRTimer = 0 },
		"no ACK timeout":     func(p *verbs.RCParams) { p.AckTimeout = 0 },
		"ACK timeout 32":     func(p *verbs.RCParams) { p.AckTimeout = 32 },
		"a retry count of 8": func(p *verbs.RCParams) { p.Retry = 8 },
		"8 RNR retries":      func(p *verbs.RCParams) { p.RNRRetry = 8 },
	} {
		p := a.params(a, qp.QPN())
		spoil(&p)
		if qp.Connect(p) == nil {
			t.Fatalf("connected with %s", name)
		}
	}
	wantError(t, "a send before Connect", a.trySend(qp, a.message(1)), verbs.ErrNotReady)

	check(t, qp.Connect(a.params(a, qp.QPN())))
	connection{a: a, b: a, from: qp, to: qp, srq: srq}.transfer(1)
}

func testSRQLimit(t *testing.T, a, b *host) {
	const depth, limit = 8, 4
	c := connect(a, b, depth, nil)
	consume := func(n int) { c.delivered(a.send(c.from, slices.Repeat([]int{10}, n)...)) }
	if c.srq.Arm(depth) == nil {
		t.Error("armed a limit that is not below the depth")
	}
	for range 2 {
		b.offer(c.srq, depth, 10)
		check(t, c.srq.Arm(limit))
		consume(depth - limit)
		b.none(verbs.SRQLimit)

		consume(1)
		if got := b.take(verbs.SRQLimit, 1)[0]; got.ID != srqID {
			t.Fatalf("the limit event has ID %#x, want %#x", got.ID, uint64(srqID))
		}
		consume(limit - 1)
		b.none(verbs.SRQLimit)
	}
}
