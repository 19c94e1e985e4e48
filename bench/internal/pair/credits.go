package pair

import (
	"fmt"
	"math"
	"time"

	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// Under credits, each QP is to the daemon's machines what one of its connections is. Only the messages differ: they are bare, and never packed.

const (
	// returnID marks a send that returns credits. No sequence number gets so far.
	returnID = math.MaxUint64
	// spareBuffers is what a sender's SRQ may have beyond those for its grants.
	spareBuffers = 32
)

// granting is the receiver's part in a QP's credits.
type granting struct {
	grantor   *srq.Grantor
	grants    int       // that have not completed
	grantedAt time.Time // of one that is being timed
	listed    bool      // in receiver.due
}

// considerGrant has a flow looked at once the buffers that it has emptied are posted again.
func (r *receiver) considerGrant(flow int) {
	if f := &r.flows[flow]; !f.listed {
		f.listed, r.due = true, append(r.due, flow)
	}
}

func (r *receiver) grant(now time.Time) error {
	due := r.due
	r.due = r.due[:0]
	for _, i := range due {
		f := &r.flows[i]
		f.listed = false
		if f.grantor == nil || f.grants == credit.GrantDepth || f.successor != nil || r.finishing {
			continue
		}
		n := f.grantor.Next(now)
		if n == 0 {
			continue
		}
		if f.grants == 0 {
			f.grantedAt = now
		}
		f.grants++
		if err := f.qp.PostSend(0, r.grants.Of(n)); err != nil {
			return fmt.Errorf("post a grant: %w", err)
		}
	}
	return nil
}

// granted takes the completion of a grant. After one that failed, the sender runs out of patience.
func (r *receiver) granted(now time.Time, flow int, status verbs.Status) {
	f := &r.flows[flow]
	if status != verbs.Success {
		return
	}
	f.grants--
	if !f.grantedAt.IsZero() {
		f.grantor.Acknowledged(now, f.grantedAt)
		f.grantedAt = time.Time{}
	}
	r.considerGrant(flow)
}

// spending is the sender's part in a QP's credits.
type spending struct {
	promise   *srq.Promise
	credits   credit.Sender
	returns   int       // that have not completed
	starvedAt time.Time // since when it has needed a grant, with nothing in flight
}

// forGrants returns the settings of the sender's SRQ. A QP needs one even if it receives nothing.
func (t params) forGrants() params {
	t.SRQSize, t.Message = 1, 1
	t.SRQMemory = int64(t.Flows*credit.MaxGrants+spareBuffers) * srq.SlotSize
	return t
}

// spend takes the credit for a message, and reports whether that may be sent.
func (s *sender) spend(f *sendFlow, now time.Time) bool {
	if !s.credits() {
		return true
	}
	if !f.credits.May(false) {
		if f.inFlight == 0 && f.starvedAt.IsZero() {
			f.starvedAt = now
		}
		return false
	}
	f.credits.Spend()
	f.promise.Wake(now)
	return true
}

func (s *sender) takeGrant(f *sendFlow, now time.Time, message []byte) error {
	if f.state != connected {
		return nil
	}
	if err := f.credits.Granted(now, message); err != nil {
		return s.link.violation(err.Error())
	}
	f.starvedAt = time.Time{}
	return s.fill(f, now)
}

// review gives up the QPs that get no grant, and returns the credits that the others have no use for.
func (s *sender) review(now time.Time) error {
	if !s.credits() || s.phase != loading || now.Before(s.reviewAt) {
		return nil
	}
	s.reviewAt = now.Add(longestSleep)
	for i := range s.flows {
		f := &s.flows[i]
		if f.state != connected {
			continue
		}
		if !f.starvedAt.IsZero() && now.Sub(f.starvedAt) >= credit.Patience {
			s.starved++
			f.lose(now)
			continue
		}
		n, send := f.credits.Review(now, f.inFlight+f.returns < s.SendDepth)
		if !send {
			continue
		}
		f.returns++
		if err := f.qp.PostSend(returnID, s.grants.Of(n)); err != nil {
			return fmt.Errorf("return credits: %w", err)
		}
	}
	return nil
}
