package datapath

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

const (
	// silenceLimit is how long a peer may be sent to, with nothing heard, before its address is doubted.
	silenceLimit = 2 * time.Second
	// askEvery spaces the requests for one peer, and askFor bounds the IPs asked for at once.
	askEvery = 500 * time.Millisecond
	askFor   = 8
)

// checkSilence is called for each packet to the peer.
func (p *peer) checkSilence(now time.Time) {
	switch {
	case !p.resolved():
		p.solicit(now)
	case p.silentSince.IsZero():
		p.silentSince = now
	case now.Sub(p.silentSince) >= silenceLimit:
		p.silentSince = now
		p.solicit(now)
	}
}

// answered is called for each packet from the peer.
func (p *peer) answered(now time.Time) {
	p.heard(now)
	p.ips.doubted = false
}

// solicit asks the link, as the host would, where the IPs are that the host
// believes to be at the peer's MAC. The answers go to the host like any others.
// They teach us an address that we had forgotten or, if the peer has restarted
// on a card and so has a new QPN, move the host's entries to its new MAC.
func (p *peer) solicit(now time.Time) {
	if p.asking || now.Before(p.askAt) {
		return
	}
	p.asking, p.askAt, p.ips.doubted = true, now.Add(askEvery), true
	i := p.ifc
	var neighbors []tuntap.Neighbor
	i.port.jobs.start(func() {
		neighbors, _ = i.tap.Neighbors(p.mac) // if that fails, the host asks by itself in time
	}, func() {
		p.asking, p.ips.unlisted = false, len(neighbors) == 0
		now := i.port.config.clock()
		for _, n := range neighbors[:min(len(neighbors), askFor)] {
			i.request(now, i.address, n.Source, n.IP)
		}
		if q := p.front(); q != nil && p.ips.unlisted && p.ips.doubted {
			p.solicitFor(now, *q.At(0))
		}
	})
}

// checkSender is called for each IP packet to the peer. The host's table shows
// nothing of guests, nor of a bridge or a bond above the TAP, so their packets have to.
func (p *peer) checkSender(now time.Time, m message) {
	i := p.ifc
	if i.guests.shared {
		if g := i.guests.find(i.port.ip(m).Src()); g.here() && g.untold {
			g.untold = !p.solicitFor(now, m) // which tells the peer where the guest is
			return
		}
	}
	if p.ips.doubted && (i.guests.shared || p.ips.unlisted) || i.guests.shared && !p.resolved() {
		p.solicitFor(now, m)
	}
}

// solicitFor asks, in the name of the station that sent m, for the IPs that it may
// have at the peer's MAC. It reports whether it was not too soon for that.
func (p *peer) solicitFor(now time.Time, m message) bool {
	i := p.ifc
	if etherType(i.port.wire(m).Data) == packet.ARP {
		return false
	}
	ip := i.port.ip(m)
	src, dst := ip.Src(), ip.Dst()
	known := i.guests.find(src).here()
	if !known {
		i.inquire(now, src)
		src = i.nobody(src)
	}
	if !i.guests.abroad.allow(now, digest(src, p.mac)) {
		return false
	}
	if !known { // a request claims its source, which must not be one that the station only forwards
		if n := slices.IndexFunc(i.guests.all, func(g *guest) bool {
			return g.here() && i.macOf(g) == m.from && g.ip.Is4() == dst.Is4()
		}); n >= 0 {
			src = i.guests.all[n].ip
		}
	}
	i.request(now, i.address, src, dst)
	if p.ips.index(dst) >= 0 {
		return true
	}
	left := askFor // it may be a gateway
	for _, c := range slices.Backward(p.ips.claims) {
		if c.ip.Is4() == dst.Is4() && left > 0 {
			left--
			i.request(now, i.address, src, c.ip)
		}
	}
	return true
}

// request broadcasts a request for target, from src at the interface asker.
func (i *Interface) request(now time.Time, asker arp.Address, src, target netip.Addr) {
	if s, ok := i.port.pool.Get(now); ok {
		t, size, _ := arp.Request(i.port.body(s), asker, src, target)
		m := i.port.seal(now, s, t, size)
		m.control = true
		i.multicast(now, m)
	}
}
