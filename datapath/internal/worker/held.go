package worker

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// TCP doubles its wait at each loss, so after an outage it may be silent for as long again, and if it then meets the next
// trouble, twice that. So a queue holds on to the last segment of each flow that it could not deliver, and sends
// it when it has a connection again. The ACK for that wakes the sender (RFC 3819 §8.2).
const (
	// maxHeld bounds the flows of one queue. Those of all take no more than a heldPart of the free slots.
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
	data bool        // it is more than an ACK
	why  drop.Reason // to count, if it is dropped after all
	copy bool        // of a datagram, which is not counted
}

// segmentOf reports whether m is a whole TCP segment that does no harm if it comes late, and whether it has data.
func segmentOf(m *tx.Message) (ok, data bool) {
	const headerLen, offsetAt, flagsAt, finSynRst = 20, 12, 13, 0x07
	if m.Control {
		return false, false
	}
	ip := m.IP()
	t, ok := ip.Transport()
	if tcp := ip[t.Offset:]; ok && t.Protocol == packet.TCP && !t.Fragment && len(tcp) >= headerLen {
		return tcp[flagsAt]&finSynRst == 0, len(tcp) > 4*int(tcp[offsetAt]>>4)
	}
	return false, false
}

// place returns where m is to be held, which may be just past the last, or -1.
func (q *sendQueue) place(m *tx.Message) (at int, data bool) {
	l := q.peer.link
	ok, data := segmentOf(m)
	if class, _ := q.state(); !ok || q.closed || l.srq == nil || class.DatagramOnly || m.Holds == maxHolds {
		return -1, data
	}
	switch at := slices.IndexFunc(q.held, func(h held) bool { return h.Hash == m.Hash }); {
	case at >= 0 && q.held[at].yieldsTo(m, data):
		return at, data
	case at < 0 && len(q.held) < maxHeld && l.peers.held < l.account.Room()/heldPart:
		return len(q.held), data
	}
	return -1, data
}

// yieldsTo prefers data, and then the newer: its SACK shows the sender all that is missing.
func (h *held) yieldsTo(m *tx.Message, data bool) bool {
	if data != h.data {
		return data
	}
	return !m.Born.Before(h.Born)
}

func (q *sendQueue) put(at int, h held) {
	if at == len(q.held) {
		q.held = append(q.held, h)
		q.peer.link.peers.held++
	} else {
		q.discard(&q.held[at])
		q.held[at] = h
	}
}

func (q *sendQueue) discard(h *held) {
	if h.copy {
		h.Free()
	} else {
		q.peer.counts.Dropped++
		h.Drop(h.why)
	}
}

// giveUp takes a packet that could not be delivered. It need not be held if a later one of its flow is about to leave, but ACKs do not stand in for data.
func (q *sendQueue) giveUp(m tx.Message, why drop.Reason) {
	at, data := q.place(&m)
	if packets, large := q.flows.Waiting(m.Hash); at < 0 || q.conn != nil && (large > 0 || packets > 0 && !data) {
		q.peer.counts.Dropped++
		m.Drop(why)
		return
	}
	q.put(at, held{Message: m, data: data, why: why})
}

// holdCopy takes a packet that is about to leave as a datagram, for a peer that may well be out of reach.
func (q *sendQueue) holdCopy(now time.Time, m *tx.Message) {
	account := q.peer.link.account
	at, data := q.place(m)
	if at < 0 || !account.Available(now) {
		return
	}
	second, _ := account.Copy(now, m.Wire().Data)
	second.State = m.State
	q.put(at, held{Message: second, data: data, copy: true})
}

// release puts all that is held before the packets that wait.
func (q *sendQueue) release(now time.Time) {
	for _, h := range q.held {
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
	q.held = slices.DeleteFunc(q.held, func(h held) bool {
		if !expired(&h) {
			return false
		}
		q.discard(&h)
		q.peer.link.peers.held--
		return true
	})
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
