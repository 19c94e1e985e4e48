// Package pathmtu is the control loop's knowledge of sizes. [Paths] finds what the way to each peer
// carries, and [Lessons] has the host forget a path MTU that no longer holds.
package pathmtu

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/verbs"
)

// Base is what a path on Ethernet is taken to carry until a probe has shown more or less.
// With its headers it fits 1280 bytes, which every link that carries IPv6 does.
const Base = verbs.MTU1024

// How often a path is probed while it is in use.
const (
	// ForDatagrams is short, since nothing else tells of their loss.
	ForDatagrams = time.Second
	// ForConnection is for one that is below its path's MTU, and has only to gain.
	ForConnection = 5 * time.Second
	// forMulticast is for each peer of the link, and the longest wait for one that does not reply.
	forMulticast = 30 * time.Second
)

const (
	// Datagrams above Base are sent for confirmedFor after a probe of their size has arrived.
	confirmedFor = 3 * time.Second
	// A size is given up when enoughMisses rounds in a row have lost its probe, and not the smallest.
	enoughMisses = 6
	// peersPerSample bounds those that one sample of multicast has looked at.
	peersPerSample = 16

	// A connection's finding stands against the probes for a time that doubles between these, since its packets
	// may take another way through ECMP. With a peer that replies to none, it stands for maxHold.
	minHold = 2 * time.Second
	maxHold = 10 * time.Minute
)

// Config describes [Paths].
type Config struct {
	// ECN is that of the [verbs.Port].
	ECN   bool
	Peers *neigh.Table
	// Max is the port's MTU.
	Max verbs.MTU
	// Send sends a message in-band, padded to size bytes if it is shorter. It is nil where a subnet manager gives the MTUs.
	Send func(to verbs.Source, message []byte, size int)
	// Changed says that the path to a peer carries more or less than it did, and Narrowest what the narrowest of all carries.
	Changed   func(*neigh.Peer)
	Narrowest func(verbs.MTU)
	Log       *slog.Logger
}

// Paths keeps the PathMTU of an interface's peers, by probes that carry no data (RFC 8899). A round has
// one of each size in question, the smallest last, whose reply ends it. So it needs no timer, and suits any round trip.
type Paths struct {
	config Config
	byPeer map[*neigh.Peer]*path
	counts [verbs.MTU4096 + 1]int // of the peers, by their PathMTU
	hand   int                    // the last peer that multicast has had looked at
}

type path struct {
	*neigh.Peer
	probedAt   time.Time
	unanswered int       // rounds in a row
	arrived    verbs.MTU // the largest probe of this round, or of those that have missed
	misses     int

	findings  int // of connections, since the probes last agreed
	holdUntil time.Time
	logged    verbs.MTU
}

// New returns the paths of a table that is still empty.
func New(c Config) *Paths {
	ps := &Paths{config: c, byPeer: map[*neigh.Peer]*path{}}
	c.Peers.Observe(ps)
	return ps
}

func (ps *Paths) of(known *neigh.Peer) *path {
	p := ps.byPeer[known]
	if p == nil {
		p = &path{Peer: known}
		ps.byPeer[known] = p
	}
	return p
}

// Learned implements [neigh.Observer].
func (*Paths) Learned(*neigh.Peer, bool) {}

// Forgotten implements [neigh.Observer].
func (ps *Paths) Forgotten(p *neigh.Peer) {
	ps.recount(p.PathMTU, 0)
	delete(ps.byPeer, p)
}

// Check probes the path to a peer, unless that was done within the last period.
func (ps *Paths) Check(now time.Time, known *neigh.Peer, period time.Duration) {
	p := ps.of(known)
	if p.PathMTU != 0 && p.unanswered > enoughMisses && now.Sub(p.holdUntil) >= maxHold {
		ps.set(p, 0) // it is an earlier release, so only a connection can try the path
	}
	if now.Sub(p.probedAt) >= max(period, loop.Backoff(max(p.unanswered-2, 0), ForDatagrams, forMulticast)) {
		ps.probe(now, p)
	}
}

