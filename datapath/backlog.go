package datapath

import (
	"hash/crc32"
	"math"
	"time"

	"github.com/ipoibd/ipoibd/internal/packet"
)

const (
	// Up to mostPassing packets of up to passSize bytes may wait ahead of a peer's queue.
	mostPassing = 8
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

// flowOf hashes a packet's addresses, its protocol and its ports.
func (p *peer) flowOf(m message) uint32 {
	ip := packet.IP(p.ifc.port.body(m.slot)[:m.size])
	addresses := ip[12:20]
	if !ip.Is4() {
		addresses = ip[8:packet.IPv6HeaderLen]
	}
	sum := crc32.ChecksumIEEE(addresses)
	// The fragments of a packet stay together, since only the first has ports.
	if t, ok := ip.Transport(); ok && !t.Fragment {
		sum += uint32(t.Protocol)
		if (t.Protocol == packet.TCP || t.Protocol == packet.UDP) && t.Offset+4 <= len(ip) {
			sum = crc32.Update(sum, crc32.IEEETable, ip[t.Offset:][:4])
		}
	}
	return sum % flowBuckets
}

// noteWaiting records that m is at the back of the queue.
func (p *peer) noteWaiting(m message) {
	b := &p.backlog
	if b.last == nil {
		b.last = new([flowBuckets]uint32)
	}
	if b.pushed++; !m.control {
		b.last[p.flowOf(m)] = b.pushed
	}
}

// mayPass reports whether m can go ahead of the queue, and yet behind all of its own flow.
func (p *peer) mayPass(m message) bool {
	b := &p.backlog
	return p.queue.Len() > 0 && m.size <= passSize && !m.control && p.urgent.Len() < mostPassing &&
		!p.gated && p.out != nil && p.out.ready && b.pushed-b.last[p.flowOf(m)] >= uint32(p.queue.Len())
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
