package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/fq"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// TCP slows down when it loses a packet, and other senders only when their socket is full. So before
// a queue would drop theirs, the worker stops reading. The TAP's queue fills, then its qdisc, and the sender blocks.
// That holds up all who use the TAP's queue, so it is done only for a flood that has it alone, and only while its peer takes packets.
const (
	// A flow pushes back once it has pushLength packets waiting, or they wait pushAfter. That is well before it would lose any.
	pushLength = 2 * tx.MaxPacked
	pushAfter  = fq.StandingDelay / 4
	// aloneFor is how long no frame must have been for another peer.
	aloneFor = time.Second
	// More TCP segments than straySegments, in the middle of a flood, are of a flow that it would hold up.
	straySegments = 3
	// A queue may hold the TAP up for holdPerPacket for each packet that it sends, and can save up maxHold.
	holdPerPacket = time.Millisecond
	maxHold       = 200 * time.Millisecond
)

// pressure is a link's pushing back.
type pressure struct {
	by    *sendQueue // for which it is not reading, or nil
	since time.Time

	last     *peer // that a frame was for
	sharedAt time.Time
	neededAt time.Time // when a flow last called for it
	segments int       // of TCP, since the flood began
}

// note takes a packet from the TAP.
func (p *pressure) note(now time.Time, to *peer, ip packet.IP) {
	if now.Sub(p.neededAt) >= aloneFor {
		p.segments = 0
	} else if ip.Protocol() == packet.TCP {
		p.segments++
		if p.segments > straySegments {
			p.sharedAt = now
		}
	}
	if p.last != to && p.last != nil {
		p.sharedAt = now
	}
	p.last = to
}

// consider takes a packet that finds its queue long.
func (p *pressure) consider(now time.Time, q *sendQueue, m *tx.Message) {
	if m.Control || m.IP().Protocol() == packet.TCP {
		return
	}
	p.neededAt = now
	// A connection that is being made counts as taking packets, unless the last ones failed.
	class, _ := q.state()
	if p.by == nil && q.peer.link.settings.Backpressure && q.heldUp < maxHold && q.peer == p.last && now.Sub(p.sharedAt) >= aloneFor && q.peer.Resolved() && !class.Failing() {
		p.by, p.since = q, now
	}
}

// release lets the link read again.
func (p *pressure) release(now time.Time) {
	p.by.heldUp += now.Sub(p.since)
	p.by = nil
}

func (p *pressure) deadline() time.Time {
	if p.by == nil {
		return time.Time{}
	}
	return p.since.Add(maxHold - p.by.heldUp)
}

func (p *pressure) turn(now time.Time) {
	if loop.Due(p.deadline(), now) {
		p.release(now)
	}
}
