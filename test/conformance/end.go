package conformance

import (
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

// A QP that closes gives back all that it holds, and the one beside it, in the same group, notices nothing.
func testCloseDatagrams(t *testing.T, a, b *host) {
	const depth = 4
	path := groupPath(a, b)
	ah, err := a.CreateAH(path)
	check(t, err)
	from, stays := a.ud(depth), b.ud(depth)
	check(t, stays.Attach(path.DGID, path.DLID))
	for range 3 {
		goes := b.ud(depth)
		check(t, goes.Attach(path.DGID, path.DLID))
		b.offer(goes, depth-1, datagramBuffer)
		b.datagram(goes, a.sendTo(from, 10, a.destination(b, goes)), a, from, false)
		back := b.destination(a, from)
		check(t, b.tryOffer(goes, b.buffer(datagramBuffer))) // these two are not flushed yet
		check(t, b.trySendTo(goes, b.message(10), back))

		goes.Close()
		goes.Close()
		wantError(t, "a buffer for a closed QP", b.tryOffer(goes, b.buffer(datagramBuffer)), verbs.ErrNotReady)
		wantError(t, "a send on a closed QP", b.trySendTo(goes, b.message(10), back), verbs.ErrNotReady)
		if closed := b.take(verbs.Closed, 1)[0]; closed.QPN != goes.QPN() || len(b.recvs) > 0 {
			t.Fatalf("%v closed in place of %v, and %d buffers are not back", closed.QPN, goes.QPN(), len(b.recvs))
		}
		b.sent(1, verbs.Success, verbs.Flushed)
		for _, r := range b.take(verbs.Received, depth-1) {
			if r.Status != verbs.Flushed {
				t.Fatalf("a buffer came back with %v", r.Status)
			}
		}

		b.offer(stays, 1, datagramBuffer)
		b.datagram(stays, a.sendTo(from, 20, verbs.Destination{AH: ah, QPN: verbs.MulticastQPN, QKey: qkey}), a, from, true)
	}
	b.none(verbs.Closed, verbs.Failed, verbs.Received)
}

// Three SRQs of the greatest depth do not fit a card's completion queue, unless each gives its room back.
func testDestroySRQ(t *testing.T, a, b *host) {
	stays := connect(a, b, 2, nil)
	for range 3 {
		goes := stays
		goes.srq = b.srq(b.Port().MaxSRQDepth)
		goes = goes.another(nil)
		b.offer(goes.srq, 2, 100)
		message := a.send(goes.from, 100)[0]
		b.take(verbs.Received, 1)[0].holds(t, goes.to.QPN(), 0, message)
		a.sent(1, verbs.Success)
		goes.to.Close()
		b.take(verbs.Closed, 1)
		check(t, b.tryOffer(goes.srq, b.buffer(100))) // not flushed yet
		goes.srq.Destroy()

		b.offer(stays.srq, 1, 200)
		message = a.send(stays.from, 200)[0]
		b.take(verbs.Received, 1)[0].holds(t, stays.to.QPN(), 0, message)
		a.sent(1, verbs.Success)
	}
	b.none(verbs.Received, verbs.Failed)
}
