package srq

import (
	"cmp"
	"net/netip"
	"sync/atomic"
	"time"
)

// Each worker of an interface has a Queue of its own, with the flows that hash to it. The memory limit is that of all together.

func (c *Config) limit() int { return int(cmp.Or(c.MemoryLimit, DefaultMemoryLimit) / SlotSize) }

// MaxParts returns how many parts can each have a buffer.
func (c *Config) MaxParts() int { return min(cmp.Or(c.Size, DefaultSize), c.limit()) }

// FullParts returns how many parts can each have the whole floor, as they need to since traffic without a window
// may all come to one. The floors take at most half of the memory. [Fixed] and [Clamp] divide theirs for good.
func (c *Config) FullParts() int {
	if c.Policy == Fixed || c.Policy == Clamp {
		return 1
	}
	return max(c.limit()/2/cmp.Or(c.Size, DefaultSize), 1)
}

// Split returns the configs of n parts. Under a policy that follows the windows, each has half of
// its share of the memory for certain, and the rest goes to whichever needs it.
func (c *Config) Split(n int) []Config {
	if n == 1 {
		return []Config{*c}
	}
	limit := c.limit()
	size := cmp.Or(c.Size, min(DefaultSize, limit)) * min(n, c.FullParts())
	share := func(total, part int) int { return (total + n - 1 - part) / n }
	own := (max(limit/n/2, share(size, 0)+chunkSlots) + chunkSlots - 1) / chunkSlots * chunkSlots
	shared, flows := new(atomic.Int64), new(atomic.Int64)
	shared.Store(int64(limit - n*own))

	parts := make([]Config, n)
	for i := range parts {
		p := &parts[i]
		*p = *c
		p.flows = flows
		p.Size, p.MemoryLimit, p.whole = share(size, i), int64(share(limit, i))*SlotSize, cmp.Or(c.MemoryLimit, DefaultMemoryLimit)
		if c.Policy != Fixed && c.Policy != Clamp && limit > n*own {
			p.own, p.shared, p.MemoryLimit = own, shared, int64(limit-(n-1)*own)*SlotSize
		}
	}
	return parts
}

// claim takes room for so many more slots, or gives it back, and reports whether there was any.
func (p *Pool) claim(slots int) bool {
	borrowed := int64(max(p.claimed+slots-p.own, 0) - max(p.claimed-p.own, 0))
	if p.shared != nil && p.shared.Add(-borrowed) < 0 && borrowed > 0 {
		p.shared.Add(borrowed)
		return false
	}
	p.claimed += slots
	p.share.Hold(int64(p.claimed) * SlotSize)
	return true
}

// Sum returns the state of all the parts together.
func Sum(parts []Stats) Stats {
	sum := parts[0]
	for _, p := range parts[1:] {
		sum.Posted += p.Posted
		sum.Target += p.Target
		sum.Granted += p.Granted
		sum.OpenWindowBytes += p.OpenWindowBytes
		sum.UncoveredBytes += p.UncoveredBytes
		sum.MemoryBytes += p.MemoryBytes
		sum.Floor += p.Floor
		sum.Flows += p.Flows
		sum.FlowsRefused += p.FlowsRefused
		sum.ClampedFlows += p.ClampedFlows
		sum.ExcessBytes += p.ExcessBytes
	}
	limit := int(sum.MemoryLimitBytes / SlotSize)
	sum.Target, sum.Floor = min(sum.Target, limit), min(sum.Floor, limit)
	return sum
}

// Flow is an entry of the ledger, on its way to another part.
type Flow struct{ flow flow }

func (e endpoint) addrPort() netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(e.addr).Unmap(), e.port)
}

// Export takes out those of a peer's flows that leaves picks.
func (q *Queue) Export(peer Peer, leaves func(local, remote netip.AddrPort) bool) (flows []Flow) {
	for f := q.ledger.peers[peer]; f != nil; f = f.nextPeer {
		if leaves(f.key.local.addrPort(), f.key.remote.addrPort()) {
			q.ledger.remove(f)
			flows = append(flows, Flow{flow{key: f.key, connection: f.connection, stage: f.stage, heard: f.heard}})
		}
	}
	q.retarget()
	return flows
}

// Import takes in the flows of another part. Of one whose packets have come first, it takes only the window scale.
func (q *Queue) Import(now time.Time, peer Peer, flows []Flow) {
	l := q.ledger
	for _, old := range flows {
		switch f := l.flows[old.flow.key]; {
		case f == nil && l.reserve():
			f = new(flow)
			l.add(f, old.flow.key, peer)
			f.connection, f.heard = old.flow.connection, old.flow.heard
			l.move(now, f, old.flow.stage)
		case f != nil && f.scale == noScale && old.flow.scale != noScale:
			f.scale, f.mss = old.flow.scale, old.flow.mss
			f.placeEdge()
			f.promised = f.edge
			l.move(now, f, f.stageNow())
		}
	}
	q.fill(now)
}
