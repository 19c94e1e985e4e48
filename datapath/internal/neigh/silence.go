package neigh

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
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

// question is a station's request by broadcast.
type question struct {
	source netip.Addr
	at     time.Time
}

// noteQuestion takes ARP or NDP that a station broadcasts.
func (r *Resolver) noteQuestion(now time.Time, said arp.Message) {
	if !said.Seeks.IsValid() || !said.Claims.IsValid() {
		return
	}
	if len(r.open) == maxSought {
		clear(r.open)
	}
	r.open[said.Seeks] = question{said.Claims, now}
}

// Returned says that a peer can be reached again. The questions that it has missed are repeated, since
// the host asks only three times, a second apart, and then drops all that has waited for the answer.
func (r *Resolver) Returned(now time.Time, p *Peer) {
	for _, c := range p.claims {
		if q, ok := r.open[c.ip]; ok && !c.lapsed && now.Sub(q.at) < repeatWithin {
			delete(r.open, c.ip)
			r.request(now, r.peers.self, q.source, c.ip)
		}
	}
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
