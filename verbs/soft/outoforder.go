package soft

import (
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

const (
	// maxAhead bounds how far past a gap packets are sent and held.
	maxAhead = 4096
	// maxHeld bounds the packets that all QPs hold together: 16 MiB. Beyond it they go back as plain RC does.
	maxHeld  = 4096
	heldSize = 4096
)

// outOfOrder is a packet that came behind a gap. A responder whose peer is an engine
// holds it, and says so in its ACKs, so that only the gap is sent again. It never
// goes back on that word.
type outOfOrder struct {
	op      roce.Opcode
	size    int
	payload *[heldSize]byte
}

var outOfOrderPool = sync.Pool{New: func() any { return &outOfOrder{payload: new([heldSize]byte)} }}

// hold keeps a packet that is so far ahead of the expected one, if it can.
func (q *rc) hold(ahead int, op roce.Opcode, payload []byte) bool {
	d := q.device
	// The bitmap has to fit a packet.
	if !q.toEngine() || q.refused || ahead >= min(maxAhead, 8*q.mtu) || len(payload) > q.mtu || d.held >= maxHeld-d.unheld {
		return false
	}
	for q.outOfOrder.Len() <= ahead {
		q.outOfOrder.Push(nil)
	}
	if *q.outOfOrder.At(ahead) != nil {
		return false
	}
	e := outOfOrderPool.Get().(*outOfOrder)
	e.op, e.size = op, copy(e.payload[:], payload)
	*q.outOfOrder.At(ahead) = e
	d.held++
	return true
}

// advance moves the held packets one place on, and has Poll take the next if it is there.
func (q *rc) advance() {
	d := q.device
	if e := q.outOfOrder.Pop(); e != nil {
		outOfOrderPool.Put(e)
		d.held--
	}
	if q.state == connected && q.outOfOrder.Len() > 0 && *q.outOfOrder.At(0) != nil {
		d.unblocked = q
	}
}

// release accepts one held packet whose turn has come. Poll takes these as it does
// arrivals, so that the owner can repost buffers between them.
func (d *Device) release(now time.Time) {
	q := d.unblocked
	d.unblocked = nil
	if q.state == connected {
		e := *q.outOfOrder.At(0)
		q.accept(now, e.op, true, e.payload[:e.size])
	}
}

// describeHeld returns a bit for each packet from the expected one on, lowest first, set if it is held.
func (q *rc) describeHeld() []byte {
	q.bitmap = q.bitmap[:0]
	for i := range q.outOfOrder.Len() {
		if i%8 == 0 {
			q.bitmap = append(q.bitmap, 0)
		}
		if *q.outOfOrder.At(i) != nil {
			q.bitmap[i/8] |= 1 << (i % 8)
		}
	}
	return q.bitmap
}
