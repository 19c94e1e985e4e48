package datapath

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

// maxStrangers bounds the refused hosts that are logged, between two changes of the lists.
const maxStrangers = 256

var errNotAllowed = errors.New("the host is not allowed in this partition")

// Hosts says with whom an interface of the embedded engine talks, besides its own address.
type Hosts struct {
	// Peers get in, and get a unicast copy of all multicast.
	Peers []netip.Addr
	// Networks get in.
	Networks []netip.Prefix
}

// gate is an interface's [verbs.Gate]. A nil one admits all.
type gate struct {
	ifc       *Interface
	hosts     map[verbs.GID]bool
	networks  []netip.Prefix
	strangers map[verbs.GID]bool // that have been logged
}

// SetHosts has the interface take packets from these hosts alone, and send unicast
// to no other. Any other loses its connections. It does nothing on a card.
func (i *Interface) SetHosts(h Hosts) {
	qp, ok := i.ud.provided().(verbs.GatedUD)
	if !ok {
		return
	}
	g := &gate{ifc: i, hosts: map[verbs.GID]bool{i.address.GID: true}, networks: h.Networks, strangers: map[verbs.GID]bool{}}
	var peers []verbs.GID
	for _, addr := range h.Peers {
		gid := verbs.GIDFromAddr(addr)
		g.hosts[gid], peers = true, append(peers, gid)
	}
	now := i.port.config.clock()
	for _, p := range i.peers.byID {
		if p != nil && p.resolved() && !g.Admits(p.address.GID) {
			p.expel(now, drop.NotAllowed)
		}
	}
	i.port.sendMADs(now) // the DREQs, while they may still go
	i.gate = g
	qp.SetGate(g)
	qp.SetPeers(peers)
}

// gateOf returns the gate of a partition.
func (p *Port) gateOf(key verbs.PKey) *gate {
	for _, i := range p.interfaces {
		if i.gate != nil && i.pkey.Full() == key.Full() {
			return i.gate
		}
	}
	return nil
}

func (g *gate) Admits(gid verbs.GID) bool {
	addr := gid.Addr()
	return g == nil || slices.ContainsFunc(g.networks, func(n netip.Prefix) bool { return n.Contains(addr) }) || g.hosts[gid]
}

func (g *gate) Refused(_ time.Time, from verbs.GID) {
	i := g.ifc
	i.drops[drop.NotAllowed]++
	if len(g.strangers) < maxStrangers && !g.strangers[from] {
		g.strangers[from] = true
		i.port.config.Log.Warn("a host outside the device's subnets is refused: to let it in, name it with --peer or its network with --allow",
			"interface", i.link.Name, "host", from.Addr())
	}
}
