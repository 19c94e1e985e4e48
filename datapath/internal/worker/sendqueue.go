package worker

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/fq"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/base/timer"
)

const (
	// A peer's queues on one worker hold at most maxQueued packets, waiting or in flight, and never more
	// than the pool has left, so slow peers cannot take it all between them. The
	// flow that has most of them loses one.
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

	// Packets leave from urgent first: those back from a failed QP, and the pieces of the one that was next.
	urgent     ring.Ring[tx.Message]
	flows      fq.Queue
	held       []held
	heldUp     time.Duration // for which it has kept the TAP from being read, and not made up
	ready      bool          // is in peers.ready
	backlogged bool          // it has packets that have had to wait
	gated      bool          // is in receiveQueue.gated
	closed     bool

	timer timer.Timer[*sendQueue]
	// A connection was last asked for on the word of askedOf.
	askedOf *Peer
	askedAt time.Time
}

func (q *sendQueue) len() int { return q.urgent.Len() + q.flows.Len() }

// peek returns the packet that is to leave next, and whether its flow is sparse.
func (q *sendQueue) peek() (m *tx.Message, sparse bool) {
	if q.urgent.Len() > 0 {
		return q.urgent.At(0), false
	}
	return q.flows.Peek()
}

// pop removes that packet. If it is being sent at now, rather than at the zero time, its wait may cost its flow the next.
func (q *sendQueue) pop(now time.Time) tx.Message {
	if q.urgent.Len() > 0 {
		return q.urgent.Pop()
	}
	left := q.flows.Len() - 1
	m := q.flows.Pop(now)
	q.peer.counts.Dropped += uint64(left - q.flows.Len())
	return m
}

// take removes the packet that is next, for any other end than a connection.
func (q *sendQueue) take() tx.Message { return q.pop(time.Time{}) }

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

// room returns how many more packets the peer may have on this worker.
func (p *peer) room() int {
	room := min(maxQueued, p.link.account.Room())
	if !p.Resolved() && p.Classes != nil {
		room = min(room, maxUnresolved)
	}
	for _, q := range p.queues {
		room -= q.len()
		if q.conn != nil {
			room -= q.conn.sending.Len()
		}
	}
	return room
}

// send takes a packet from the host.
func (q *sendQueue) send(now time.Time, m tx.Message) {
	p := q.peer
	if q.abandoned() {
		if mac, moved := p.heir(&m); moved {
			q.askForConnection(now) // the peer may be back, and still be meant
			p.link.steer(now, mac, m)
			return
		}
	}
	room := p.room()
	if room <= 1 {
		p.link.pressure.consider(now, q, &m)
	}
	if room <= 0 {
		p.counts.Dropped++ // this one or another
		shed := q.shed(m.Hash)
		if !shed {
			m.Drop(drop.QueueFull)
			return
		}
	}
	if !m.Control && p.mayUseSRQ() {
		q.noteWindow(now, &m)
	}
	q.push(now, m)
}

// shed makes room for a packet of a flow, at the cost of one that has more waiting for the peer, and reports whether there was one.
func (q *sendQueue) shed(hash uint32) bool {
	longest := slices.MaxFunc(q.peer.queues, func(a, b *sendQueue) int { return a.flows.Len() - b.flows.Len() })
	own, _ := q.flows.Waiting(hash)
	return longest.flows.Shed(own)
}

// noteWindow has buffers posted for the TCP window that m advertises, if any.
func (q *sendQueue) noteWindow(now time.Time, m *tx.Message) {
	p := q.peer
	segments := m.Segments() // as which it will probably arrive
	if q.conn != nil && m.CanOffload(q.conn.terms.Offloads) {
		segments = min(segments, 1)
	}
	ready, window := p.link.srq.OutboundOffloaded(now, p.id, m.IP(), segments)
	m.Gated = !ready
	for _, c := range p.in {
		if c.class == q.class && window > 0 {
			c.opened(now, window)
		}
	}
}

// push queues a packet. For a connection it stays there until the end of the turn, which
// is when it would leave anyway, so that all that the turn has read can be sorted and packed.
func (q *sendQueue) push(now time.Time, m tx.Message) {
	l := q.peer.link
	length, waited := q.flows.Push(m)
	if length >= pushLength || waited >= pushAfter {
		l.pressure.consider(now, q, &m)
	}
	if q.conn == nil {
		q.pump(now)
	} else {
		q.schedule()
	}
}

// schedule has the queue pumped at the end of the turn.
func (q *sendQueue) schedule() {
	if ps := &q.peer.link.peers; !q.ready {
		q.ready, ps.ready = true, append(ps.ready, q)
	}
}

