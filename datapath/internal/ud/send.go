package ud

import (
	"errors"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// A QP with so much on its way has enough to keep the link busy until its worker's next turn.
	backlogDatagrams, backlogBytes = 256, 512 << 10
	// maxQueued bounds the packets that wait for room. The newest is dropped. Frames stay in the TAP
	// long before that, so these are what has waited for a path, or comes from other workers.
	maxQueued = 512
)

// sendQueue is a QP's packets that have an address handle. A large one stays in one piece until
// the QP has room for its segments or fragments, so it is routed once and takes one place in each queue.
type sendQueue struct {
	queued       ring.Ring[queued]
	cutter       tx.Cutter // of the first of those, once it is begun
	sending      ring.Ring[send]
	sendingBytes int
}

type queued struct {
	send
	to verbs.Destination
}

type send struct {
	tx.Message
	handle *handle
}

// Backlogged reports whether further packets would only wait. A datagram needs no answer, so that soon passes.
func (q *QP) Backlogged() bool {
	return q.queued.Len() > 0 || q.sending.Len() >= backlogDatagrams || q.sendingBytes >= backlogBytes
}

// Deadline returns when Turn is due even if nothing completes, or the zero time.
func (q *QP) Deadline() time.Time {
	if q.queued.Len() == 0 {
		return time.Time{}
	}
	return q.queued.At(0).Born.Add(tx.Lifetime)
}

func (q *QP) enqueue(g *datagram, h *handle) {
	to := verbs.Destination{AH: h.ah, QPN: g.to.QPN, QKey: g.to.QKey, Alone: g.to.Alone, ECN: g.to.ECN}
	switch {
	case q.queued.Len() == 0 && q.sending.Len() < q.SendDepth && g.Whole():
		q.post(&g.Message, h, to)
	case q.queued.Len() == maxQueued:
		g.Drop(drop.QueueFull)
	default:
		h.sending++
		q.queued.Push(queued{send{g.Message, h}, to})
	}
}

// pump posts as much of the queue as there is room for.
func (q *QP) pump(now time.Time) {
	if !q.running {
		q.dropQueued()
	}
	for moved := true; moved && q.queued.Len() > 0; {
		switch first := q.queued.At(0); {
		case first.Stale(now):
			q.pop().Drop(drop.Expired)
		case q.sending.Len() == q.SendDepth:
			moved = false
		case first.Whole():
			q.post(&first.Message, first.handle, first.to)
			q.pop()
		default:
			moved = q.postPieces(now, first)
		}
	}
}

// postPieces reports whether it has disposed of the queue's first packet.
func (q *QP) postPieces(now time.Time, first *queued) bool {
	if !q.cutter.More() {
		cutter, ok := first.Cutter()
		if !ok {
			q.pop().Drop(drop.TooBig)
			return true
		}
		q.cutter = cutter
	}
	for q.cutter.More() {
		if q.sending.Len() == q.SendDepth {
			return false
		}
		piece, ok := q.cutter.Next(now)
		if !ok {
			return false
		}
		q.post(&piece, first.handle, first.to)
	}
	q.pop().Free()
	return true
}

func (q *QP) pop() tx.Message {
	first := q.queued.Pop()
	first.handle.sending--
	q.cutter.Close()
	return first.Message
}

func (q *QP) dropQueued() {
	for q.queued.Len() > 0 {
		q.pop().Drop(drop.LinkDown)
	}
}

func (q *QP) post(m *tx.Message, h *handle, to verbs.Destination) {
	err := verbs.ErrNotReady
	if q.running {
		err = q.QP.PostSend(0, m.Wire(), to)
	}
	switch {
	case err == nil:
		h.sending++
		q.sending.Push(send{*m, h})
		q.sendingBytes += m.Size
		if m.Type() != packet.InBandCM {
			q.Sent.Count(m.Size)
		}
	case errors.Is(err, verbs.ErrNotReady):
		m.Drop(drop.LinkDown)
	default:
		m.Drop(drop.QueueFull)
	}
}
