package datapath

import (
	"fmt"
	"log/slog"

	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	// maxUnnamed bounds the unnamed EtherTypes that get a line each.
	maxUnnamed = 16

	minEtherType packet.EtherType = 0x0600 // below it, the field is a length
	rarp         packet.EtherType = 0x8035
	vlan         packet.EtherType = 0x8100
	serviceVLAN  packet.EtherType = 0x88a8
	lldp         packet.EtherType = 0x88cc
)

// notes logs each kind of an interface's trouble once.
type notes struct {
	log     *slog.Logger
	told    map[string]bool
	unnamed int
}

func (n *notes) explain(kind, text string) {
	if !n.told[kind] {
		n.told[kind] = true
		n.log.Warn(text, "kind", kind)
	}
}

// unsupported explains a frame that a worker has dropped.
func (n *notes) unsupported(eth packet.Ethernet) {
	switch t, kind := eth.Type, fmt.Sprintf("%#04x", uint16(eth.Type)); {
	case bridge.IsAgent(eth.Src):
		n.explain("loop", "another ipoibd interface is bridged to the same Ethernet, and spanning tree cannot cross IPoIB: take one of them out")
	case t < minEtherType:
		n.explain("stp", "IPoIB cannot carry spanning tree or other 802.2 frames: bridge no two hosts to one Ethernet")
	case t == vlan, t == serviceVLAN:
		n.explain("vlan", "IPoIB cannot carry VLAN tags: use a partition for each VLAN")
	case t == lldp:
		n.explain("lldp", "IPoIB cannot carry LLDP: turn it off for this interface")
	case t == rarp:
		n.explain("rarp", "IPoIB cannot carry RARP: a virtual machine that has moved here is found by its IP addresses instead")
	case n.unnamed < maxUnnamed && !n.told[kind]:
		n.unnamed++
		n.explain(kind, "IPoIB carries only IPv4, IPv6 and ARP: tunnel this EtherType, as with VXLAN")
	}
}
