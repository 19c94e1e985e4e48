package worker

import (
	"cmp"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
)

// TCP doubles its wait at each loss, so after an outage it may be silent for as long again, and if it then meets the next
// trouble, twice that. So a queue holds on to two segments of each flow that it could not deliver, and sends them when it has
// a connection again (RFC 3819 §8.2). The SACK for the newest shows the sender all that is missing. The first in sequence is
// for a sender that has sent it again meanwhile, to a link without carrier, and would now wait for that copy.
const (
	// maxHeld bounds the segments of one queue. Those of all take no more than a heldPart of the free slots.
	maxHeld  = 64
	heldPart = 8
	// holdFor is about how long the host goes on giving us packets for a neighbour that does not answer.
	holdFor = 30 * time.Second
	// maxHolds keeps a packet that kills QPs from doing so for ever.
	maxHolds = 8
)

// held is a segment that waits for a connection, and holds up no other.
type held struct {
	tx.Message
	segment
	why  drop.Reason // to count, if it is dropped after all
	copy bool        // of a packet that is counted elsewhere
}

// supersedes prefers data, and then the newer. All that one turn has read is born at once.
func (h *held) supersedes(other *held) bool {
	if h.data() != other.data() {
		return h.data()
	}
	return cmp.Or(h.Born.Compare(other.Born), h.minus(other.segment)) >= 0
}

// precedes prefers a retransmission, since what is before that has probably arrived, and then the data that is first in sequence.
func (h *held) precedes(other *held) bool {
	switch {
	case h.Retransmission != other.Retransmission:
		return h.Retransmission
	case h.data() && other.data() && h.seq != other.seq:
		return h.minus(other.segment) < 0
	}
	return h.supersedes(other)
}

// mayHold reports whether m is of a kind to be held.
func (q *sendQueue) mayHold(m *tx.Message) (segment, bool) {
	s, ok := segmentOf(m)
	class, _ := q.state()
	return s, ok && !q.closed && q.peer.link.srq != nil && !class.DatagramOnly && m.Holds < maxHolds
}

// hold keeps the newest and the first in sequence, of h and those of its flow. A flow's second is held only within half of the bounds.
func (q *sendQueue) hold(h held) {
	l := q.peer.link
	all := append(q.takeHeld(make([]held, 0, 3), func(other *held) bool { return other.Hash == h.Hash }), h)
	first, newest := 0, 0
	for n := range all {
		if all[n].precedes(&all[first]) {
			first = n
		}
		if all[n].supersedes(&all[newest]) {
			newest = n
		}
	}
	within := func(part int) bool {
		return len(q.held) < maxHeld/part && l.peers.held < l.account.Room()/heldPart/part
	}
	one, two := len(all) > 1 || within(1), within(2)
	for n := range all {
		if n == newest && one || n == first && two {
			q.held = append(q.held, all[n])
			l.peers.held++
		} else {
			q.discard(&all[n])
		}
	}
}

// takeHeld removes the segments that match, and appends them to taken.
func (q *sendQueue) takeHeld(taken []held, match func(*held) bool) []held {
	for at := 0; at < len(q.held); at++ {
		if match(&q.held[at]) {
			taken = append(taken, q.held[at])
			q.held = slices.Delete(q.held, at, at+1)
			q.peer.link.peers.held--
			at--
		}
	}
	return taken
}

func (q *sendQueue) discard(h *held) {
	if h.copy {
		h.Free()
	} else {
		q.peer.counts.Dropped++
		h.Drop(h.why)
	}
}

// giveUp takes a packet that could not be delivered. It need not be held if a later one of its flow is about
// to leave, but ACKs do not stand in for data, and nothing does for a retransmission.
func (q *sendQueue) giveUp(m tx.Message, why drop.Reason) {
	s, ok := q.mayHold(&m)
	if packets, large := q.flows.Waiting(m.Hash); !ok || q.conn != nil && !m.Retransmission && (large > 0 || packets > 0 && !s.data()) {
		q.peer.counts.Dropped++
		m.Drop(why)
		return
	}
	q.hold(held{Message: m, segment: s, why: why})
}

// holdCopy takes a packet that may well not arrive, such as a datagram for a peer that is out of reach.
func (q *sendQueue) holdCopy(now time.Time, m *tx.Message) {
	account := q.peer.link.account
	s, ok := q.mayHold(m)
	if !ok || !account.Available(now) {
		return
	}
	second, _ := account.Copy(now, m.Wire().Data)
	second.State = m.State
	q.hold(held{Message: second, segment: s, copy: true})
}

// release puts all that is held before the packets that wait.
func (q *sendQueue) release(now time.Time) {
	for _, h := range slices.Backward(q.held) {
		q.urgent.PushFront(h.revive(now))
	}
	q.peer.link.peers.held -= len(q.held)
	q.held = nil
}

func (h held) revive(now time.Time) tx.Message {
	h.Born, h.Resent = now, false
	h.Holds++
	return h.Message
}

func (q *sendQueue) dropHeld(expired func(*held) bool) {
	for _, h := range q.takeHeld(nil, expired) {
		q.discard(&h)
	}
}

// expireHeld drops what has been held in vain, and returns when to look at the rest again, or the zero time.
func (q *sendQueue) expireHeld(now time.Time) time.Time {
	class, _ := q.state()
	q.dropHeld(func(h *held) bool { return class.DatagramOnly || now.Sub(h.Born) >= holdFor })
	if len(q.held) == 0 {
		return time.Time{}
	}
	return slices.MinFunc(q.held, func(a, b held) int { return a.Born.Compare(b.Born) }).Born.Add(holdFor)
}
