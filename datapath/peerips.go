package datapath

import (
	"net/netip"
	"slices"

	"github.com/ipoibd/ipoibd/internal/packet"
)

// A peer's oldest claim makes room for a new one past maxClaims. Past maxOwners,
// which counts those of all peers, a new one is not recorded.
const (
	maxClaims = 256
	maxOwners = 1 << 16
)

// peerIPs is the IP addresses that a peer has claimed in ARP and NDP. The host's
// neighbour table does not show its guests' entries, so this stands in for them.
type peerIPs struct {
	claims []claim // the latest is last
	// resolved has the latest stations of ours that it has exchanged ARP or NDP with.
	resolved [4]packet.MAC

	doubted  bool // it has been asked for, and not heard since
	unlisted bool // the host's table had no entry for it then
}

type claim struct {
	ip netip.Addr
	// lapsed says that the address may be elsewhere now. Guests can still have it at this peer's MAC.
	lapsed bool
}

// list returns a sorted copy, which is never nil.
func (ips *peerIPs) list() []netip.Addr {
	list := []netip.Addr{}
	for _, c := range ips.claims {
		if !c.lapsed {
			list = append(list, c.ip)
		}
	}
	slices.SortFunc(list, netip.Addr.Compare)
	return list
}

func (ips *peerIPs) index(ip netip.Addr) int {
	return slices.IndexFunc(ips.claims, func(c claim) bool { return c.ip == ip })
}

func (ips *peerIPs) noteStation(mac packet.MAC) {
	n := slices.Index(ips.resolved[:], mac)
	if n < 0 {
		n = len(ips.resolved) - 1
	}
	copy(ips.resolved[1:], ips.resolved[:n])
	ips.resolved[0] = mac
}

func (p *peer) claim(ip netip.Addr) {
	ps, ips := &p.ifc.peers, &p.ips
	ps.disown(ip)
	if n := ips.index(ip); n >= 0 {
		ips.claims = slices.Delete(ips.claims, n, n+1)
	} else if len(ips.claims) == maxClaims {
		if oldest := ips.claims[0]; !oldest.lapsed {
			delete(ps.owners, oldest.ip)
		}
		ips.claims = slices.Delete(ips.claims, 0, 1)
	}
	if ps.owners == nil {
		ps.owners = map[netip.Addr]*peer{}
	}
	if len(ps.owners) < maxOwners {
		ps.owners[ip], ips.claims = p, append(ips.claims, claim{ip: ip})
	}
}

// disown lets the claim to ip lapse, and reports whether there was one. A peer keeps
// only as many lapsed claims as are asked for at once.
func (ps *peers) disown(ip netip.Addr) bool {
	p := ps.owners[ip]
	if p == nil {
		return false
	}
	delete(ps.owners, ip)
	p.ips.claims[p.ips.index(ip)].lapsed = true
	p.ips.trim()
	return true
}

func (ips *peerIPs) trim() {
	lapsed := 0
	for n, c := range slices.Backward(ips.claims) {
		if c.lapsed {
			if lapsed++; lapsed > 2*askFor {
				ips.claims = slices.Delete(ips.claims, n, n+1)
			}
		}
	}
	if cap(ips.claims) > 4*(len(ips.claims)+askFor) {
		ips.claims = slices.Clone(ips.claims)
	}
}

// ownIP returns ip if the peer has claimed it, or else its latest claim of that family.
func (p *peer) ownIP(ip netip.Addr) (netip.Addr, bool) {
	if p.ifc.peers.owners[ip] == p {
		return ip, true
	}
	for _, c := range slices.Backward(p.ips.claims) {
		if !c.lapsed && c.ip.Is4() == ip.Is4() {
			return c.ip, true
		}
	}
	return netip.Addr{}, false
}

// retire ends the claims of a peer that is being forgotten. Guests may outlast it
// with its MAC for their gateway, so the latest are put by.
func (ps *peers) retire(p *peer) {
	for n, c := range p.ips.claims {
		if !c.lapsed {
			delete(ps.owners, c.ip)
			p.ips.claims[n].lapsed = true
		}
	}
	if p.ips.trim(); len(p.ips.claims) == 0 {
		return
	}
	if ps.retired == nil {
		ps.retired = map[packet.MAC][]claim{}
	}
	for mac := range ps.retired {
		if len(ps.retired) < maxRetired {
			break
		}
		delete(ps.retired, mac)
	}
	ps.retired[p.mac] = p.ips.claims
}
