package neigh

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// A peer's oldest claim makes room for a new one past maxClaims. Past maxOwners, which counts
// those of all peers, a new one is not recorded. The claims of up to maxRetired forgotten peers are put by.
const (
	maxClaims  = 256
	maxOwners  = 1 << 16
	maxRetired = 1024
)

type claim struct {
	ip netip.Addr
	// lapsed says that the address may be elsewhere now. Guests can still have it at this peer's MAC.
	lapsed bool
}

// IPs returns the addresses that the peer has claimed, sorted and never nil.
func (p *Peer) IPs() []netip.Addr {
	list := []netip.Addr{}
	for _, c := range p.claims {
		if !c.lapsed {
			list = append(list, c.ip)
		}
	}
	slices.SortFunc(list, netip.Addr.Compare)
	return list
}

func (p *Peer) claimIndex(ip netip.Addr) int {
	return slices.IndexFunc(p.claims, func(c claim) bool { return c.ip == ip })
}

func (t *Table) claim(p *Peer, ip netip.Addr) {
	// The claimant is published first, so that no worker has two peers that forward to each other.
	if was := t.owners[ip]; was != p && was != nil {
		defer was.publishMoves()
	}
	if len(p.Moved) > 0 {
		defer p.publishMoves()
	}
	t.disown(ip)
	if n := p.claimIndex(ip); n >= 0 {
		p.claims = slices.Delete(p.claims, n, n+1)
	} else if len(p.claims) == maxClaims {
		if oldest := p.claims[0]; !oldest.lapsed {
			delete(t.owners, oldest.ip)
		}
		p.claims = slices.Delete(p.claims, 0, 1)
	}
	if len(t.owners) < maxOwners {
		t.owners[ip], p.claims = p, append(p.claims, claim{ip: ip})
	}
}

// disown lets the claim to ip lapse, and reports whether there was one.
func (t *Table) disown(ip netip.Addr) bool {
	p := t.owners[ip]
	if p == nil {
		return false
	}
	delete(t.owners, ip)
	p.claims[p.claimIndex(ip)].lapsed = true
	p.trimClaims()
	return true
}

// publishMoves tells the workers who has the addresses that the peer has lost.
func (p *Peer) publishMoves() {
	moved := map[netip.Addr]packet.MAC{}
	for _, c := range p.claims {
		if owner := p.table.owners[c.ip]; c.lapsed && owner != nil {
			moved[c.ip] = owner.MAC
		}
	}
	if !maps.Equal(moved, p.Moved) {
		p.Moved = moved
		p.Publish()
	}
}

// trimClaims keeps only as many lapsed claims as are asked for at once, in both families.
func (p *Peer) trimClaims() {
	lapsed := 0
	for n, c := range slices.Backward(p.claims) {
		if c.lapsed {
			lapsed++
		}
		if c.lapsed && lapsed > 2*askFor {
			p.claims = slices.Delete(p.claims, n, n+1)
		}
	}
	if cap(p.claims) > 4*(len(p.claims)+askFor) {
		p.claims = slices.Clone(p.claims)
	}
}

// ownIP returns ip if the peer has claimed it, or else its latest claim of that family.
func (p *Peer) ownIP(ip netip.Addr) (netip.Addr, bool) {
	if p.table.owners[ip] == p {
		return ip, true
	}
	for _, c := range slices.Backward(p.claims) {
		if !c.lapsed && c.ip.Is4() == ip.Is4() {
			return c.ip, true
		}
	}
	return netip.Addr{}, false
}

// retire ends the claims of a peer that is being forgotten. Guests may outlast it
// with its MAC for their gateway, so the latest are put by.
func (t *Table) retire(p *Peer) {
	for n, c := range p.claims {
		if !c.lapsed {
			delete(t.owners, c.ip)
			p.claims[n].lapsed = true
		}
	}
	p.trimClaims()
	if len(p.claims) == 0 {
		return
	}
	for mac := range t.retired {
		if len(t.retired) < maxRetired {
			break
		}
		delete(t.retired, mac)
	}
	t.retired[p.MAC] = p.claims
}
