package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/base/timer"
)

const (
	// A peer's queues on one worker hold at most maxQueued packets, waiting or in flight, and never more
	// than the pool has left, so slow peers cannot take it all between them. The
	// newest is dropped.
	maxQueued = 768
	// maxUnresolved is that bound while the control loop has said that it does not know the peer's address.
	maxUnresolved = 8
)

// sendQueue is the packets of one class of a peer's flows, and the connection that they leave by.
type sendQueue struct {
	peer  *peer
	class int
	conn  *Conn // nil unless one can send
	// draining counts the messages that closed QPs have yet to give back. Later ones wait for them.
	draining int

	// Packets leave from urgent first: those back from a failed QP, fragments, and those that may pass.
	urgent, queue ring.Ring[tx.Message]
	backlog       backlog
	backlogged    bool // is in peers.backlogged
	gated         bool // is in receiveQueue.gated
	closed        bool

	timer timer.Timer[*sendQueue]
	// A connection was last asked for on the word of askedOf.
	askedOf *Peer
	askedAt time.Time
}

func (q *sendQueue) len() int { return q.urgent.Len() + q.queue.Len() }

func (q *sendQueue) front() *ring.Ring[tx.Message] {
	if q.urgent.Len() > 0 {
		return &q.urgent
	}
	return &q.queue
}

// state returns the queue's class and its number. While there is only one, all workers' queues follow that.
func (q *sendQueue) state() (Class, int) {
	switch classes := q.peer.Classes; {
	case q.class < len(classes):
		return classes[q.class], q.class
	case len(classes) > 0:
		return classes[0], 0
	}
	return Class{}, 0
}

// send takes a packet from the host.
func (q *sendQueue) send(now time.Time, m tx.Message) {
	p, l := q.peer, q.peer.link
	held, limit := 0, min(maxQueued, l.account.Room())
	for _, class := range p.queues {
		held += class.len()
		if class.conn != nil {
			held += class.conn.sending.Len()
		}
	}
	if !p.Resolved() && p.Classes != nil {
		limit = min(limit, maxUnresolved)
	}
	if held >= limit {
		if !q.mayPass(&m) {
			m.Drop(drop.QueueFull)
			return
		}
		q.queue.Pop().Drop(drop.QueueFull)
	}
	if !m.Control && p.mayUseSRQ() {
		segments := m.Segments() // as which it will probably arrive
		if q.conn != nil && q.conn.terms.Offload {
			segments = min(segments, 1)
		}
		m.Gated = !l.srq.OutboundOffloaded(now, p.id, m.IP(), segments)
	}
	q.push(now, m)
}

func (q *sendQueue) push(now time.Time, m tx.Message) {
	if q.mayPass(&m) {
		q.urgent.Push(m)
		q.pump(now)
		return
	}
	q.queue.Push(m)
	q.pump(now)
	if q.queue.Len() > 0 {
		q.backlog.noteWaiting(m.Hash)
	}
}

// mayPass reports whether m can go ahead of the queue, and yet behind all of its own flow.
func (q *sendQueue) mayPass(m *tx.Message) bool {
	return q.queue.Len() > 0 && m.Size <= passSize && !m.Control && q.urgent.Len() < maxPassing &&
		!q.gated && q.conn != nil && !q.backlog.isWaiting(m.Hash, q.queue.Len())
}

// pump sends as much of the queue as can go, in order, and sees that the rest will.
func (q *sendQueue) pump(now time.Time) {
	if q.closed {
		return
	}
	wanted := q.len() > 0
	for moved := true; moved && q.len() > 0 && q.draining == 0; {
		moved = q.dispatch(now, q.front())
	}
	l := q.peer.link
	if q.len() > 0 && !q.backlogged {
		q.backlogged, l.peers.backlogged[q] = true, struct{}{}
	}
	if q.conn != nil {
		return // its completions drive the queue
	}
	var next time.Time
	if wanted {
		next = q.askForConnection(now)
	}
	if q.len() == 0 {
		q.rest()
		return
	}
	if q.draining == 0 {
		next = timer.Earliest(next, q.front().At(0).Born.Add(tx.Lifetime))
	}
	if class, _ := q.state(); class.FragmentAt.After(now) {
		next = timer.Earliest(next, class.FragmentAt)
	}
	if !next.IsZero() {
		l.worker.timers.Set(&q.timer, next)
	}
}

// rest takes an empty queue off the worker's lists.
func (q *sendQueue) rest() {
	l := q.peer.link
	l.worker.timers.Stop(&q.timer)
	if q.backlogged {
		q.backlogged = false
		delete(l.peers.backlogged, q)
	}
}

// askForConnection asks once for each snapshot, and again if that seems lost. It returns when to look again.
func (q *sendQueue) askForConnection(now time.Time) time.Time {
	p := q.peer
	class, number := q.state()
	switch {
	case p.link.srq == nil || !p.Resolved() || class.Dialled:
		return time.Time{}
	case now.Before(class.DialAt):
		return class.DialAt
	case q.askedOf != p.Peer || now.Sub(q.askedAt) >= SampleEvery:
		q.askedOf, q.askedAt = p.Peer, now
		p.link.report(Event{Kind: Dial, Header: toPeer(p.MAC), Class: uint8(number)}, nil)
	}
	return q.askedAt.Add(SampleEvery)
}

// dispatch disposes of the first packet of from, or reports that it has to wait.
func (q *sendQueue) dispatch(now time.Time, from *ring.Ring[tx.Message]) bool {
	p, m, c := q.peer, from.At(0), q.conn
	l, connected := p.link, c != nil && !m.Control
	switch {
	case m.Stale(now) && !p.Resolved():
		from.Pop().Drop(drop.UnknownNeighbor)
	case m.Stale(now):
		from.Pop().Drop(drop.Expired)
	case !p.Resolved():
		return false
	case m.Gated && l.srq.Growing():
		if !q.gated {
			q.gated, l.srq.gated = true, append(l.srq.gated, q)
		}
		return false
	case connected && c.retiring != nil:
		return false
	case m.Segments() == 1 && q.mustSegment(now, m):
		m.Finish()
	case m.Segments() > 1 && q.mustSegment(now, m):
		segment, ok := m.Cut(now)
		if !ok || m.Spent() {
			from.Pop().Free()
		}
		if ok {
			from.PushFront(segment)
		}
	case connected && m.Largest() > c.terms.MTU:
		l.oversize(now, from.Pop(), c.terms.MTU, p.MAC, q.urgent.Push)
	case connected:
		return q.post(now, from)
	case q.goesAsDatagram(now, m):
		q.sendDatagram(now, from.Pop())
	default:
		// A large packet waits for the connection: told "too big", the host
		// would keep to small ones for ten minutes.
		return false
	}
	return true
}

func (q *sendQueue) post(now time.Time, from *ring.Ring[tx.Message]) bool {
	if !q.conn.post(now, from.At(0)) {
		return false
	}
	waited := now.Sub(from.Pop().Born)
	if from == &q.queue && q.backlog.standing(now, waited) && from.Len() > 0 {
		from.Pop().Drop(drop.Expired)
	}
	return true
}

// close drops what waits, and all that a QP gives back later.
func (q *sendQueue) close(why drop.Reason) {
	for q.len() > 0 {
		q.front().Pop().Drop(why)
	}
	q.closed = true
	q.rest()
}
