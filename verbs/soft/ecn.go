package soft

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// ecnBeta is what a round trip with marks leaves of the window. A switch marks long before it would
	// drop, so a cut as deep as that for a loss would leave the link idle (RFC 8511).
	ecnBeta = 0.85

	// A path on which only packets without ECN have arrived, after so many timeouts, drops those with it.
	maxECNTimeouts = 3
	// One that has marked every packet for so many ACKs, from the very first, marks whatever its queue.
	maxMarkedACKs = 1024
)

// ecn is an RC QP's use of congestion marks. The responder answers marked packets with an ACK that has
// the BECN bit, and the requester then cuts its window. So the QP is ECN-capable whatever its messages hold.
// A path that mistreats ECN gets none for the rest of the connection, much as in RFC 9000 §13.4.2.
type ecn struct {
	capable    bool // the requester's packets are
	arrived    bool // one of those has been acknowledged
	unmarked   bool // by an ACK without BECN
	timeouts   int  // that have ended in progress, before one arrived
	markedACKs int

	received verbs.ECN // on the responder's last packet
	owesBECN bool
}

// forData returns the field for a packet. One that is sent again has to get through a path that drops ECN.
func (e *ecn) forData(again bool) verbs.ECN {
	if !e.capable || again && !e.arrived {
		return verbs.NotECT
	}
	return verbs.ECT0
}

// receive takes the field of a packet for the responder.
func (e *ecn) receive(field verbs.ECN) {
	e.received, e.owesBECN = field, e.owesBECN || field == verbs.CE
}

// answer completes the header of an ACK or NAK. That is ECN-capable if the data was, so
// that a marking queue does not drop it, and it can share a segmented send with data.
func (e *ecn) answer(h *roce.Header) {
	h.BECN, e.owesBECN = e.owesBECN, false
	if e.received != verbs.NotECT {
		h.Class = h.Class.With(verbs.ECT0)
	}
}

// validate takes an ACK with news, and the newest transmission that is known to have arrived.
func (e *ecn) validate(newest *transmission, marked, timedOut bool) {
	switch {
	case !newest.resent && marked:
		e.markedACKs++
	case !newest.resent:
		e.unmarked = true
	case timedOut:
		e.timeouts++
	}
	if !e.arrived && e.timeouts >= maxECNTimeouts || !e.unmarked && e.markedACKs >= maxMarkedACKs {
		e.capable = false
	}
}

// acknowledgeWithECN is acknowledge for an ACK that may tell of marks.
func (q *rc) acknowledgeWithECN(now time.Time, n int, bitmap []byte, marked bool) {
	f, timedOut := &q.flight, q.rtt.backoffs > 0
	before := f.newest.serial
	q.acknowledge(now, n, bitmap)
	if f.newest.serial != before {
		q.ecn.validate(&f.newest, marked, timedOut && n > 0)
	}
	if marked {
		q.window.marked(f)
	}
}

// marked cuts the window, once in a round trip. In slow start it has doubled since the marked packet left.
func (w *window) marked(f *flight) {
	beta := ecnBeta
	if w.size < w.threshold {
		beta = cubicBeta
	}
	w.cut(beta, f.newest.serial, f)
}
