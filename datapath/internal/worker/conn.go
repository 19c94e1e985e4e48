package worker

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/acktimer"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/advice"
)

const (
	// SendDepth is how many messages a dialled connection has in flight. An accepted one sends only grants.
	SendDepth = 256
	// A card's QP holds leastPosted bytes beyond what it has lately carried in a few round trips. More would only delay what comes next.
	leastPosted = 256 << 10
	// usedEvery is how often the control loop hears that a connection is in use.
	usedEvery = time.Second
)

// Terms are what the two ends of a connection have agreed on.
type Terms struct {
	Params   verbs.RCParams
	MTU      int             // the largest IP packet that the peer takes
	Credits  bool            // the receiver grants them, and messages may be packed
	Offloads packet.Offloads // the work that may be left on messages
}

// Ending is why a worker has ended a connection. The zero value is that it was asked to, or needed the SRQ empty.
type Ending struct {
	// Failed says that the QP has, and Status how, if a completion told.
	Failed bool
	Status verbs.Status
	// Fault says how the peer has broken the rules of credits, if it has.
	Fault error
}

// Owner is the control loop's side of a connection, and is called there.
type Owner interface {
	// Handle takes the Used events.
	Handle(now time.Time, e *Event, _ []byte)
	Advised(now time.Time, f advice.Finding)
	Ended(now time.Time, how Ending)
}

// Conn is an RC QP, from the first set-up call to its Closed event. Its exported methods are the control loop's.
type Conn struct {
	link    *Link
	owner   Owner
	handle  Handler
	peer    *peer
	class   int
	queue   *sendQueue // nil if the peer dialled
	qp      verbs.RC
	adviser advice.Source // qp again, if it watches its path
	terms   Terms
	credits
	// A send's ID is the number of its packets, and they are in sending. posted counts the sends, and bytes the packets' size.
	sending       ring.Ring[tx.Message]
	posted, bytes int
	carried       credit.Use   // in bytes
	returned      []tx.Message // by the QP as it fails, until it has no more
	used, timed   sample
	timedAt       time.Time        // when the first of sending was posted, if it had no other to wait behind
	took          [2]time.Duration // by the last two such messages
	wasSlow       bool
	retiring      *Ending // it takes no more, and is to end so once it is empty

	tooWide bool // failed for its path MTU, through no fault of its messages
	refused bool // failed for more than silence, so perhaps through the fault of one
	busy    bool // a set-up job has the QP
	closed  bool
}

// order has the worker call f, unless the connection has ended by then.
func (c *Conn) order(f func(now time.Time)) {
	c.link.worker.Post(func() {
		if !c.closed {
			f(c.link.worker.Now())
		}
	})
}

// NewConn returns a connection of a class, on the worker that this belongs to, which must have been given the peer.
func (t *Team) NewConn(mac packet.MAC, class int, dialled bool, owner Owner) *Conn {
	c := &Conn{link: t.links[t.WorkerOf(class)], class: class, owner: owner, handle: owner.Handle}
	c.order(func(time.Time) {
		c.peer = c.link.peers.find(mac)
		c.closed = c.peer == nil // the link is closing
		if dialled && !c.closed {
			c.queue = c.peer.queue(class)
		}
	})
	return c
}

// Prepare makes the QP if there is none, and connects it if given terms. Then it calls done on the
// control loop, unless the connection has ended. That waits for the buffers that the peer may use.
func (c *Conn) Prepare(terms *Terms, done func(now time.Time, qpn verbs.QPN, err error)) {
	c.order(func(time.Time) { c.prepare(terms, done) })
}

// Start lets a dialled connection send.
func (c *Conn) Start() {
	c.order(func(now time.Time) {
		c.queue.conn = c
		c.queue.pump(now)
	})
}

// Established tells an accepted connection how long its reply took to be confirmed.
func (c *Conn) Established(handshake time.Duration) {
	c.order(func(time.Time) {
		if c.adviser != nil {
			c.adviser.Established(handshake)
		}
	})
}

// Retire ends the connection once what it has sent has completed, so that nothing is lost.
func (c *Conn) Retire() { c.order(func(now time.Time) { c.retire(now, Ending{}) }) }

// Close ends the connection, with no word to its owner. What the QP still holds goes back to its queue.
func (c *Conn) Close() { c.order(c.close) }

