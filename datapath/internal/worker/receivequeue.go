package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/srq"
)

// receiveQueue is a link's SRQ, with the QPs on it and all that waits for its buffers.
type receiveQueue struct {
	*srq.Queue
	users map[*Conn]struct{} // whose QP is made or being made, and has not closed

	gated      []*sendQueue // those whose next packet waits for receive buffers
	granting   []*Conn      // those that may be due a grant
	unanswered []func()     // the connections whose REP does

	// While the SRQ is being replaced or closed, no QP is made on it.
	vacating bool
	vacated  func()   // to be called once it has no QP
	deferred []func() // to make a QP on the next
}

func (r *receiveQueue) turn(now time.Time) {
	if r.vacated != nil && len(r.users) == 0 {
		vacated := r.vacated
		r.vacated = nil
		vacated()
	}
	for _, c := range r.granting {
		c.grant(now)
	}
	clear(r.granting)
	r.granting = r.granting[:0]
	if loop.Due(r.Deadline(), now) {
		r.Tick(now)
	}
	if !r.vacating && r.WantsReplacing() {
		r.vacate(now, func() { r.Replace(r.resume) })
	}
	if len(r.gated)+len(r.unanswered) == 0 || r.Growing() {
		return
	}
	gated, unanswered := r.gated, r.unanswered
	r.gated, r.unanswered = nil, nil
	for _, answer := range unanswered {
		answer()
	}
	for _, q := range gated {
		q.gated = false
		q.pump(now)
	}
}

// vacate ends the connections, and calls then once their QPs have closed.
func (r *receiveQueue) vacate(now time.Time, then func()) {
	r.vacating, r.vacated = true, then
	for c := range r.users {
		c.end(now, Ending{})
	}
	if len(r.users) == 0 {
		r.vacated = nil
		then()
	}
}

func (r *receiveQueue) resume() {
	deferred := r.deferred
	r.vacating, r.deferred = r.vacated != nil, nil
	for _, prepare := range deferred {
		prepare()
	}
}
