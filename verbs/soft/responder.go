package soft

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// The ACK of a lone one-packet message waits up to ackDelay for data going the
// same way, most often the reply. Sharing its system call saves both hosts a
// wake-up. It never waits more than a quarter of the connection's ACK timeout.
const ackDelay = time.Millisecond

// responder is the receiving half of an RC QP.
type responder struct {
	expected verbs.PSN
	msn      uint32
	refused  bool // a NAK for expected is out, so later packets are dropped in silence

	outOfOrder ring.Ring[*outOfOrder] // by distance from expected, up to the last that is held
	bitmap     []byte                 // of those, in the last ACK
	load       load

	receiving bool // a message has begun in buffer
	buffer    posted
	filled    int

	ackAt   time.Time // when the ACK that is owed must leave; set while in Device.acking
	ackOwed bool
}

// respond takes one packet of a SEND: sequence first, then opcode and length, then a buffer.
func (q *rc) respond(now time.Time, h *roce.Header, payload []byte) {
	trickles := q.noteArrival(now) && q.receiving && q.toEngine() // so the packet that asks for an ACK may be seconds away
	ahead := h.PSN.Sub(q.expected)
	kept := ahead > 0 && q.hold(ahead, h.Opcode, payload)
	switch {
	case ahead == 0:
		q.accept(now, h.Opcode, h.AckReq || trickles, payload)
	case kept:
		q.oweAck(now)
	default:
		q.device.drops[drop.OutOfSequence]++
		if ahead < 0 || q.outOfOrder.Len() > 0 && !q.refused {
			q.oweAck(now)
		} else if !q.refused {
			q.nak(roce.NakSequence)
		}
	}
}

// accept takes the packet that is next in sequence.
func (q *rc) accept(now time.Time, op roce.Opcode, asks bool, payload []byte) {
	d, starts, ends := q.device, op.Starts(), op.Ends()
	if starts == q.receiving || len(payload) > q.mtu || !ends && len(payload) < q.mtu || !starts && len(payload) == 0 {
		q.invalid()
		return
	}
	if starts {
		q.buffer, q.receiving = d.claim(now, q.srq, len(payload) == 0)
		if !q.receiving {
			d.rnrNaksSent++
			q.nak(roce.RNRNak(q.params.RNRTimer))
			return
		}
		q.filled = 0
	}
	if len(payload) > len(q.buffer.data)-q.filled {
		q.receiving = false
		q.report(verbs.Received, q.buffer.id, verbs.LocalLengthError)
		q.invalid()
		return
	}

	q.filled += copy(q.buffer.data[q.filled:], payload)
	q.expected, q.refused = q.expected.Add(1), false
	d.activeSenders.count(&q.load, len(payload))
	if ends {
		q.receiving = false
		q.msn++
		d.completions.Push(verbs.Completion{Kind: verbs.Received, QPN: q.qpn, ID: q.buffer.id, Len: q.filled})
		d.yield = q.srq.len() == 0
	}
	switch {
	case q.outOfOrder.Len() > 0:
		q.advance()
		q.oweAck(now)
	case starts && ends && !q.ackOwed:
		q.oweAck(now.Add(min(ackDelay, q.params.AckTimeout.Duration()/4)))
	case ends || asks:
		q.oweAck(now)
	}
}

// oweAck has Flush acknowledge, by the given time, all that has come till then.
func (q *rc) oweAck(by time.Time) {
	if q.ackAt.IsZero() {
		q.device.acking = append(q.device.acking, q)
	}
	q.ackAt, q.ackOwed = by, true
}

// sendAck is called by Flush as it takes the QP off Device.acking.
func (q *rc) sendAck(now time.Time) {
	q.ackAt = time.Time{}
	if !q.ackOwed {
		return
	}
	d, s := q.device, roce.Ack
	if senders := max(d.activeSenders.size(now), 1); (senders > 1 || d.lostBurst > 0) && q.toEngine() {
		s = roce.AckWithCredits(packetsIn((d.port.Burst-d.lostBurst)/senders, q.mtu))
	}
	bundled := q.answer(s, q.expected.Add(-1), q.describeHeld())
	if bundled && d.lastSent != nil {
		d.lastSent.bundled = true // it may have been alone until now
	}
}

func (q *rc) nak(s roce.Syndrome) {
	q.refused = true
	q.answer(s, q.expected, nil)
}

// answer sends an ACK or a NAK, either of which covers all packets that have been accepted.
func (q *rc) answer(s roce.Syndrome, psn verbs.PSN, bitmap []byte) (bundled bool) {
	q.ackOwed = false
	h := q.header(roce.Acknowledge, psn)
	h.Syndrome, h.MSN = s, q.msn
	q.ecn.answer(h)
	return q.device.link.Send(q.peer, h, bitmap)
}

// invalid ends a connection whose peer broke the protocol.
func (q *rc) invalid() {
	q.device.drops[drop.Malformed]++
	q.nak(roce.NakInvalidRequest)
	q.fail(verbs.Flushed)
	q.report(verbs.Failed, 0, verbs.Success)
}
