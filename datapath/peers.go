package datapath

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/srq"
)

const (
	maxPeers = 16384
	// maxUnresolved bounds the MACs being asked for on a shared TAP, to which a bridge floods what it cannot place.
	maxUnresolved = 64
	maxRetired    = 1024
	// evictionTries is how many peers of a full table are looked at for one that is idle.
	evictionTries = 16
)

// peers is an interface's table of other interfaces. Forgetting one is harmless:
// a frame for an unknown MAC leads to a request.
type peers struct {
	byMAC map[packet.MAC]*peer
	last  *peer   // the last one found
	byID  []*peer // nil at the IDs in free
	free  []srq.Peer
	hand  int // where the next search for an idle peer starts

	unresolved int
	owners     map[netip.Addr]*peer   // by the claims that have not lapsed
	retired    map[packet.MAC][]claim // of peers that were forgotten
}

func (ps *peers) find(mac packet.MAC) *peer {
	if ps.last == nil || ps.last.mac != mac {
		ps.last = ps.byMAC[mac]
	}
	return ps.last
}

// address is an [arp.Lookup].
func (ps *peers) address(mac packet.MAC) (arp.Address, bool) {
	if p := ps.find(mac); p != nil && p.resolved() {
		return p.address, true
	}
	return arp.Address{}, false
}

// addPeer adds a peer whose address is not known yet. It returns nil if the table is full of busy ones.
func (i *Interface) addPeer(now time.Time, mac packet.MAC) *peer {
	ps := &i.peers
	for try := 0; len(ps.byMAC) == maxPeers; try++ {
		if try == evictionTries {
			return nil
		}
		ps.hand = (ps.hand + 1) % maxPeers
		if p := ps.byID[ps.hand]; p.expendable(now) {
			p.forget()
			i.drops[drop.PeerLimit]++
		}
	}
	p := &peer{ifc: i, mac: mac, id: srq.Peer(len(ps.byID)), usedAt: now}
	if n := len(ps.free); n > 0 {
		p.id, ps.free = ps.free[n-1], ps.free[:n-1]
		ps.byID[p.id] = p
	} else {
		ps.byID = append(ps.byID, p)
	}
	ps.byMAC[mac] = p
	ps.unresolved++
	p.ips.claims = ps.retired[mac]
	delete(ps.retired, mac)
	p.timer.Owner = p
	p.schedule(now)
	return p
}

func (p *peer) forget() {
	i := p.ifc
	i.port.timers.Stop(&p.timer)
	i.port.subnet.remove(p)
	if i.srq != nil {
		i.srq.ForgetPeer(p.id)
	}
	if !p.resolved() {
		i.peers.unresolved--
	}
	p.estrange()
	i.record.forget(p)
	i.peers.retire(p)
	delete(i.peers.byMAC, p.mac)
	i.peers.byID[p.id], i.peers.last = nil, nil
	i.peers.free = append(i.peers.free, p.id)
}

// learn records an address that the host is about to be given, or that asks for
// a connection. It returns nil for one that cannot be a peer.
func (i *Interface) learn(now time.Time, a arp.Address) *peer {
	if !a.IsUnicast() || a.QPN == i.address.QPN && a.GID == i.address.GID {
		return nil
	}
	if !i.gate.Admits(a.GID) {
		i.gate.Refused(now, a.GID)
		return nil
	}
	p := i.peers.find(a.MAC())
	if p == nil {
		p = i.addPeer(now, a.MAC())
	}
	switch {
	case p == nil, p.resolved() && (p.address.QPN != a.QPN || p.address.GID != a.GID):
		// No room, or two addresses with one MAC, of which the first keeps it.
		i.drops[drop.PeerLimit]++
		return nil
	case p.address != a:
		// It is new, or has changed its mode, so all that was tried before is void.
		known := p.resolved()
		if p.address = a; !known {
			i.peers.unresolved--
			i.port.subnet.add(p)
		}
		p.datagramOnly, p.failures, p.dialAt = i.srq == nil, 0, time.Time{}
		if p.queued() > 0 {
			p.pump(now)
		}
	}
	p.usedAt = now
	return p
}
