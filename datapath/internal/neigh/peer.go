package neigh

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/recall"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
)

// Peer is another interface on the link.
type Peer struct {
	// Peer is what the workers are to know. Whoever changes it calls Publish.
	worker.Peer
	// Conns counts its connections, which keep it from being forgotten.
	Conns int
	// Failures and LastError are for status.
	Failures    struct{ RNRRetryExceeded, RetryExceeded uint64 }
	LastError   string
	LastErrorAt time.Time

	table       *Table
	index       int
	timer       timer.Timer[*Peer]
	subscribers uint32 // a bit for each worker that has a record of it
	steered     bool   // to the first worker
	usedAt      time.Time
	confirmed   bool

	// claims are the IP addresses that it has claimed in ARP and NDP, the latest last. The host's
	// neighbour table does not show its guests' entries, so this stands in for them.
	claims []claim
	pairs  []recall.Pair // for the interface's record
	solicitation
}

func (p *Peer) idle() bool { return p.Conns == 0 && !p.listing }

// Publish gives the workers that have a record of the peer a new snapshot.
func (p *Peer) Publish() {
	team, snapshot := p.table.team, p.Peer
	if p.Pinned { // a worker that had to ask would hold its frames while later ones took the new way
		p.subscribers = 1<<len(team.Links()) - 1
	}
	for n := range team.Links() {
		if p.subscribers&(1<<n) != 0 {
			team.SetPeer(n, &snapshot)
		}
	}
	p.steer(p.Pinned)
}

// Subscribe gives one more worker the peer's snapshots.
func (p *Peer) Subscribe(n int) {
	if p.subscribers&(1<<n) == 0 {
		p.subscribers |= 1 << n
		p.table.team.SetPeer(n, new(p.Peer))
	}
}

func (p *Peer) withdraw(why drop.Reason) {
	for n := range p.table.team.Links() {
		if p.subscribers&(1<<n) != 0 {
			p.table.team.ForgetPeer(n, p.MAC, why)
		}
	}
	p.subscribers = 0
	p.steer(false)
}

func (p *Peer) steer(pinned bool) {
	if pinned != p.steered {
		p.steered = pinned
		p.table.team.Pin(p.MAC, pinned)
	}
}

// Heard says that something has come from the peer.
func (p *Peer) Heard(now time.Time) {
	p.usedAt, p.heardAt, p.silentSince, p.unanswered = now, now, time.Time{}, false
}

// HeardSince reports whether anything has come from the peer since a time.
func (p *Peer) HeardSince(t time.Time) bool { return p.heardAt.After(t) }

// Confirm says that the host has sent the peer an IP packet, or that it has completed a connection.
func (p *Peer) Confirm() {
	if !p.confirmed && p.Resolved() {
		p.confirmed = true
		p.table.limits.confirm(p.Address.GID)
	}
}