func (c *Conn) prepare(terms *Terms, done func(time.Time, verbs.QPN, error)) {
	l, w, qp := c.link, c.link.worker, c.qp
	if qp == nil && l.srq.vacating {
		l.srq.deferred = append(l.srq.deferred, func() { c.order(func(time.Time) { c.prepare(terms, done) }) })
		return
	}
	config := verbs.RCConfig{SRQ: l.srq.SRQ(), PKey: l.settings.PKey, SendDepth: c.depth()}
	var err error
	c.busy, l.srq.users[c] = true, struct{}{}
	w.setup(func() {
		if qp == nil {
			qp, err = w.config.Queue.CreateRC(config)
		}
		if err == nil && terms != nil {
			err = qp.Connect(terms.Params)
		}
	}, func() {
		c.busy = false
		var qpn verbs.QPN
		if qp != nil {
			c.qp, qpn, w.conns[qp.QPN()] = qp, qp.QPN(), c
			c.adviser, _ = qp.(advice.Source)
		}
		if c.closed {
			c.release()
			return
		}
		// A card has the buffers only once this turn has flushed them.
		answer := func() { w.Post(func() { w.tell(func(now time.Time) { done(now, qpn, err) }) }) }
		if err != nil || terms == nil || c.accept(*terms) {
			answer()
		} else {
			l.srq.unanswered = append(l.srq.unanswered, answer)
		}
	})
}

func (c *Conn) depth() int {
	if c.queue == nil {
		return min(credit.GrantDepth, c.link.worker.port.MaxSendDepth)
	}
	return min(SendDepth, c.link.worker.port.MaxSendDepth)
}

// accept takes the terms, and reports whether the peer may be told.
func (c *Conn) accept(terms Terms) bool {
	c.terms = terms
	if c.queue == nil {
		c.peer.in = append(c.peer.in, c)
	}
	c.promiseBuffers(c.link.worker.Now())
	return !c.link.srq.Growing()
}

func (c *Conn) close(now time.Time) {
	c.closed = true
	c.link.worker.reviews.Stop(&c.timer)
	if q := c.queue; q == nil {
		c.peer.in = slices.DeleteFunc(c.peer.in, func(other *Conn) bool { return other == c })
	} else if q.conn == c {
		q.conn, q.draining = nil, q.draining+c.sending.Len()
		c.link.worker.timers.Set(&q.timer, now)
	}
	if !c.busy {
		c.release()
	}
}

func (c *Conn) release() {
	if c.qp != nil {
		c.qp.Close()
	} else {
		delete(c.link.srq.users, c)
	}
}

// end is close on the worker's own account.
func (c *Conn) end(now time.Time, how Ending) {
	if !c.closed {
		c.refused = how.Failed && how.Status != verbs.RetryExceeded
		c.close(now)
		c.link.worker.tell(func(now time.Time) { c.owner.Ended(now, how) })
	}
}

func (c *Conn) retire(now time.Time, how Ending) {
	c.retiring = &how
	if c.sending.Len() == 0 {
		c.end(now, how)
	}
}

func (c *Conn) complete(now time.Time, w *verbs.Completion) {
	l := c.link
	switch w.Kind {
	case verbs.Sent:
		c.posted--
		c.takeAdvice()
		if w.ID == 0 {
			c.countSent(now, w.Status)
		} else {
			c.sent(now, int(w.ID), w.Status)
		}
	case verbs.Received:
		slot, message := l.srq.Take(*w)
		if w.Status != verbs.Success {
			c.end(now, Ending{Failed: true, Status: w.Status})
		} else if !l.closing {
			c.received(now, message)
		}
		l.srq.Release(now, slot)
	case verbs.Closed:
		delete(l.worker.conns, w.QPN)
		delete(l.srq.users, c)
		if c.promise != nil {
			c.promise.Close()
		}
	default:
		c.end(now, Ending{Failed: true})
	}
}

func (c *Conn) received(now time.Time, wire []byte) {
	l := c.link
	if !c.terms.Credits {
		c.noteUse(now, 0)
		l.receiveMessage(now, c, wire)
		return
	}
	data := c.takeCredit(now, wire)
	if !data {
		return
	}
	c.noteUse(now, 0)
	whole := tx.Unpack(wire, func(message []byte) { l.receiveMessage(now, c, message) })
	if !whole {
		l.account.Drops[drop.BadMessage]++
	}
}

// noteUse tells of the connection now and then, and of each timed message that bears on the ACK timeout.
func (c *Conn) noteUse(now time.Time, took time.Duration) {
	matters := false
	if took > 0 {
		slow := took > min(c.terms.Params.AckTimeout, acktimer.Initial).Duration() && c.adviser == nil
		lengthened := c.terms.Params.AckTimeout > acktimer.Initial && c.timed.due(now, usedEvery)
		matters, c.wasSlow = slow || c.wasSlow || lengthened, slow
	}
	if (c.used.due(now, usedEvery) || matters) && !c.link.worker.report(c.handle, Event{Kind: Used, Took: took}, nil) {
		c.used = sample{}
	}
}

func (c *Conn) takeAdvice() {
	if c.adviser == nil {
		return
	}
	if f := c.adviser.Advice(); f != nil {
		c.tooWide = c.tooWide || f.PathMTU != 0
		c.link.worker.tell(func(now time.Time) { c.owner.Advised(now, *f) })
	}
}
