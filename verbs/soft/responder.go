package soft

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/roce"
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

	receiving bool // a message has begun in buffer
	buffer    posted
	filled    int

	ackAt   time.Time // when the ACK that is owed must leave; set while in Device.acking
	ackOwed bool
}

// respond takes one packet of a SEND: sequence first, then opcode and length, then a buffer.
func (q *rc) respond(now time.Time, h *roce.Header, payload []byte) {
	d := q.device
	if ahead := h.PSN.Sub(q.expected); ahead != 0 {
		d.drops[drop.OutOfSequence]++
		if ahead < 0 {
			q.oweAck(now)
		} else if !q.refused {
			q.nak(roce.NakSequence)
		}
		return
	}

	starts, ends := h.Opcode.Starts(), h.Opcode.Ends()
	if starts == q.receiving || len(payload) > q.mtu || !ends && len(payload) < q.mtu || !starts && len(payload) == 0 {
		q.invalid()
		return
	}
	if starts {
		if q.buffer, q.receiving = d.claim(now, q.srq, len(payload) == 0); !q.receiving {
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
	if ends {
		q.receiving = false
		q.msn++
		d.completions.Push(verbs.Completion{Kind: verbs.Received, QPN: q.qpn, ID: q.buffer.id, Len: q.filled})
		d.yield = q.srq.len() == 0
	}
	switch {
	case starts && ends && !q.ackOwed:
		q.oweAck(now.Add(min(ackDelay, q.params.AckTimeout.Duration()/4)))
	case ends || h.AckReq:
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
func (q *rc) sendAck() {
	q.ackAt = time.Time{}
	if q.ackOwed {
		q.answer(roce.Ack, q.expected.Add(-1))
	}
}

func (q *rc) nak(s roce.Syndrome) {
	q.refused = true
	q.answer(s, q.expected)
}

// answer sends an ACK or a NAK, either of which covers all packets that have been accepted.
func (q *rc) answer(s roce.Syndrome, psn verbs.PSN) {
	q.ackOwed = false
	h := q.header(roce.Acknowledge, psn)
	h.Syndrome, h.MSN = s, q.msn
	q.device.link.Send(q.peer, h, nil)
}

// invalid ends a connection whose peer broke the protocol.
func (q *rc) invalid() {
	q.device.drops[drop.Malformed]++
	q.nak(roce.NakInvalidRequest)
	q.fail(verbs.Flushed)
	q.report(verbs.Failed, 0, verbs.Success)
}
