package worker

import (
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// grantDepth is how many grants may wait for their completions, which can come later than their use.
const grantDepth = 2 * credit.MaxGrants

var errNoGrant = fmt.Errorf("the peer has granted no credits for %v", credit.Patience)

// credits is a connection's part in flow control, if its terms have that.
type credits struct {
	promise *srq.Promise

	// If we dialled.
	sender    credit.Sender
	starvedAt time.Time // since when it has needed a grant, with nothing in flight
	timer     timer.Timer[*Conn]

	// If the peer did.
	grantor   *srq.Grantor
	listed    bool      // in receiveQueue.granting
	grantedAt time.Time // of a grant that is being timed
}

// promiseBuffers posts those that the peer may fill from the start.
func (c *Conn) promiseBuffers(now time.Time) {
	switch r := c.link.srq; {
	case c.queue == nil && c.terms.Credits:
		c.grantor = r.Grant(now, c.peer.id)
		c.promise = &c.grantor.Promise
	case c.queue == nil:
		r.Withhold(now, c.peer.id)
	case c.terms.Credits:
		c.promise, c.sender, c.timer.Owner = r.ExpectGrants(now), credit.NewSender(), c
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
			c.grantor.Acknowledged(max(now.Sub(c.grantedAt), 1))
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

func (c *Conn) starvedUntil() time.Time {
	if c.starvedAt.IsZero() {
		return time.Time{}
	}
	return c.starvedAt.Add(credit.Patience)
}

// arm leaves a timer that runs as it is, since a new deadline is never before an old one.
func (c *Conn) arm() {
	if at := timer.Earliest(c.sender.Deadline(), c.starvedUntil()); !c.closed && !c.timer.Running() && !at.IsZero() {
		c.link.worker.senders.Set(&c.timer, at)
	}
}

// review gives up a connection that gets no grant, and otherwise returns the credits that it has no use for.
func (c *Conn) review(now time.Time) {
	if loop.Due(c.starvedUntil(), now) {
		c.end(now, Ending{Fault: errNoGrant})
		return
	}
	n, send := c.sender.Review(now, c.posted < c.depth())
	if send {
		c.postSend(now, 0, c.link.worker.counts.Of(n))
	}
	c.arm()
}
