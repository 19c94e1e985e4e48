package conformance

import (
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

const (
	qkey           verbs.QKey = 0x0b1b
	datagramBuffer            = verbs.GRHLen + 4096
)

func (h *host) ud(depth int) verbs.UD {
	h.t.Helper()
	qp, err := h.CreateUD(verbs.UDConfig{PKey: verbs.DefaultPKey, QKey: qkey, SendDepth: depth, RecvDepth: depth})
	check(h.t, err)
	delete(h.closed, qp.QPN()) // numbers may be used again
	return qp
}

func (h *host) destination(to *host, qp verbs.UD) verbs.Destination {
	h.t.Helper()
	ah, err := h.CreateAH(h.pathTo(to))
	check(h.t, err)
	return verbs.Destination{AH: ah, QPN: qp.QPN(), QKey: qkey}
}

func (h *host) trySendTo(qp verbs.UD, b verbs.Buffer, to verbs.Destination) error {
	return h.post(qp.QPN(), func(id uint64) error { return qp.PostSend(id, b, to) })
}

// sendTo sends one datagram, waits for its completion and returns it.
func (h *host) sendTo(qp verbs.UD, size int, to verbs.Destination) verbs.Buffer {
	h.t.Helper()
	message := h.message(size)
	check(h.t, h.trySendTo(qp, message, to))
	h.sent(1, verbs.Success)
	return message
}

// datagram takes the next datagram, which must be want, on qp, from a QP of sender.
func (h *host) datagram(qp verbs.UD, want verbs.Buffer, sender *host, from verbs.UD, multicast bool) {
	h.t.Helper()
	r := h.take(verbs.Received, 1)[0]
	r.holds(h.t, qp.QPN(), verbs.GRHLen, want)
	p := sender.Port()
	if r.From.GID != p.GID || r.From.LID != p.LID || r.From.QPN != from.QPN() || r.From.Multicast != multicast {
		h.t.Fatalf("got a datagram from %+v, want GID %v, LID %d, QPN %v, multicast %t", r.From, p.GID, p.LID, from.QPN(), multicast)
	}
}

func testUnicast(t *testing.T, a, b *host) {
	from, to := a.ud(2), b.ud(2)
	there, back := a.destination(b, to), b.destination(a, from)
	for _, size := range []int{0, 1, 2, 3, 256, a.pathTo(b).MTU.Bytes()} {
		a.offer(from, 1, datagramBuffer)
		b.offer(to, 1, datagramBuffer)
		b.datagram(to, a.sendTo(from, size, there), a, from, false)
		a.datagram(from, b.sendTo(to, size, back), b, to, false)
	}
	check(t, there.AH.Close())
	check(t, back.AH.Close())
}

func testWrongQKey(_ *testing.T, a, b *host) {
	from, to := a.ud(2), b.ud(2)
	b.offer(to, 2, datagramBuffer)
	right := a.destination(b, to)
	wrong := right
	wrong.QKey++
	a.sendTo(from, 10, wrong)
	b.datagram(to, a.sendTo(from, 20, right), a, from, false)
	b.none(verbs.Received, verbs.Failed)
}

func testDatagramTooLong(t *testing.T, a, b *host) {
	from, to := a.ud(1), b.ud(1)
	b.offer(to, 1, datagramBuffer)
	dest := a.destination(b, to)
	wantError(t, "a datagram above the MTU", a.trySendTo(from, a.message(a.Port().MTU.Bytes()+1), dest), verbs.ErrTooLong)
	b.datagram(to, a.sendTo(from, 10, dest), a, from, false)
}

func testDatagramQueues(t *testing.T, a, b *host) {
	const depth = 5
	from, to := a.ud(depth), b.ud(depth)
	dest := a.destination(b, to)
	for range 3 {
		b.offer(to, depth, datagramBuffer)
		wantError(t, "a buffer too many", b.tryOffer(to, b.buffer(datagramBuffer)), verbs.ErrQueueFull)
		var messages [depth]verbs.Buffer
		for i := range messages {
			messages[i] = a.message(200 - i)
			check(t, a.trySendTo(from, messages[i], dest))
		}
		wantError(t, "a send too many", a.trySendTo(from, a.message(1), dest), verbs.ErrQueueFull)
		a.sent(depth, verbs.Success)
		for _, message := range messages {
			b.datagram(to, message, a, from, false)
		}
	}
}

// groupPath returns the way to the broadcast group.
func groupPath(a, b *host) verbs.Path {
	path := a.pathTo(b)
	path.DGID = verbs.GIDFromAddr(netip.MustParseAddr("ff12:401b:ffff::ffff:ffff"))
	switch {
	case a.Port().LinkLayer == verbs.InfiniBand:
		path.DLID = 0xc000
	case a.Port().GID.Addr().Is4():
		path.DGID = verbs.GIDFromAddr(netip.MustParseAddr("239.192.255.255"))
	}
	return path
}

func testMulticast(t *testing.T, a, b *host) {
	path := groupPath(a, b)
	ah, err := a.CreateAH(path)
	check(t, err)
	group := verbs.Destination{AH: ah, QPN: verbs.MulticastQPN, QKey: qkey}

	from, to := a.ud(8), b.ud(8)
	a.offer(from, 8, datagramBuffer)
	b.offer(to, 8, datagramBuffer)
	check(t, from.Attach(path.DGID, path.DLID))
	for _, member := range []bool{true, false, true} {
		if member {
			check(t, to.Attach(path.DGID, path.DLID))
		}
		message := a.sendTo(from, 100, group)
		a.datagram(from, message, a, from, true)
		if member {
			b.datagram(to, message, a, from, true)
			check(t, to.Detach(path.DGID, path.DLID))
		}
		b.none(verbs.Received)
	}
	a.none(verbs.Received)
}
