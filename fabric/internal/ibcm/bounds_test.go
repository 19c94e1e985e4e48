package ibcm

import (
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

func (h *host) refuses(n int, qpn verbs.QPN) {
	h.t.Helper()
	wantErr(h.t, h.hear(n, request(n, qpn)), ErrLimit)
	equal(h.t, "reason", said[*rej](h).reason, ReasonNoResources)
}

func TestHalfOpenBound(t *testing.T) {
	_, b := pair(t)
	for n := range maxHalfOpen {
		must(t, b.hear(10+n, request(10+n, 10)))
	}
	b.refuses(1, 10)
	b.runOut()
	must(t, b.hear(1, request(1, 10)))
}

func TestConnectionBound(t *testing.T) {
	a, b := pair(t)
	a.cfg.MaxConns, b.cfg.MaxConns = 1, 1
	ca, cb := connect(a, b, 10)
	connect(b, a, 20)
	b.refuses(3, 10)
	_, err := a.Dial(a.now, dialTo(2, 12))
	wantErr(t, err, ErrLimit)

	a.Disconnect(a.now, ca)
	pass[*dreq](a, b)
	pass[*drep](b, a)
	b.closed(cb, Cause{Ending: Disconnected})
	connect(a, b, 12)
}

func TestPeerBound(t *testing.T) {
	a, b := pair(t)
	var conns []*Conn
	for i := range verbs.QPN(maxPerPeer) {
		_, c := connect(a, b, 10+2*i)
		conns = append(conns, c)
	}
	b.refuses(1, 1000)
	connect(newHost(t, 3, 0), b, 2000)

	b.now = b.now.Add(displaceAfter)
	b.Seen(b.now, conns[0])
	must(t, b.hear(1, request(1, 1000)))
	b.closed(conns[1], Cause{Ending: Idle})
	b.event(Requested)
}

func TestUndrainedQueues(t *testing.T) {
	_, b := pair(t)
	for qpn := range verbs.QPN(2 * maxOutgoing) {
		if b.hear(1, request(1, 10+qpn)) == nil {
			must(t, b.hear(1, &rej{commIDs: commIDs{local: commID(10 + qpn)}, rejectInfo: newRejectInfo(ReasonTimeout, 0, 0, 0, 0, 0, 0, 0, 1)}))
		}
	}
	equal(t, "events", b.events.Len(), maxBacklog)
	equal(t, "MADs", b.outgoing.Len(), maxOutgoing)
}

func TestEndedBound(t *testing.T) {
	a, b := pair(t)
	for i := range verbs.QPN(maxEnded + 10) {
		ca, _ := connect(a, b, 10+2*i)
		a.Disconnect(a.now, ca)
		pass[*dreq](a, b)
		said[*drep](b)
		b.event(Closed)
	}
	equal(t, "disconnecting", len(a.byLocal), maxEnded)
	equal(t, "in time-wait", len(b.byLocal), maxEnded)
	a.runOut()
	b.runOut()
}

func TestNegotiationBound(t *testing.T) {
	ls := negotiations{}
	for n := range maxNegotiated + 10 {
		ls.open(epoch, negotiatedKey{peerKey: peerKey{gid: gid(n)}})
	}
	equal(t, "peers remembered", len(ls), maxNegotiated)
}
