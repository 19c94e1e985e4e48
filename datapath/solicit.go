package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/arp"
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

// solicit asks the link, as the host would, where the IPs are that the host
// believes to be at the peer's MAC. The answers go to the host like any others.
// They teach us an address that we had forgotten or, if the peer has restarted
// on a card and so has a new QPN, move the host's entries to its new MAC.
func (p *peer) solicit(now time.Time) {
	if p.asking || now.Before(p.askAt) {
		return
	}
	p.asking, p.askAt = true, now.Add(askEvery)
	i := p.ifc
	var neighbors []tuntap.Neighbor
	i.port.jobs.start(func() {
		neighbors, _ = i.tap.Neighbors(p.mac) // if that fails, the host asks by itself in time
	}, func() {
		p.asking = false
		now := i.port.config.clock()
		for _, n := range neighbors[:min(len(neighbors), askFor)] {
			if s, ok := i.port.pool.Get(now); ok {
				t, size, _ := arp.Request(i.port.body(s), i.address, n.Source, n.IP)
				m := i.port.seal(now, s, t, size)
				m.control = true
				i.multicast(now, m)
			}
		}
	})
}
