package soft

import (
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

const (
	// mostAhead bounds how far past a gap packets are sent and held.
	mostAhead = 4096
	// mostHeld bounds the packets that all QPs hold together: 16 MiB. Beyond it they go back as plain RC does.
	mostHeld = 4096
)

// early is a packet that came behind a gap. A responder whose peer is an engine
// holds it, and says so in its ACKs, so that only the gap is sent again. It never
// goes back on that word.
type early struct {
	op      roce.Opcode
	size    int
	payload *[4096]byte
}

var earlyPool = sync.Pool{New: func() any { return &early{payload: new([4096]byte)} }}

// hold keeps a packet that is so far ahead of the expected one, if it can.
func (q *rc) hold(ahead int, op roce.Opcode, payload []byte) bool {
	d := q.device
	// The bitmap has to fit a packet.
	if !q.toEngine() || q.refused || ahead >= min(mostAhead, 8*q.mtu) || len(payload) > q.mtu || d.held == mostHeld {
		return false
	}
	for q.early.Len() <= ahead {
		q.early.Push(nil)
	}
	if *q.early.At(ahead) != nil {
		return false
	}
	e := earlyPool.Get().(*early)
	e.op, e.size = op, copy(e.payload[:], payload)
	*q.early.At(ahead) = e
	d.held++
	return true
}

// advance moves the held packets one place on, and has Poll take the next if it is there.
func (q *rc) advance() {
	d := q.device
	if e := q.early.Pop(); e != nil {
		earlyPool.Put(e)
		d.held--
	}
	if q.state == connected && q.early.Len() > 0 && *q.early.At(0) != nil {
		d.unblocked = q
	}
}

// release accepts one held packet whose turn has come. Poll takes these as it does
// arrivals, so that the owner can repost buffers between them.
func (d *Device) release(now time.Time) {
	q := d.unblocked
	d.unblocked = nil
	if q.state == connected {
		e := *q.early.At(0)
		q.accept(now, e.op, true, e.payload[:e.size])
	}
}

// describeHeld returns a bit for each packet from the expected one on, lowest first, set if it is held.
func (q *rc) describeHeld() []byte {
	q.bitmap = q.bitmap[:0]
	for i := range q.early.Len() {
		if i%8 == 0 {
			q.bitmap = append(q.bitmap, 0)
		}
		if *q.early.At(i) != nil {
			q.bitmap[i/8] |= 1 << (i % 8)
		}
	}
	return q.bitmap
}
