package datapath

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/advice"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/verbs"
)

// sendDepth is how many messages a dialled connection has in flight. An accepted one sends nothing.
const sendDepth = 256

var errQPFailed = errors.New("the QP entered the error state")

// conn is an RC QP with its connection, from the first set-up call to the QP's Closed event.
type conn struct {
	peer *peer
	qp   verbs.RC
	cm   *cm.Conn
	// adviser is qp again, if it watches its path.
	adviser advice.Source

	dialled verbs.Path             // the peer's, when it was
	askedAt time.Time              // when its request first left
	settled func(time.Time, error) // what waits for its path by a router
	params  verbs.RCParams
	guid    verbs.GUID
	mtu     int // the largest IP packet that the peer takes
	flight  int // the dialler's declaration, or 0; once ready, only if the peer relies on it
	sending ring.Ring[message]
	// timedAt is when the first of sending was posted, if it had no other to wait behind.
	timedAt time.Time
	// peerAckTimeout is that of the peer's QP, if the peer dialled.
	peerAckTimeout verbs.Timeout

	offload bool // its messages may have work left on them
	tooWide bool // failed for its path MTU, through no fault of its messages
	probing bool // dialled in-band, to a peer that may not understand
	ready   bool // dialled, and able to send
	busy    bool // a set-up job has the QP
	closed  bool
}

func (p *peer) newConn() *conn {
	p.conns++
	return &conn{peer: p}
}

// prepare makes the QP if there is none, and connects it if given params. Then it
// calls done on the loop, unless c has been closed meanwhile.
func (c *conn) prepare(params *verbs.RCParams, done func(now time.Time, err error)) {
	i, qp := c.peer.ifc, c.qp
	users := &i.srqUsers
	if qp == nil && users.vacating {
		users.waiting = append(users.waiting, func() {
			if !c.closed {
				c.prepare(params, done)
			}
		})
		return
	}
	if qp == nil {
		users.count++
	}
	config := verbs.RCConfig{SRQ: i.srq.SRQ(), PKey: i.config.PKey, SendDepth: 1}
	if c == c.peer.out {
		config.SendDepth = min(sendDepth, i.port.info.MaxSendDepth)
	}
	var err error
	c.busy = true
	i.port.setup(func() {
		if qp == nil {
			if qp, err = i.port.device.CreateRC(config); err != nil {
				qp = nil
				return
			}
		}
		if params != nil {
			err = qp.Connect(*params)
		}
	}, func() {
		c.busy, c.qp = false, qp
		if qp != nil {
			i.port.byQPN[qp.QPN()] = c
			c.adviser, _ = qp.(advice.Source)
		} else {
			users.count--
		}
		if c.closed {
			c.release()
		} else {
			done(i.port.config.clock(), err)
		}
	})
}

// close ends the connection. What the QP still holds comes back as completions.
func (c *conn) close(now time.Time) {
	if c.closed {
		return
	}
	p, port := c.peer, c.peer.ifc.port
	c.closed, c.ready = true, false
	if c.cm != nil {
		port.cm.Disconnect(now, c.cm)
		delete(port.byCM, c.cm)
	}
	if p.out == c {
		p.out = nil
	}
	p.in = slices.DeleteFunc(p.in, func(other *conn) bool { return other == c })
	if !c.busy {
		c.release()
	}
}

func (c *conn) release() {
	if c.qp == nil {
		c.peer.conns--
	} else {
		c.qp.Close()
	}
}

// fail closes a connection that broke, and has a dialled one replaced.
func (c *conn) fail(now time.Time, why string) {
	p := c.peer
	wasOut := c == p.out
	c.close(now)
	if wasOut {
		p.broke(now)
		p.retryLater(now, why)
	}
}

// post hands m to the QP, unless that has enough to do.
func (c *conn) post(now time.Time, m message) bool {
	if c.adviser != nil && c.adviser.Backlogged() || c.qp.PostSend(uint64(m.slot), c.peer.ifc.port.withTrailer(m)) != nil {
		return false
	}
	if c.sending.Len() == 0 {
		c.timedAt = now
	}
	c.sending.Push(m)
	return true
}

// outdated reports whether the connection is to give way to one on other terms, once it is empty.
func (c *conn) outdated(now time.Time) bool {
	return c.mayWiden(now) || c.params.AckTimeout != c.peer.ackTimeout(now)
}

func (c *conn) complete(now time.Time, w *verbs.Completion) {
	p, i := c.peer, c.peer.ifc
	switch w.Kind {
	case verbs.Sent:
		c.sent(now, w.Status)
	case verbs.Received:
		slot, message := i.srq.Take(*w)
		i.loan = loan{slot: slot, peer: p.id}
		if w.Status == verbs.Success {
			i.port.cm.Seen(now, c.cm)
			i.deliver(now, p.mac, p, &overRC, message, c)
		} else {
			c.fail(now, w.Status.String())
		}
		if !i.loan.taken {
			i.srq.Release(now, slot)
		}
	case verbs.Closed:
		delete(i.port.byQPN, w.QPN)
		i.srqUsers.count--
		p.conns--
		if p.queued() > 0 {
			p.pump(now)
		}
	default:
		c.fail(now, errQPFailed.Error())
	}
}

func (c *conn) sent(now time.Time, status verbs.Status) {
	p, i, m := c.peer, c.peer.ifc, c.sending.Pop()
	narrowed := c.heed(now)
	if status == verbs.Success {
		i.port.pool.Put(m.slot)
		i.port.cm.Seen(now, c.cm)
		p.heard(now)
		p.failures = 0
		i.rc.Sent.add(m.size)
		if !c.timedAt.IsZero() {
			p.ackTimer.Sample(now, now.Sub(c.timedAt), c.params.AckTimeout)
			c.timedAt = time.Time{}
		}
		if c.sending.Len() == 0 && c.outdated(now) {
			c.close(now)
		}
		if p.queued() > 0 {
			p.pump(now)
		}
		return
	}
	// It may have arrived, but IP allows duplicates. Once more is enough: TCP has
	// its own copy, and a packet that kills QPs must not do so for ever.
	if c.tooWide {
		m.resent, m.born = false, now // on a long path, finding that out takes all of its life
	}
	if m.resent {
		i.discard(m, drop.ConnectionLost)
	} else {
		m.resent = true
		p.urgent.Push(m)
	}
	switch status {
	case verbs.RNRRetryExceeded:
		i.rnrRetryExceeded++
	case verbs.RetryExceeded:
		i.retryExceeded++
		p.ackTimer.Exceeded(now, c.endpoint(), c.params.AckTimeout)
		i.port.subnet.doubt(now, p)
	default:
	}
	c.fail(now, cmp.Or(narrowed, status.String()))
}
