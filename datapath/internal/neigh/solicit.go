package neigh

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

const (
	// SilenceLimit is how long a peer may be sent to, with nothing heard, before it is asked for.
	SilenceLimit = 2 * time.Second
	// askEvery spaces the requests for one peer, and askFor bounds the IPs asked for at once.
	askEvery = 500 * time.Millisecond
	askFor   = 8
)

// solicitation is the state of the requests for a peer's address.
type solicitation struct {
	heardAt     time.Time
	silentSince time.Time // the first packet since it was last heard from
	askAt       time.Time // no new request before this
	last        sample

	listing    bool // a job reads the host's neighbour table
	unanswered bool // it has been asked for, and not heard since
	unlisted   bool // the host's table had no entry for it then
}

// sample is a station's packet for a peer. ARP has no addresses here.
type sample struct {
	from     packet.MAC
	src, dst netip.Addr
}

// sentTo takes a sample of the packets to a peer.
func (r *Resolver) sentTo(now time.Time, p *Peer, s sample) {
	p.usedAt = now
	if s.src.IsValid() {
		p.last = s
		r.checkSender(now, p, s)
	}
	switch {
	case !p.Resolved():
		r.Solicit(now, p)
	case now.Sub(p.heardAt) <= worker.SampleEvery: // so its answer may go untold
	case p.silentSince.IsZero():
		p.silentSince = now
	case now.Sub(p.silentSince) >= SilenceLimit:
		p.silentSince = now
		r.Solicit(now, p)
	}
}

// Solicit asks the link, as the host would, where the IPs are that the host
// believes to be at the peer's MAC. The answers go to the host like any others.
// They teach us an address that we had forgotten or, if the peer has restarted
// on a card and so has a new QPN, move the host's entries to its new MAC.
func (r *Resolver) Solicit(now time.Time, p *Peer) {
	if p.listing || now.Before(p.askAt) {
		return
	}
	p.listing, p.askAt, p.unanswered = true, now.Add(askEvery), true
	var neighbors []tuntap.Neighbor
	mac := p.MAC
	r.config.Jobs.Start(func() {
		neighbors, _ = r.config.HostNeighbors(mac) // if that fails, the host asks by itself in time
	}, func(now time.Time) {
		p.listing, p.unlisted = false, len(neighbors) == 0
		for _, n := range neighbors[:min(len(neighbors), askFor)] {
			r.request(now, r.peers.self, n.Source, n.IP)
		}
		if p.unlisted && p.unanswered && p.last.src.IsValid() && now.Sub(p.usedAt) < tx.Lifetime {
			r.solicitFor(now, p, p.last)
		}
	})
}

// checkSender takes an IP packet to the peer. The host's table shows nothing
// of guests, nor of a bridge or a bond above the TAP, so their packets have to.
func (r *Resolver) checkSender(now time.Time, p *Peer, s sample) {
	shared := r.guests.Shared
	switch {
	case shared && r.guests.Untold(s.src):
		told := r.solicitFor(now, p, s) // where the guest is
		if told {
			r.guests.Told(s.src)
		}
	case p.unanswered && (shared || p.unlisted), shared && !p.Resolved():
		r.solicitFor(now, p, s)
	}
}

// solicitFor asks, in the name of the station that sent a packet, for the IPs that it may
// have at the peer's MAC. It reports whether it was not too soon for that.
func (r *Resolver) solicitFor(now time.Time, p *Peer, s sample) bool {
	src, known := s.src, r.guests.Has(s.src)
	if !known {
		r.guests.Inquire(now, src)
		src = r.guests.Agent.Source(src)
	}
	if !r.pacer.Allow(now, bridge.Digest(src, p.MAC)) {
		return false
	}
	if !known { // a request claims its source, which must not be one that the station only forwards
		if own, ok := r.guests.AddressOf(s.from, s.dst); ok {
			src = own
		}
	}
	r.request(now, r.peers.self, src, s.dst)
	if p.claimIndex(s.dst) >= 0 {
		return true
	}
	left := askFor // it may be a gateway
	for _, c := range slices.Backward(p.claims) {
		if c.ip.Is4() == s.dst.Is4() && left > 0 {
			left--
			r.request(now, r.peers.self, src, c.ip)
		}
	}
	return true
}

// refer asks the fabric for a guest that has left, in the name of a peer that still
// sends to it here. The guest's answer goes to that peer, and mends its entry.
func (r *Resolver) refer(now time.Time, p *Peer, sender, dst netip.Addr) {
	if !r.pacer.Allow(now, bridge.Digest(dst, p.MAC)) {
		return
	}
	switch src, ok := p.ownIP(sender); {
	case !ok: // it has made no claim since we started
		r.request(now, r.peers.self, r.guests.Agent.Source(dst), sender)
	case src != dst:
		r.request(now, p.Address, src, dst)
	}
}

// request broadcasts a request for target, from src at the interface asker.
func (r *Resolver) request(now time.Time, asker arp.Address, src, target netip.Addr) {
	body := make([]byte, arp.MaxRequestLen)
	t, n, _ := arp.Request(body, asker, src, target)
	r.broadcast(now, packet.Ethernet{Type: t}, body[:n])
}
