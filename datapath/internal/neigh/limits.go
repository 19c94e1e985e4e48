package neigh

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// ARP and NDP cost far more to pass to the host than to drop, and connection
	// management would wait behind a flood of them. So unconfirmed hosts are heard at this rate.
	questionBurst = MaxPeers
	questionEvery = 250 * time.Microsecond
)

// Limits bounds what the hosts that are not confirmed can cost a port. No flood of
// requests or of ARP takes the place of a peer that is.
type Limits struct {
	memory    *budget.Budget
	confirmed map[verbs.GID]int // how many peers of each port are

	questions bucket
}

// NewLimits returns the limits of a port.
func NewLimits(memory *budget.Budget) *Limits {
	return &Limits{memory: memory, confirmed: map[verbs.GID]int{}}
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

func (l *Limits) confirm(gid verbs.GID) { l.confirmed[gid]++ }

func (l *Limits) unconfirm(gid verbs.GID) {
	l.confirmed[gid]--
	if l.confirmed[gid] == 0 {
		delete(l.confirmed, gid)
	}
}
