package worker

import (
	"math"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// Up to maxPassing packets of up to passSize bytes may wait ahead of a queue.
	maxPassing  = 8
	passSize    = 2048
	flowBuckets = 128

	// A queue stands when each packet has waited standingDelay, for standingFor. Both
	// are long, so that neither a full queue on a fast path nor a stalled receiver counts.
	standingDelay = 100 * time.Millisecond
	standingFor   = 500 * time.Millisecond
)

// backlog keeps a slow path's queue from delaying everything, in the way of
// FQ-CoDel (RFC 8290): a flow with nothing waiting passes the others, and a queue
// that stands loses packets until their senders slow down.
type backlog struct {
	pushed uint32               // packets that have had to wait
	last   *[flowBuckets]uint32 // the number of each flow's last one

	dropAt time.Time // zero unless the last packet waited long
	drops  int
}

// flowKey adds the protocol to a flow's hash, above the bits that pick its class. So a ping is no part of a tunnel or of a flood of fragments.
func flowKey(ip packet.IP) uint32 { return ip.FlowHash() + uint32(ip.Protocol())*verbs.MaxQueues }

// bucket leaves out the bits of a flow's hash that have picked its class.
func bucket(hash uint32) uint32 { return hash / verbs.MaxQueues % flowBuckets }

// noteWaiting records that a packet of a flow is at the back of the queue.
func (b *backlog) noteWaiting(hash uint32) {
	if b.last == nil {
		b.last = new([flowBuckets]uint32)
	}
	b.pushed++
	b.last[bucket(hash)] = b.pushed
}

// isWaiting reports whether a flow may have a packet in a queue of that length.
func (b *backlog) isWaiting(hash uint32, length int) bool {
	return b.last == nil || b.pushed-b.last[bucket(hash)] < uint32(length)
}

// standing takes note of a packet that has left the queue, and reports whether the next is to be dropped.
func (b *backlog) standing(now time.Time, waited time.Duration) bool {
	switch {
	case waited < standingDelay:
		b.dropAt, b.drops = time.Time{}, 0
	case b.dropAt.IsZero():
		b.dropAt = now.Add(standingFor)
	case !now.Before(b.dropAt):
		b.drops++
		b.dropAt = now.Add(time.Duration(float64(standingFor) / math.Sqrt(float64(1+b.drops))))
		return true
	}
	return false
}
