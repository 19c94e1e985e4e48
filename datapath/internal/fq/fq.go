// Package fq queues packets by flow, in the way of FQ-CoDel (RFC 8290). A sparse flow, one with no
// more than a few small packets waiting, goes first. The others take turns, byte for byte, and one
// whose queue stands loses packets until its sender slows down. One flow's packets stay in order.
package fq

import (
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

	// A queue stands when each packet has waited StandingDelay, for standingFor. Both
	// are long, so that neither a full queue on a fast path nor a stalled receiver counts.
	StandingDelay = 100 * time.Millisecond
	standingFor   = 500 * time.Millisecond
)

// Store is the memory of one worker's queues. An empty queue has none of it, so the send pool bounds it. The zero value is ready.
type Store struct {
	nodes  *node
	tables *table
}

type node struct {
	tx.Message
	next *node
}

type table struct {
	flows        [buckets]flow
	sparse, bulk list
	next         *table
}

// flow is in one of its table's lists for as long as it has packets.
type flow struct {
	head, tail *node
	next       *flow
	len        int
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

// flowOf leaves out the bits of a hash that have picked its class.
func (t *table) flowOf(hash uint32) *flow { return &t.flows[hash/verbs.MaxQueues%buckets] }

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
	n, f := s.nodes, q.table.flowOf(m.Hash)
	s.nodes = n.next
	*n = node{Message: m}
	if f.len == 0 {
		*f = flow{head: n, deficit: quantum}
		q.table.sparse.push(f)
	} else {
		f.tail.next = n
	}
	f.tail = n
	f.len++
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
	q.len--
	return m
}

// Shed makes room for a packet of a flow by dropping the oldest of a flow that has more waiting, and reports whether there was one.
func (q *Queue) Shed(hash uint32) bool {
	if q.len == 0 {
		return false
	}
	own := q.table.flowOf(hash)
	if 2*own.len >= q.len {
		return false
	}
	longest := own
	for n := range q.table.flows {
		if f := &q.table.flows[n]; f.len > longest.len {
			longest = f
		}
	}
	if longest.len <= own.len+1 {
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
	case !now.Before(f.dropAt):
		f.drops++
		f.dropAt = now.Add(time.Duration(float64(standingFor) / math.Sqrt(float64(1+f.drops))))
		return true
	}
	return false
}
