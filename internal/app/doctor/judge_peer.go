package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/reach"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

func (p *peerFacts) judge() section {
	s := section{name: p.name, kind: "peer"}
	self := p.local.gid.Addr()
	switch {
	case p.unknown != nil:
		s.add(fail, "Name", "it has no address (%v): mend the name, or give the address", p.unknown)
	case p.noEnd != nil:
		s.add(fail, "Not tested", "%v", p.noEnd)
	case p.local.onIB:
		p.judgeInfiniBand(&s)
	case !p.addr.IsValid():
		s.add(fail, "Address family", "it is at %v, and this host's port has the %s address %v: all hosts of a link need one family, so give --device an %s address, or name the peer's %[2]s one",
			p.addrs[0], familyOf(self), self, familyOf(p.addrs[0]))
	case p.addr == self:
		s.add(fail, "Address", "%v is this host's own: name the other host", self)
	default:
		p.judgeEthernet(&s)
	}
	p.addConnections(&s)
	return s
}

// addConnections gives what the running daemon knows, which on a card may be the only word from the peer.
func (p *peerFacts) addConnections(s *section) {
	for _, known := range p.local.peers {
		if known.GID.Addr() == p.addr && known.Connections > 0 {
			s.add(ok, "Connections", "%s has %d with it", p.local.name, known.Connections)
		}
	}
}

func familyOf(a netip.Addr) string {
	if a.Is4() {
		return "IPv4"
	}
	return "IPv6"
}

func (p *peerFacts) judgeInfiniBand(s *section) {
	if !p.addr.IsValid() {
		s.add(fail, "Address", "%s is on InfiniBand, where a host is named by its GID: give the one that `ipoibd status` or `ibstat` shows there", p.local.device)
		return
	}
	r := p.record
	if s.require("Path", p.noRecord, "the subnet administrator gives one to LID %d in partition %v, with MTU %v and SL %d", r.DLID, r.PKey, r.MTU, r.SL) {
		s.add(warn, "Not tested", "on InfiniBand no packet is sent to the host, so whether its daemon answers is not known: run `ipoibd status` there")
	}
}

func (p *peerFacts) judgeEthernet(s *section) {
	path := &p.path
	if p.local.name != "" && path.Route.Device == p.local.name {
		s.add(fail, "Route", "the route to %v leads into %s itself: give --peer the host's address on the network beneath, or mend the route", p.addr, p.local.name)
		return
	}
	if r := path.Route; r.Err == nil && !r.NoNeighbor {
		via := ""
		if r.Gateway.IsValid() {
			via = fmt.Sprintf(" and the router %v", r.Gateway)
		}
		s.add(ok, "Route", "from %v to %v, by %s%s", p.local.gid.Addr(), p.addr, r.Device, via)
	}
	p.judgeLocal(s)
	switch {
	case path.Probe.Answered:
		p.judgeAnswer(s)
	case path.CM.Answered:
		p.judgeCM(s)
	default:
		p.judgeSilence(s)
	}
}

// judgeLocal is about this host's own settings, and needs no answer.
func (p *peerFacts) judgeLocal(s *section) {
	switch l := p.local; {
	case l.refuses(p.addr):
		s.add(fail, "Allowed here", "%s does not let %v in, as it is outside the device's subnets: here, add `--peer %[2]v`, or its network with --allow", l.name, p.addr)
	case l.provider != verbs.Soft:
	case l.hosts != nil:
		s.add(ok, "Allowed here", "%s lets it in", l.name)
	case l.name != "":
		s.add(warn, "Allowed here", "not known, since %s is run by an earlier release: see whether `not_allowed` rises in `ipoibd status`", l.name)
	case p.path.Route.Gateway.IsValid():
		s.add(warn, "Allowed here", "it is beyond a router, so `run` will need `--peer %v`", p.addr)
	}
	if p.local.loop != "" {
		s.add(fail, "Loop", "%s", p.local.loop)
	}
	if p.local.down {
		s.add(warn, "Interface", "%s is down or has no carrier: `ipoibd status` says why", p.local.name)
	}
}

