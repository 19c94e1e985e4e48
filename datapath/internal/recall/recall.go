// Package recall lets peers find an interface that has come back with a new QPN.
//
// A card hands out a new QPN at each start, and Linux goes on sending to the old one
// for half a minute. It does take the sender's address from any request for one of
// its own. So an interface records who has resolved whom, and after a restart asks
// for each of those neighbours again, from the address by which it was known.
package recall

import (
	"net/netip"
	"time"
)

// Pair is an address behind the interface, and a neighbour's that has had it resolved.
type Pair struct{ Local, Remote netip.Addr }

// Valid reports whether one can ask for the other.
func (p Pair) Valid() bool {
	unicast := func(a netip.Addr) bool {
		return a.Zone() == "" && !a.Is4In6() && (a.IsGlobalUnicast() || a.IsLinkLocalUnicast())
	}
	return unicast(p.Local) && unicast(p.Remote) && p.Local.Is4() == p.Remote.Is4() && p.Local != p.Remote
}

const (
	// MaxPairs bounds a record.
	MaxPairs = 1 << 15

	// A round sends at most burst requests, and looks at no more than scan pairs.
	round = 20 * time.Millisecond
	burst = 32
	scan  = 1024
	// A neighbour is asked tries times, askEvery apart.
	tries    = 3
	askEvery = time.Second
	// patience is how long a local address may take to come back. By then Linux has found us by itself.
	patience = 40 * time.Second
)

// Link is what a [Caller] asks through.
type Link interface {
	// Has reports whether a station behind the interface has an address. If it cannot tell, it finds out for a later call.
	Has(now time.Time, local netip.Addr) bool
	// Request sends an ARP request or a neighbour solicitation.
	Request(now time.Time, p Pair)
}

// Caller asks for the neighbours of an earlier run. The zero value has none.
type Caller struct {
	open     map[Pair]*call
	order    []Pair // to be looked at, in turn; some may have been answered
	at, ends time.Time
}

type call struct {
	sent int
	at   time.Time
}

// NewCaller returns a caller for the pairs of a record.
func NewCaller(pairs []Pair) Caller {
	c := Caller{open: map[Pair]*call{}}
	for _, p := range pairs {
		if p.Valid() && c.open[p] == nil && len(c.order) < MaxPairs {
			c.open[p], c.order = &call{}, append(c.order, p)
		}
	}
	return c
}

// Start says that the link works. Calls after the first do nothing.
func (c *Caller) Start(now time.Time) {
	if len(c.open) > 0 && c.ends.IsZero() {
		c.at, c.ends = now, now.Add(patience)
	}
}

// Deadline returns when Tick is next due, or the zero time.
func (c *Caller) Deadline() time.Time { return c.at }

// Resolved says that a neighbour has the interface's present address.
func (c *Caller) Resolved(p Pair) { delete(c.open, p) }

// AppendOpen appends the pairs that are still to be asked for.
func (c *Caller) AppendOpen(pairs []Pair) []Pair {
	for _, p := range c.order {
		if c.open[p] != nil {
			pairs = append(pairs, p)
		}
	}
	return pairs
}

// Tick sends one round of requests. A request claims its source, so none is sent from an address that has moved away.
func (c *Caller) Tick(now time.Time, link Link) {
	sent := 0
	for range min(len(c.order), scan) {
		if sent == burst {
			break
		}
		p := c.order[0]
		c.order = c.order[1:]
		call := c.open[p]
		switch {
		case call == nil:
			continue
		case now.Before(call.at):
		case call.sent == tries:
			delete(c.open, p)
			continue
		case link.Has(now, p.Local):
			link.Request(now, p)
			call.sent, call.at = call.sent+1, now.Add(askEvery)
			sent++
		}
		c.order = append(c.order, p)
	}
	c.at = now.Add(round)
	if len(c.open) == 0 || !now.Before(c.ends) {
		*c = Caller{}
	}
}
