package soft

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/internal/roce"
	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// send is a message with its PSNs.
type send struct {
	id      uint64
	data    []byte
	first   verbs.PSN
	packets int
}

func (s *send) end() verbs.PSN { return s.first.Add(s.packets) }

// rnrPhase is where a requester stands after an RNR NAK.
type rnrPhase uint8

const (
	flowing rnrPhase = iota
	waiting          // the timer is the RNR timer, and nothing is sent
	probing          // one packet asks again, since all behind a refused one are lost
)

// requester is the sending half of an RC QP. It recovers by going back to the
// first packet not acknowledged. Always unacked <= next <= high <= tail.
type requester struct {
	sends ring.Ring[send]
	depth int

	unacked verbs.PSN // the oldest not acknowledged
	next    verbs.PSN // the next to transmit
	high    verbs.PSN // the first never transmitted
	tail    verbs.PSN // the first of the next message posted
	cursor  int       // index in sends of the message that holds next
	unasked int       // packets transmitted since the last that asked for an ACK
	inTurn  bool      // is in Device.sending

	retries, rnrRetries verbs.Retries // left before the QP fails
	rnr                 rnrPhase
	timer               timer.Timer[*rc]
	window              window
	// beforeTimeout is the window as it was, while a timeout may yet prove false. Otherwise it is zero.
	beforeTimeout window
	clock         ackClock
}

func (q *rc) PostSend(id uint64, b verbs.Buffer) error {
	switch {
	case q.state == created || q.state == closed:
		return verbs.ErrNotReady
	case q.state == failed:
		q.report(verbs.Sent, id, verbs.Flushed)
		return nil
	case q.sends.Len() == q.depth:
		return verbs.ErrQueueFull
	}
	s := send{id: id, data: b.Data, first: q.tail, packets: max(1, (len(b.Data)+q.mtu-1)/q.mtu)}
	q.sends.Push(s)
	q.tail = s.end()
	q.schedule()
	return nil
}

// room returns how many more packets may be in flight.
func (q *rc) room() int {
	switch q.rnr {
	case waiting:
		return 0
	case probing:
		return 1 - q.next.Sub(q.unacked)
	default:
		return q.window.size - q.next.Sub(q.unacked)
	}
}

func (q *rc) canTransmit() bool {
	return q.state == connected && q.cursor < q.sends.Len() && q.room() > 0
}

// schedule gives the QP a turn in Flush, if it can use one.
func (q *rc) schedule() {
	if !q.inTurn && q.canTransmit() {
		q.inTurn = true
		q.device.sending.Push(q)
	}
}

// transmit sends for one turn, and returns its cost in bytes.
func (q *rc) transmit(now time.Time) (cost int) {
	for cost < turnBytes && q.canTransmit() {
		s := q.sends.At(q.cursor)
		index := q.next.Sub(s.first)
		last := index == s.packets-1
		h := q.header(roce.SendOpcode(index == 0, last), q.next)

		// Ask twice a window, so that one ACK is on its way while the rest is sent.
		q.unasked++
		h.AckReq = last || q.room() == 1 || q.unasked >= q.window.size/2
		if h.AckReq {
			q.unasked = 0
		}
		if q.next == q.high {
			q.high = q.high.Add(1)
			if h.AckReq {
				q.clock.sent(now, q.next)
			}
		} else {
			q.device.retransmits++
		}
		q.device.link.Send(q.peer, h, s.data[index*q.mtu:min((index+1)*q.mtu, len(s.data))])

		q.next = q.next.Add(1)
		if last {
			q.cursor++
		}
		cost += q.mtu
	}
	if cost > 0 && !q.timer.Running() {
		q.device.timers.Set(&q.timer, now.Add(q.clock.timeout()))
	}
	return cost
}

// goBack makes the oldest unacknowledged packet the next to transmit.
func (q *rc) goBack() {
	q.next, q.cursor, q.unasked = q.unacked, 0, 0
	q.clock.timing = false // an ACK could now be for either copy
	q.device.timers.Stop(&q.timer)
}
