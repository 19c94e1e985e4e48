package neigh

import (
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// On Ethernet, a packet for an address where nobody is waits 3 s for the kernel's ARP
	// and holds part of the socket's memory, which all peers share. So unconfirmed hosts get
	// a burst of answerBurst answers, and then one every answerEvery.
	answerBurst = 4096
	answerEvery = time.Millisecond
	// A host that is confirmed gives back what it can have taken, so many real peers can come at once.
	answerRefund = 2
	// ARP and NDP cost far more to pass to the host than to drop, and connection
	// management would wait behind a flood of them. So unconfirmed hosts are heard at this rate.
	questionBurst = MaxPeers
	questionEvery = 250 * time.Microsecond
)

// Limits bounds what the hosts that are not confirmed can cost a port. No flood of
// requests or of ARP takes the place of a peer that is.
type Limits struct {
	ethernet  bool
	confirmed map[verbs.GID]int // how many peers of each port are

	answers, questions bucket
}

// NewLimits returns the limits of a port.
func NewLimits(link verbs.LinkLayer) *Limits {
	return &Limits{ethernet: link == verbs.Ethernet, confirmed: map[verbs.GID]int{}}
}

// bucket is a token bucket.
type bucket struct {
	fullAt time.Time // when the whole burst is to be had again
}

func (b *bucket) take(now time.Time, burst int, every time.Duration) bool {
	owed := max(b.fullAt.Sub(now), 0)
	if owed >= time.Duration(burst)*every {
		return false
	}
	b.fullAt = now.Add(owed + every)
	return true
}

// Confirmed reports whether a peer on that port is.
func (l *Limits) Confirmed(gid verbs.GID) bool { return l.confirmed[gid] > 0 }

// MayAnswer reports whether a MAD, ARP or NDP may be sent to a port now.
func (l *Limits) MayAnswer(now time.Time, to verbs.GID) bool {
	return !l.ethernet || l.Confirmed(to) || l.answers.take(now, answerBurst, answerEvery)
}

func (l *Limits) confirm(gid verbs.GID) {
	l.answers.fullAt = l.answers.fullAt.Add(-answerRefund * answerEvery)
	l.confirmed[gid]++
}

func (l *Limits) unconfirm(gid verbs.GID) {
	l.confirmed[gid]--
	if l.confirmed[gid] == 0 {
		delete(l.confirmed, gid)
	}
}