// pump sends as much of the queue as can go, in order, and sees that the rest will.
func (q *sendQueue) pump(now time.Time) {
	if q.closed {
		return
	}
	l, waiting := q.peer.link, q.len()
	for q.draining == 0 {
		if len(q.held) > 0 && q.conn != nil {
			q.release(now)
		}
		moved := q.len() > 0 && q.dispatch(now)
		if !moved {
			break
		}
	}
	if l.pressure.by == q && q.len() < max(waiting, 1) && q.peer.room() > 1 {
		l.pressure.release(now)
	}
	switch {
	case q.len() > 0 && !q.backlogged:
		q.backlogged = true
	case q.len() == 0 && q.backlogged:
		q.rest()
	}
	if q.conn != nil {
		return // its completions and grants drive the queue
	}
	next := q.expireHeld(now)
	if waiting > 0 || len(q.held) > 0 {
		next = timer.Earliest(next, q.askForConnection(now))
	}
	if q.len()+len(q.held) == 0 {
		q.rest()
		return
	}
	if q.draining == 0 && q.len() > 0 {
		first, _ := q.peek()
		next = timer.Earliest(next, first.Born.Add(tx.Lifetime))
	}
	if class, _ := q.state(); class.FragmentAt.After(now) {
		next = timer.Earliest(next, class.FragmentAt)
	}
	if due := q.peer.probeDue; due.After(now) {
		next = timer.Earliest(next, due)
	}
	if !next.IsZero() {
		l.worker.timers.Set(&q.timer, next)
	}
}

// rest is for a queue that has become empty.
func (q *sendQueue) rest() {
	q.peer.link.worker.timers.Stop(&q.timer)
	q.backlogged = false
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

// dispatch disposes of the next packet, or reports that it has to wait.
func (q *sendQueue) dispatch(now time.Time) bool {
	p, c := q.peer, q.conn
	m, sparse := q.peek()
	l, connected := p.link, c != nil && !m.Control
	switch {
	case m.Stale(now) && !p.Resolved():
		q.take().Drop(drop.UnknownNeighbor)
	case m.Stale(now):
		q.giveUp(q.take(), drop.Expired)
	case !p.Resolved():
		return false
	case m.Gated && l.srq.Growing():
		if !q.gated {
			q.gated, l.srq.gated = true, append(l.srq.gated, q)
		}
		return false
	case connected && c.retiring != nil, c == nil && q.awaitsProbe(now, m):
		return false
	case q.segmentsAsDatagrams(now, m):
		q.sendDatagram(now, q.take())
	case m.Segments() > 0 && q.mustSegment(now, m):
		q.segment(now, m)
	case connected && m.Largest() > c.terms.MTU:
		p.oversize(now, q.take(), c.terms.MTU, q.urgent.Push)
	case connected:
		return q.post(now, sparse)
	case q.goesAsDatagram(now, m):
		q.sendDatagram(now, q.take())
	default:
		// A large packet waits for the connection: told "too big", the host
		// would keep to small ones for ten minutes.
		return false
	}
	return true
}

// segment leaves an ordinary packet next, in place of m, which has work left on it.
func (q *sendQueue) segment(now time.Time, m *tx.Message) {
	if m.Segments() == 1 {
		m.Finish()
		return
	}
	segment, ok := m.Cut(now)
	if !ok || m.Spent() {
		q.take().Free()
	}
	if ok {
		q.urgent.PushFront(segment)
	}
}

// post hands the next packet to the connection, and with it as many of those behind as can go in the same message.
func (q *sendQueue) post(now time.Time, sparse bool) bool {
	c := q.conn
	if !c.hasRoom(now, sparse) {
		return false
	}
	m := q.pop(now)
	pack := tx.NewPack(&m)
	c.sending.Push(m)
	for c.terms.Credits && q.len() > 0 {
		next, nextSparse := q.peek()
		if !q.mayFollow(now, next) || !nextSparse && !c.sender.May(false) {
			break
		}
		if next.Segments() > 0 && q.mustSegment(now, next) {
			if c.sending.Len() >= maxQueued/2 || !q.peer.link.account.Available(now) { // each segment has a slot until it has been sent
				break
			}
			q.segment(now, next)
			continue
		}
		added := pack.Add(next)
		if !added {
			break
		}
		c.sending.Push(q.pop(now))
	}
	q.heldUp = max(q.heldUp-time.Duration(pack.Packets)*holdPerPacket, 0)
	c.post(now, pack)
	return true
}

// mayFollow reports whether dispatch would post m, or its segments.
func (q *sendQueue) mayFollow(now time.Time, m *tx.Message) bool {
	return !m.Control && (!m.Gated || !q.peer.link.srq.Growing()) && !m.Stale(now) && m.Largest() <= q.conn.terms.MTU
}

// close drops what waits, and all that a QP gives back later.
func (q *sendQueue) close(why drop.Reason) {
	for q.len() > 0 {
		q.take().Drop(why)
	}
	q.dropHeld(func(*held) bool { return true })
	q.closed = true
	if l := q.peer.link; l.pressure.by == q {
		l.pressure.release(l.worker.Now())
	}
	q.rest()
}
