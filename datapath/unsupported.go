package datapath

import (
	"fmt"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
)

const (
	// maxExplained bounds the unnamed EtherTypes that get a line each.
	maxExplained = 16

	leastEtherType packet.EtherType = 0x0600 // below it, the field is a length
	rarp           packet.EtherType = 0x8035
	vlan           packet.EtherType = 0x8100
	serviceVLAN    packet.EtherType = 0x88a8
	lldp           packet.EtherType = 0x88cc
)

// unsupported counts a frame that is not IPv4, IPv6 or ARP, and explains the first of its kind.
func (i *Interface) unsupported(t packet.EtherType) {
	i.drops[drop.UnsupportedProtocol]++
	switch {
	case t < leastEtherType:
		i.explain("stp", "IPoIB cannot carry spanning tree or other 802.2 frames: bridge no two hosts to one Ethernet")
	case t == vlan, t == serviceVLAN:
		i.explain("vlan", "IPoIB cannot carry VLAN tags: use a partition for each VLAN")
	case t == lldp:
		i.explain("lldp", "IPoIB cannot carry LLDP: turn it off for this interface")
	case t == rarp:
		i.explain("rarp", "IPoIB cannot carry RARP: a virtual machine that has moved here is found by its IP addresses instead")
	case len(i.guests.others) < maxExplained && !i.guests.others[t]:
		if i.guests.others == nil {
			i.guests.others = map[packet.EtherType]bool{}
		}
		i.guests.others[t] = true
		i.explain(fmt.Sprintf("%#04x", uint16(t)), "IPoIB carries only IPv4, IPv6 and ARP: tunnel this EtherType, as with VXLAN")
	}
}

// explain logs text once for each kind of trouble.
func (i *Interface) explain(kind, text string) {
	if _, done := i.guests.explained[kind]; done {
		return
	}
	if i.guests.explained == nil {
		i.guests.explained = map[string]struct{}{}
	}
	i.guests.explained[kind] = struct{}{}
	i.port.config.Log.Warn(text, "interface", i.link.Name, "kind", kind)
}