// judgeAnswer is for an embedded engine that knows probes.
func (p *peerFacts) judgeAnswer(s *section) {
	path, a := &p.path, p.path.Probe.Answer
	s.add(ok, "Daemon", "ipoibd answers in %v", path.Probe.RTT.Round(time.Microsecond))
	translated := p.judgeNAT(s)
	switch {
	case a.Refused && translated:
		s.add(warn, "Allowed there", "it does not let in %v, the address that NAT gives this host: test again without NAT", a.Seen.Addr())
	case a.Refused:
		s.add(fail, "Allowed there", "it does not let %v in, as that is outside its device's subnets: there, add `--peer %[1]v`, or this host's network with --allow", a.Seen.Addr())
	case reach.Admits(a, path.PKey):
		s.add(ok, "Allowed there", "it lets this host in")
		s.add(ok, "Partition", "this host has P_Key %v, and it has %v", path.PKey, a.PKeys[0])
		if !translated {
			p.judgeWayBack(s)
			p.judgeSizes(s)
			p.judgeMulticast(s)
		}
	case a.PKeys[0].Full() == path.PKey.Full():
		s.add(fail, "Partition", "both hosts are limited members, with P_Key %v, and those cannot talk: give one `--pkey %v`", path.PKey, path.PKey.Full())
	default:
		s.add(fail, "Partition", "this host has P_Key %v, and it has %s: give both the same --pkey", path.PKey, list(a.PKeys))
	}
}

func list(keys []verbs.PKey) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(keys), "[]"), " ", ", ")
}

// judgeNAT reports whether an address was changed, in either direction.
func (p *peerFacts) judgeNAT(s *section) bool {
	const cure = ", and RoCE's checksum covers the addresses: route between the hosts without NAT, or through a tunnel"
	self, a, back := p.local.gid.Addr(), p.path.Probe.Answer, p.path.Back
	switch {
	case a.Seen.Addr() != self:
		s.add(fail, "NAT", "packets from %v arrive as from %v"+cure, self, a.Seen.Addr())
	case a.Refused:
		return false
	case a.Self != p.addr:
		s.add(fail, "NAT", "packets for %v arrive as for %v"+cure, p.addr, a.Self)
	case back.Answered && back.Source != p.addr:
		s.add(fail, "NAT", "packets from %v arrive as from %v"+cure, p.addr, back.Source)
	case !a.Intact:
		s.add(fail, "Checksum", "packets arrive with the right addresses and a wrong ICRC: see what on the way changes their UDP ports, or clears the flag that forbids fragments")
		return false
	default:
		s.add(ok, "NAT", "no address is changed")
		return false
	}
	return true
}

func (p *peerFacts) judgeWayBack(s *section) {
	switch back := p.path.Back; {
	case p.path.Deaf != nil:
		s.add(warn, "Not tested", "whether its unicast and multicast reach this host, since %v", p.path.Deaf)
	case back.Answered:
		s.add(ok, "Firewall", "UDP port 4791 is open both ways")
	case back.Filtered:
		p.addFilteredHere(s)
	default:
		s.add(fail, "Firewall", "what %v sends to UDP port 4791 does not reach this host's wire: let it out there, and through any router or switch between", p.addr)
	}
}

func (p *peerFacts) addFilteredHere(s *section) {
	s.add(fail, "Firewall", "this host's firewall stops what comes from %v, which is seen on the wire: let in UDP port 4791 here, from any source port (and if that is done, look at rp_filter)", p.addr)
}

