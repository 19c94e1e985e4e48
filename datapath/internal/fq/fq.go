// Package fq queues packets by flow, in the way of FQ-CoDel (RFC 8290). A sparse flow, one with no
// more than a few small packets waiting, goes first. The others take turns, byte for byte, and one
// whose queue stands loses packets until its sender slows down. One flow's packets stay in order.
package fq

import (
	"cmp"
	"math"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	buckets = 64
	// quantum is the bytes of one turn. A flow is sparse for its first, while its packets are no longer than sparseSize.
	quantum    = 8192
	sparseSize = 2048
	// ackSize is the most that TCP's headers take.
	ackSize = 100

	// StandingDelay is how long each packet must have waited, for standingFor, for its queue to stand. Both
	// are long, so that neither a full queue on a fast path nor a stalled receiver counts.
	StandingDelay = 100 * time.Millisecond
	standingFor   = 500 * time.Millisecond
)

// Store is the memory of one worker's queues. An empty queue has none of it, so the send pool bounds it. The zero value is ready.
type Store struct {
	nodes  *node
	flows  *flow
	tables *table
}

type node struct {
	tx.Message
	large bool // than an ACK, when it was pushed
	next  *node
}

type table struct {
	buckets      [buckets]*flow
	sparse, bulk list
	next         *table
}

// flow is in its table, and in one of its lists, for as long as it has packets.
type flow struct {
	head, tail *node
	next       *flow // in its list
	collides   *flow // the next in its bucket
	hash       uint32
	len, large int
	deficit    int

	dropAt time.Time // zero unless the last packet waited long
	drops  int
}

type list struct{ head, tail *flow }

func (l *list) push(f *flow) {
	f.next = nil
	if l.head == nil {
		l.head = f
	} else {
		l.tail.next = f
	}
	l.tail = f
}

func (l *list) pop() *flow {
	f := l.head
	l.head = f.next
	return f
}

// Queue is the packets that wait for one connection.
type Queue struct {
	store *Store
	table *table // nil while it is empty
	len   int
}

// NewQueue returns an empty queue.
func (s *Store) NewQueue() Queue { return Queue{store: s} }

// Len returns the number of packets.
func (q *Queue) Len() int { return q.len }

// find returns the pointer to a flow, which is nil if there is none. It leaves out the bits of the hash that have picked the class.
func (t *table) find(hash uint32) **flow {
	at := &t.buckets[hash/verbs.MaxQueues%buckets]
	for *at != nil && (*at).hash != hash {
		at = &(*at).collides
	}
	return at
}

// Push adds m behind the packets of its flow, and returns how many that then has, and how long its first has waited.
func (q *Queue) Push(m tx.Message) (length int, waited time.Duration) {
	s := q.store
	if q.table == nil {
		if s.tables == nil {
			s.tables = new(table)
		}
		q.table, s.tables = s.tables, s.tables.next
	}
	if s.nodes == nil {
		s.nodes = new(node)
	}
	n, at := s.nodes, q.table.find(m.Hash)
	s.nodes = n.next
	*n = node{Message: m, large: m.Size > ackSize}
	f := *at
	if f == nil {
		if s.flows == nil {
			s.flows = new(flow)
		}
		f, s.flows = s.flows, s.flows.next
		*f, *at = flow{hash: m.Hash, head: n, deficit: quantum}, f
		q.table.sparse.push(f)
	} else {
		f.tail.next = n
	}
	f.tail = n
	f.len++
	if n.large {
		f.large++
	}
	q.len++
	return f.len, m.Born.Sub(f.head.Born)
}

// Peek returns the packet that is to leave next, and whether its flow is sparse. The queue must not be empty.
func (q *Queue) Peek() (m *tx.Message, sparse bool) {
	t := q.table
	for f := t.sparse.head; f != nil; f = t.sparse.head {
		if f.deficit > 0 && f.head.Size <= sparseSize {
			return &f.head.Message, true
		}
		t.bulk.push(t.sparse.pop())
	}
	for t.bulk.head.deficit <= 0 {
		t.bulk.head.deficit += quantum
		t.bulk.push(t.bulk.pop())
	}
	return &t.bulk.head.head.Message, false
}

// Pop removes the packet that Peek returns. If its flow's queue stands at now, the next may be dropped. The zero time drops none.
// Nor is one dropped that has only ACKs behind it, since no later segment would show TCP the loss, nor is a retransmission.
func (q *Queue) Pop(now time.Time) tx.Message {
	from := &q.table.bulk
	if _, sparse := q.Peek(); sparse {
		from = &q.table.sparse
	}
	f := from.head
	m := q.take(f)
	f.deficit -= m.Size
	if f.len > 0 && f.stands(now, now.Sub(m.Born)) {
		q.take(f).Drop(drop.Expired)
	}
	if f.len == 0 {
		from.pop()
		*q.table.find(f.hash), f.next, q.store.flows = f.collides, q.store.flows, f
	}
	if q.len == 0 {
		q.table.next, q.store.tables, q.table = q.store.tables, q.table, nil
	}
	return m
}

func (q *Queue) take(f *flow) tx.Message {
	n := f.head
	m := n.Message
	f.head, n.next, q.store.nodes = n.next, q.store.nodes, n
	f.len--
	if n.large {
		f.large--
	}
	q.len--
	return m
}

// Waiting returns how many packets a flow has, and how many of those are larger than an ACK.
func (q *Queue) Waiting(hash uint32) (packets, large int) {
	if q.len == 0 {
		return 0, 0
	}
	if f := *q.table.find(hash); f != nil {
		return f.len, f.large
	}
	return 0, 0
}

// Shed drops the oldest packet of the longest flow, if that leaves it longer than so many, and reports whether it did.
func (q *Queue) Shed(than int) bool {
	if q.len <= than+1 {
		return false
	}
	longest := cmp.Or(q.table.bulk.head, q.table.sparse.head)
	for _, f := range [...]*flow{q.table.bulk.head, q.table.sparse.head} {
		for ; f != nil; f = f.next {
			if f.len > longest.len {
				longest = f
			}
		}
	}
	if longest.len <= than+1 {
		return false
	}
	q.take(longest).Drop(drop.QueueFull)
	return true
}

// stands takes note of a packet that has left the flow, and reports whether the next is to be dropped.
func (f *flow) stands(now time.Time, waited time.Duration) bool {
	switch {
	case waited < StandingDelay:
		f.dropAt, f.drops = time.Time{}, 0
	case f.dropAt.IsZero():
		f.dropAt = now.Add(standingFor)
	case !now.Before(f.dropAt) && (!f.head.large || f.large > 1) && !f.head.Retransmission:
		f.drops++
		f.dropAt = now.Add(time.Duration(float64(standingFor) / math.Sqrt(float64(1+f.drops))))
		return true
	}
	return false
}
