package neigh

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// A request that comes again within repeatWithin has gone unanswered. Up to maxSought are remembered.
	repeatWithin = 3 * time.Second
	maxSought    = 256
)

// sought is when each address was last asked for by broadcast.
type sought map[netip.Addr]time.Time

// repeats notes a request, and reports whether it follows another.
func (s sought) repeats(now time.Time, target netip.Addr) bool {
	last, asked := s[target]
	if !asked && len(s) == maxSought {
		clear(s)
	}
	s[target] = now
	return asked && now.Sub(last) < repeatWithin
}

// HeardSince returns the hosts of the peers that have sent something since then.
func (t *Table) HeardSince(then time.Time) map[verbs.GID]bool {
	heard := map[verbs.GID]bool{}
	for _, p := range t.All() {
		if p.Resolved() && p.heardAt.After(then) {
			heard[p.Address.GID] = true
		}
	}
	return heard
}
