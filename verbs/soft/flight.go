package soft

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"
)

// reorderPackets may overtake a packet before it is taken for lost (RFC 9002 §6.1).
const reorderPackets = 3

// packetState is what a requester believes of a packet that is not acknowledged yet.
type packetState uint8

const (
	outstanding packetState = iota
	lost                    // and so to be sent again
	held                    // by the responder, behind a gap
	packetStates
)

// transmission is the last time that a packet was sent.
type transmission struct {
	at      time.Duration // on the QP's clock
	serial  uint64        // counts the QP's transmissions
	size    uint16        // of the payload
	state   packetState
	resent  bool
	bundled bool // it left in a segmented send, and not as its first packet
	trial   bool // that was to see whether such sends work again
	behind  bool // others of the QP were ahead of it, and could have filled a queue
}

func (t *transmission) after(other *transmission) int { return int(t.serial - other.serial) }

// flight has an entry for each packet from the oldest not acknowledged to the newest sent.
type flight struct {
	ring.Ring[transmission]
	count     [packetStates]int
	firstLost int // none before this one is lost
	serial    uint64
	newest    transmission // of all that are known to have arrived
}

// sent enters a transmission of packet i, which is at most one past the last.
func (f *flight) sent(i int, at time.Duration, size int) *transmission {
	f.serial++
	t := transmission{at: at, serial: f.serial, size: uint16(size), resent: i < f.Len(), behind: f.count[outstanding] > 2}
	if t.resent {
		f.count[f.At(i).state]--
		*f.At(i) = t
	} else {
		f.Push(t)
	}
	f.count[outstanding]++
	return f.At(i)
}

func (f *flight) mark(i int, as packetState) {
	t := f.At(i)
	f.count[t.state]--
	f.count[as]++
	t.state = as
	if as == lost {
		f.firstLost = min(f.firstLost, i)
	}
}

// retire forgets the oldest packet.
func (f *flight) retire() {
	f.count[f.Pop().state]--
	f.firstLost = max(0, f.firstLost-1)
}

// next returns the packet to send: the oldest that is lost, or else a new one.
func (f *flight) next() int {
	if f.count[lost] == 0 {
		return f.Len()
	}
	for f.At(f.firstLost).state != lost {
		f.firstLost++
	}
	return f.firstLost
}

// lastFlying returns the highest packet that is on its way, or 0.
func (f *flight) lastFlying() int {
	i := f.Len() - 1
	for i > 0 && f.At(i).state != outstanding {
		i--
	}
	return i
}

// overtaken reports whether t, which has not arrived, should have by now: a later
// transmission has, and it is either much later or t was sent before overdue.
func (f *flight) overtaken(t *transmission, overdue time.Duration) bool {
	by := f.newest.after(t)
	return t.state == outstanding && (by >= reorderPackets || by > 0 && t.at <= overdue)
}
