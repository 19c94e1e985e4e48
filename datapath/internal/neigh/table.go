// Package neigh is the control loop's knowledge of the other interfaces on a link:
// the [Table] of peers, of which it gives the workers snapshots, and the [Resolver],
// which passes ARP and NDP between the host and the fabric, and learns from them.
package neigh

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	// MaxPeers bounds an interface's table.
	MaxPeers = 16384
	// From minPeers on it is also full when the heap is.
	minPeers = 1024
	// PeerLife is how long an idle peer is remembered.
	PeerLife = 10 * time.Minute
	// unresolvedLife is that for one whose address is not known.
	unresolvedLife = 2 * tx.Lifetime
	// In a full table, evictionTries peers are looked at for one that is unconfirmed, or has been idle for spareFor.
	evictionTries = 16
	spareFor      = time.Minute
)

// Observer is a part of the control loop that keeps more of each peer.
type Observer interface {
	// Learned says that a peer has got its address, or other flags in it.
	Learned(p *Peer, first bool)
	Forgotten(p *Peer)
}

// Table is an interface's peers. Forgetting one is harmless: a frame for an unknown MAC leads to a request.
type Table struct {
	// Gate says who may be a peer.
	Gate *Gate

	self      arp.Address
	team      *worker.Team
	limits    *Limits
	drops     *drop.Counts
	observers []Observer

	byMAC  map[packet.MAC]*Peer
	all    []*Peer
	hand   int // where the next search for an idle peer starts
	timers timer.Heap[*Peer]

	unresolved int
	owners     map[netip.Addr]*Peer   // by the claims that have not lapsed
	retired    map[packet.MAC][]claim // of peers that were forgotten
}

// NewTable returns an empty table for the interface self, whose losses it counts in drops.
func NewTable(self arp.Address, team *worker.Team, limits *Limits, drops *drop.Counts) *Table {
	return &Table{
		self: self, team: team, limits: limits, drops: drops,
		byMAC: map[packet.MAC]*Peer{}, owners: map[netip.Addr]*Peer{}, retired: map[packet.MAC][]claim{},
	}
}

// Observe has o told of the peers that come from now on.
func (t *Table) Observe(o Observer) { t.observers = append(t.observers, o) }

// All returns the peers, in a slice that lasts until one is added or forgotten.
func (t *Table) All() []*Peer { return t.all }

// Find returns the peer with that MAC, or nil.
func (t *Table) Find(mac packet.MAC) *Peer { return t.byMAC[mac] }

// address is an [arp.Lookup].
func (t *Table) address(mac packet.MAC) (arp.Address, bool) {
	if p := t.byMAC[mac]; p != nil && p.Resolved() {
		return p.Address, true
	}
	return arp.Address{}, false
}

// add adds a peer whose address is not known yet. It returns nil if the table is full of busy ones.
func (t *Table) add(now time.Time, mac packet.MAC) *Peer {
	size := MaxPeers
	if t.limits.memory.HeapFull() {
		size = max(len(t.all), minPeers)
	}
	for try := 0; len(t.all) == size; try++ {
		if try == evictionTries {
			return nil
		}
		t.hand = (t.hand + 1) % size
		if p := t.all[t.hand]; p.idle() && (!p.confirmed || now.Sub(p.usedAt) >= spareFor) {
			t.Forget(p, drop.PeerLimit)
			t.drops[drop.PeerLimit]++
		}
	}
	p := &Peer{Peer: worker.Peer{MAC: mac, Classes: make([]worker.Class, 1)}, table: t, index: len(t.all), usedAt: now}
	t.byMAC[mac], t.all = p, append(t.all, p)
	t.unresolved++
	p.claims = t.retired[mac]
	delete(t.retired, mac)
	p.timer.Owner = p
	t.timers.Set(&p.timer, now.Add(unresolvedLife))
	return p
}

// Forget drops a peer, which must have no connection, and has the workers count what waits for it.
func (t *Table) Forget(p *Peer, why drop.Reason) {
	for _, o := range t.observers {
		o.Forgotten(p)
	}
	p.withdraw(why)
	if !p.Resolved() {
		t.unresolved--
	}
	if p.confirmed {
		t.limits.unconfirm(p.Address.GID)
	}
	t.timers.Stop(&p.timer)
	t.retire(p)
	delete(t.byMAC, p.MAC)
	last := t.all[len(t.all)-1]
	t.all[p.index], last.index = last, p.index
	t.all[len(t.all)-1], t.all = nil, t.all[:len(t.all)-1]
}

// Learn records an address that the host is about to be given, or that asks for
// a connection. It returns nil for one that cannot be a peer.
func (t *Table) Learn(now time.Time, a arp.Address) *Peer {
	if !a.IsUnicast() || a.QPN == t.self.QPN && a.GID == t.self.GID {
		return nil
	}
	if !t.Gate.Admits(a.GID) {
		t.drops[drop.NotAllowed]++
		t.Gate.Refused(a.GID)
		return nil
	}
	p := t.byMAC[a.MAC()]
	if p == nil {
		p = t.add(now, a.MAC())
	}
	switch {
	case p == nil, p.Resolved() && (p.Address.QPN != a.QPN || p.Address.GID != a.GID):
		// No room, or two addresses with one MAC, of which the first keeps it.
		t.drops[drop.PeerLimit]++
		return nil
	case p.Address != a:
		first := !p.Resolved()
		if first {
			t.unresolved--
		}
		p.Address = a
		for _, o := range t.observers {
			o.Learned(p, first)
		}
		p.subscribers |= 1 // the first worker has all datagrams, and so needs all peers
		p.Publish()
	}
	p.usedAt = now
	return p
}

// Deadline returns when Tick is next due, or the zero time.
func (t *Table) Deadline() time.Time { return t.timers.Deadline() }

// Tick forgets the peers that have been idle for long enough.
func (t *Table) Tick(now time.Time) {
	for p, ok := t.timers.Expired(now); ok; p, ok = t.timers.Expired(now) {
		end := p.usedAt.Add(PeerLife)
		if !p.Resolved() {
			end = p.usedAt.Add(unresolvedLife)
		}
		switch {
		case end.After(now):
			t.timers.Set(&p.timer, end)
		case p.idle():
			t.Forget(p, drop.UnknownNeighbor)
		default:
			t.timers.Set(&p.timer, now.Add(tx.Lifetime))
		}
	}
}

// Close forgets all peers, which must have no connections.
func (t *Table) Close() {
	for len(t.all) > 0 {
		t.Forget(t.all[0], drop.LinkDown)
	}
}