func (p *peerFacts) judgeSizes(s *section) {
	path, a := &p.path, p.path.Probe.Answer
	if path.Carried == path.Tried {
		s.add(ok, "MTU", "the path carries a path MTU of %v, both ways", path.Tried)
		return
	}
	carried, need := fmt.Sprint("a path MTU of ", path.Carried), soft.LinkMTU(path.Tried)
	if path.Carried == 0 {
		carried = "only the smallest packets"
	}
	hop := "a hop on the way silently drops larger ones"
	switch {
	case path.TooBig != nil:
		hop = fmt.Sprintf("the hop after %v has MTU %d", path.TooBig.From, path.TooBig.MTU)
	case a.MTU == 0:
		hop = "larger pings are lost, and from here a narrow hop cannot be told from a smaller MTU on its own device"
	}
	s.add(fail, "MTU", "the path is narrow, and carries %s, not %v: %s; give every hop an MTU of at least %d, or lower that of the hosts' devices", carried, path.Tried, hop, need)
}

// judgeMulticast takes a direction without multicast for a fault unless its sender has another way to find the receiver.
func (p *peerFacts) judgeMulticast(s *section) {
	path, l := &p.path, p.local
	there, back := path.Multicast, path.MulticastBack
	// Where unicast is stopped on the way back, the rule that stops it is likely to stop this too.
	lostBack := !back.Answered && path.Back.Answered
	if there.Answered && !lostBack {
		if back.Answered {
			s.add(ok, "Multicast", "the group %v works both ways", path.Group)
		}
		return
	}
	g := ok
	var cures []string
	if !there.Answered && !l.lists(p.addr) {
		g, cures = fail, append(cures, fmt.Sprintf("`--peer %v` here", p.addr))
		if l.hosts == nil {
			g = warn // it may have that, or be given it
		}
	}
	if lostBack && !path.Probe.Answer.Listed {
		g, cures = fail, append(cures, fmt.Sprintf("`--peer %v` there", l.gid.Addr()))
	}
	if g == fail && l.hosts != nil && slices.Contains(l.hosts.Neighbors, p.addr) {
		g = warn // which needs no broadcast
	}
	cause := p.describeMulticast(lostBack)
	if g == ok {
		s.add(ok, "Multicast", "%s, but --peer gives unicast copies in its place", cause)
		return
	}
	s.add(g, "Multicast", "%s, so ARP and NDP do not get through: let the group %v pass, or add %s", cause, path.Group, strings.Join(cures, " and "))
}

func (p *peerFacts) describeMulticast(lostBack bool) string {
	switch there := p.path.Multicast; {
	case there.Refusal != nil:
		return fmt.Sprintf("this host sends none (%v)", there.Refusal)
	case lostBack && p.path.MulticastBack.Filtered:
		return "this host's firewall stops it"
	case p.path.Route.Gateway.IsValid():
		return "none crosses the router"
	case there.Answered:
		return "none comes from the peer"
	case lostBack:
		return "none passes in either direction"
	}
	return "none reaches the peer"
}

// judgeCM is for a host that knows no probes, and whose connection manager has answered.
func (p *peerFacts) judgeCM(s *section) {
	path := &p.path
	s.add(warn, "Daemon", "it answers on QP 1 but knows no probes, so it is an earlier release of ipoibd or an RDMA card; of a card it is not known whether ipoibd runs on it")
	s.add(ok, "Firewall", "UDP port 4791 is open both ways")
	if path.CM.Source != p.addr {
		s.add(fail, "NAT", "packets from %v arrive as from %v: route between the hosts without NAT, or through a tunnel", p.addr, path.CM.Source)
	}
	if path.CMKey == path.PKey {
		s.add(ok, "Partition", "it answers this host in partition %v", path.CMKey)
	} else {
		s.add(fail, "Partition", "it answers P_Key %v, and not this host's %v: give both the same --pkey, and make one a full member", path.CMKey, path.PKey)
	}
	untested := "multicast"
	if path.Tried != 0 {
		p.judgeSizes(s)
	} else {
		untested += ", and large packets since it answers no ping"
	}
	s.add(warn, "Not tested", "%s", untested)
}
