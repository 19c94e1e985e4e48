// Package ud drives a port's datagram QPs, all of which belong to its first worker.
// A [QP] sends and receives, [Handles] gives it address handles, a [Binding] keeps its
// keys and groups, and [Routes] holds datagrams until their path is known.
package ud

import (
	"errors"
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// SendDepth is that of an interface's QP.
	SendDepth = 1024
	// RecvDepth is too. Nothing slows the sender of a datagram, so it is all that a card can take
	// while the worker has no CPU: 4 MiB at InfiniBand's usual MTU.
	RecvDepth = 2048
	// BufferSize takes the largest datagram of any port, whatever ours sends.
	BufferSize = verbs.GRHLen + 4096

	// A MAD that ends a connection waits while finalBurst sends are under way.
	finalBurst = 64
	// MaxFinals of those may wait, which is one for every connection of a port. Other MADs are dropped from maxMADs on.
	MaxFinals = 1 << 18
	maxMADs   = 1 << 15
)

// Destination is where a datagram goes.
type Destination struct {
	Path verbs.Path
	QPN  verbs.QPN
	QKey verbs.QKey
	// Alone and ECN are those of [verbs.Destination].
	Alone bool
	ECN   verbs.ECN
}

// Config describes a [QP].
type Config struct {
	QP      verbs.UD
	Buffers verbs.Buffer
	Depth   int // how many buffers that is
	// SendDepth is what the QP was made with.
	SendDepth int
	Handles   *Handles
	Account   *tx.Account
	Receive   func(now time.Time, from verbs.Source, payload []byte)
	// Failed is told that the QP is in an error state, and has been stopped.
	Failed func(now time.Time, err error)
}

// QP is a UD QP, an interface's or a share of QP 1, with its receive buffers. It starts out stopped.
type QP struct {
	Config
	Sent tx.Volume

	ownsQueue bool // unlike a share of QP 1
	running   bool
	idle      int // receive buffers that have come back since it stopped
	waiting   int // sends that wait for their address handle
	finals    ring.Ring[final]
	sendQueue
}

type final struct {
	wire []byte
	to   Destination
}

// NewQP returns a QP that holds all its buffers.
func NewQP(c Config) *QP { return &QP{Config: c, idle: c.Depth} }

// Start posts the receive buffers, and lets sends pass.
func (q *QP) Start(now time.Time) {
	q.running, q.idle = true, 0
	for id := range uint64(q.Depth) {
		q.repost(now, id)
	}
}

// drained reports whether a stopped QP has given back all that it held.
func (q *QP) drained() bool { return q.idle == q.Depth && q.sending.Len() == 0 }

// Unsent counts the datagrams that have not left.
func (q *QP) Unsent() int { return q.finals.Len() + q.waiting + q.queued.Len() + q.sending.Len() }

// Close ends the QP, unless a send still waits for its address handle. A Closed event follows.
func (q *QP) Close() bool {
	q.running, q.finals = false, ring.Ring[final]{}
	q.dropQueued()
	if q.waiting == 0 {
		q.QP.Close()
	}
	return q.waiting == 0
}

func (q *QP) buffer(id uint64) verbs.Buffer {
	size := len(q.Buffers.Data) / q.Depth
	return q.Buffers.Slice(int(id)*size, int(id+1)*size)
}

func (q *QP) repost(now time.Time, id uint64) {
	if q.running {
		err := q.QP.PostRecv(id, q.buffer(id))
		if err == nil {
			return
		}
		q.fail(now, err)
	}
	q.idle++
}

// Send takes m, and sends it as soon as there is an address handle for its path: in pieces, unless it is Whole.
func (q *QP) Send(now time.Time, m tx.Message, to Destination) {
	q.Handles.send(now, datagram{m, q, to})
	q.pump(now)
}

// SendMAD sends a copy of wire. One that is final ends a connection. Those can come in
// thousands and are not repeated, so they wait until there is room. Others wait only for a buffer.
func (q *QP) SendMAD(now time.Time, wire []byte, to Destination, isFinal bool) {
	switch {
	case !isFinal && q.Account.Available(now):
		if m, ok := q.Account.Copy(now, wire); ok {
			q.Send(now, m, to)
		}
	case q.finals.Len() == MaxFinals, !isFinal && q.finals.Len() >= maxMADs:
		q.Account.Drops[drop.QueueFull]++
	default:
		q.finals.Push(final{wire, to})
		q.Turn(now)
	}
}

// Turn sends what has waited for room, if there is some now.
func (q *QP) Turn(now time.Time) {
	q.pump(now)
	for q.finals.Len() > 0 && q.waiting+q.queued.Len()+q.sending.Len() < finalBurst && q.Handles.hasRoom() && q.Account.Available(now) {
		f := q.finals.Pop()
		q.SendMAD(now, f.wire, f.to, false)
	}
}

// Complete takes one of the QP's completions or events.
func (q *QP) Complete(now time.Time, c *verbs.Completion) {
	switch c.Kind {
	case verbs.Sent:
		s := q.sending.Pop()
		s.handle.sending--
		q.sendingBytes -= s.Size
		if c.Status == verbs.Success {
			s.Free()
			return
		}
		s.Drop(drop.SendFailed)
		if q.ownsQueue { // which has stopped
			q.fail(now, fmt.Errorf("a send ended with %v", c.Status))
		}
	case verbs.Received:
		switch c.Status {
		case verbs.Success:
			q.Receive(now, c.From, q.buffer(c.ID).Data[verbs.GRHLen:][:c.Len])
		case verbs.Flushed:
			q.fail(now, fmt.Errorf("a receive ended with %v", c.Status))
		default:
			q.Account.Drops[drop.Malformed]++
		}
		q.repost(now, c.ID)
	default:
		q.fail(now, errors.New("the QP entered the error state"))
	}
}

// fail acts on a sign that the QP is in an error state, as is expected of a stopped one.
func (q *QP) fail(now time.Time, err error) {
	if q.running {
		q.running = false
		q.Failed(now, err)
	}
}