// CheckAll goes on round the peers, for multicast that a path below Base would lose.
func (ps *Paths) CheckAll(now time.Time) {
	all := ps.config.Peers.All()
	for range min(len(all), peersPerSample) {
		ps.hand = (ps.hand + 1) % len(all)
		if p := all[ps.hand]; p.Resolved() {
			ps.Check(now, p, forMulticast)
		}
	}
}

func (ps *Paths) probe(now time.Time, p *path) {
	p.probedAt = now
	p.unanswered++
	if ps.config.Send == nil {
		return
	}
	inDoubt := p.misses > 0 || ps.assumed(p) < ps.config.Max
	for mtu := ps.config.Max; mtu.Valid(); mtu-- {
		if inDoubt || mtu == ps.config.Max || mtu == verbs.MTU256 {
			ps.config.Send(verbs.Source{GID: p.Address.GID, QPN: p.Address.QPN}, message{code: probeCode, mtu: mtu}.encode(), mtu.Bytes())
		}
	}
}

// assumed is what a new connection would try.
func (ps *Paths) assumed(p *path) verbs.MTU { return cmp.Or(p.PathMTU, ps.config.Max) }

// Receive takes what has come in-band, and reports whether it was a probe or a reply. The peer may be nil.
func (ps *Paths) Receive(now time.Time, known *neigh.Peer, from verbs.Source, payload []byte) bool {
	m, ok := parse(payload)
	if !ok || ps.config.Send == nil {
		return false
	}
	switch p := ps.byPeer[known]; {
	case m.code == probeCode:
		ps.config.Send(from, message{replyCode, m.mtu, ps.config.ECN}.encode(), 0)
	case p != nil:
		p.PassesMarks = m.passesMarks && ps.config.ECN
		p.arrived = max(p.arrived, min(m.mtu, ps.config.Max))
		if m.mtu == verbs.MTU256 && p.unanswered > 0 {
			ps.endRound(now, p)
		}
	}
	return true
}

func (ps *Paths) endRound(now time.Time, p *path) {
	p.unanswered = 0
	assumed := ps.assumed(p)
	if p.arrived < assumed && p.misses+1 < enoughMisses {
		p.misses++
		ps.probe(now, p)
		return
	}
	mtu := p.arrived
	p.arrived, p.misses = 0, 0
	switch {
	case mtu <= assumed && mtu < ps.config.Max:
		p.findings, p.holdUntil = 0, now
	case now.Before(p.holdUntil):
		mtu = assumed
	}
	if mtu < assumed && mtu != p.logged {
		p.logged = mtu
		ps.config.Log.Warn("the path to a peer is narrow", "peer", p.Address.GID.Addr().String(), "reason", fmt.Sprintf(
			"it carries a path MTU of %v, so larger datagrams are split: give the peer's device and every hop the MTU of this host's", mtu))
	}
	p.PathMTUUntil = now.Add(confirmedFor)
	ps.set(p, mtu)
}

// Lower takes a connection's finding that the path to a peer carries no more than mtu.
func (ps *Paths) Lower(now time.Time, known *neigh.Peer, mtu verbs.MTU) {
	p := ps.of(known)
	if mtu >= ps.assumed(p) {
		return // another class has found it
	}
	if now.Sub(p.holdUntil) >= maxHold {
		p.findings = 0
	}
	p.holdUntil, p.arrived, p.misses = now.Add(loop.Backoff(p.findings, minHold, maxHold)), 0, 0
	p.findings++
	ps.set(p, mtu)
	ps.probe(now, p)
}

func (ps *Paths) set(p *path, mtu verbs.MTU) {
	was := ps.assumed(p)
	ps.recount(p.PathMTU, mtu)
	p.PathMTU = mtu
	p.Publish()
	if ps.assumed(p) != was {
		ps.config.Changed(p.Peer)
	}
}

func (ps *Paths) recount(from, to verbs.MTU) {
	was := ps.narrowest()
	ps.counts[from]--
	ps.counts[to]++
	if is := ps.narrowest(); is != was {
		ps.config.Narrowest(is)
	}
}

func (ps *Paths) narrowest() verbs.MTU {
	mtu := verbs.MTU256
	for mtu < verbs.MTU4096 && ps.counts[mtu] == 0 {
		mtu++
	}
	return mtu
}
