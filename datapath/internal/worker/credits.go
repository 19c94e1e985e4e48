package worker

import (
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// credits is a connection's part in flow control, if its terms have that.
type credits struct {
	promise *srq.Promise
	timer   timer.Timer[*Conn]

	// If we dialled.
	sender    credit.Sender
	starvedAt time.Time // since when it has needed a grant, with nothing in flight

	// If the peer did.
	grantor   *srq.Grantor
	listed    bool      // in receiveQueue.granting
	grantedAt time.Time // of a grant that is being timed
}

// promiseBuffers posts those that the peer may fill from the start.
func (c *Conn) promiseBuffers(now time.Time) {
	c.timer.Owner = c
	switch r := c.link.srq; {
	case c.queue == nil && c.terms.Credits:
		c.grantor = r.Grant(now, c.peer.id)
		c.promise = &c.grantor.Promise
	case c.queue == nil:
		r.Withhold(now, c.peer.id)
	case c.terms.Credits:
		c.promise, c.sender = r.ExpectGrants(now), credit.NewSender()
	}
}

func (c *Conn) spendCredit(now time.Time) {
	if c.terms.Credits {
		c.sender.Spend()
		c.promise.Wake(now)
	}
}

// takeCredit accounts for a message from the peer, and reports whether it has packets to be delivered.
// A peer that breaks the rules loses the connection, so that it takes no more buffers.
func (c *Conn) takeCredit(now time.Time, wire []byte) (data bool) {
	var err error
	if c.grantor != nil {
		data, err = c.grantor.Received(now, wire)
		c.considerGrant()
	} else {
		err = c.sender.Granted(now, wire)
		c.starvedAt = time.Time{}
		c.arm()
		c.queue.schedule()
	}
	if err != nil {
		c.link.account.Drops[drop.BadCredit]++
		c.end(now, Ending{Fault: err})
	}
	return data
}

// opened takes a window that the host advertises to one of the connection's flows.
func (c *Conn) opened(now time.Time, window int) {
	if c.grantor == nil {
		return
	}
	raised := c.grantor.Opened(now, window)
	if raised {
		c.considerGrant()
	}
}

// considerGrant has grant called at the end of the turn, when the buffers that it has emptied are posted again.
func (c *Conn) considerGrant() {
	if r := c.link.srq; !c.listed {
		c.listed, r.granting = true, append(r.granting, c)
	}
}

func (c *Conn) grant(now time.Time) {
	c.listed = false
	if c.closed || c.posted == c.depth() {
		return
	}
	n := c.grantor.Next(now)
	if n == 0 {
		return
	}
	if c.posted == 0 {
		c.grantedAt = now
	}
	c.postSend(now, 0, c.link.worker.counts.Of(n))
	c.arm()
}

// countSent takes the completion of a grant or a return.
func (c *Conn) countSent(now time.Time, status verbs.Status) {
	switch {
	case status != verbs.Success:
		c.end(now, Ending{Failed: true, Status: status})
	case c.grantor == nil:
		c.queue.schedule()
	default:
		if !c.grantedAt.IsZero() {
			c.grantor.Acknowledged(now, c.grantedAt)
			c.grantedAt = time.Time{}
		}
		c.considerGrant() // one may have waited for room
	}
}

// awaitGrant follows a completion.
func (c *Conn) awaitGrant(now time.Time) {
	if c.terms.Credits && c.sending.Len() == 0 && !c.sender.May(false) {
		c.starvedAt = now
		c.arm()
	}
}

// patience leaves a grant that was lost the time to be sent again. One slow message may have met a host that stood still.
func (c *Conn) patience() time.Duration {
	return max(credit.Patience, 4*c.terms.Params.AckTimeout.Duration(), 4*slices.Min(c.took[:]))
}

func (c *Conn) starvedUntil() time.Time {
	if c.starvedAt.IsZero() {
		return time.Time{}
	}
	return c.starvedAt.Add(c.patience())
}

// arm leaves a timer that runs as it is. At worst a return of credits is late by that.
func (c *Conn) arm() {
	at := timer.Earliest(c.sender.Deadline(), c.starvedUntil())
	if c.grantor != nil {
		at = c.grantor.Deadline()
	}
	if !c.closed && !c.timer.Running() && !at.IsZero() {
		c.link.worker.reviews.Set(&c.timer, at)
	}
}

// review gives up a connection whose peer keeps credits that it does not use, or grants none. Otherwise it returns those that we have no use for.
func (c *Conn) review(now time.Time) {
	defer c.arm()
	if c.grantor != nil {
		err := c.grantor.Review(now)
		if err != nil {
			c.end(now, Ending{Fault: err})
		}
		return
	}
	if loop.Due(c.starvedUntil(), now) {
		c.end(now, Ending{Fault: fmt.Errorf("the peer has granted no credits for %v", c.patience().Round(time.Second/10))})
		return
	}
	n, send := c.sender.Review(now, c.posted < c.depth())
	if send {
		c.postSend(now, 0, c.link.worker.counts.Of(n))
	}
}
