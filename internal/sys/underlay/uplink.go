package underlay

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// maxRoutes bounds the routes that are searched for uplinks. A full table has few next hops.
const maxRoutes = 4096

// ErrNoUplink is wrapped by Find for an address on a link that carries nothing, while no other can.
var ErrNoUplink = errors.New("no uplink has carrier")

// links is the host's network interfaces, by their indexes.
type links map[int]netlink.Link

// carriesNothing reports whether a link only holds addresses, as on a routed host.
func carriesNothing(l netlink.Link) bool {
	return l.Attrs().RawFlags&unix.IFF_LOOPBACK != 0 || l.Type() == "dummy" || l.Type() == "vrf"
}

// vrfOf returns the index of the VRF that a link is or is in, or 0.
func (all links) vrfOf(l netlink.Link) int {
	for _, l := range []netlink.Link{l, all[l.Attrs().MasterIndex]} {
		if l != nil && l.Type() == "vrf" {
			return l.Attrs().Index
		}
	}
	return 0
}

// isOverlay reports whether a link is a TAP such as ipoibd's or a virtual machine's, or leads only to such.
func (all links) isOverlay(l netlink.Link) bool {
	switch l := l.(type) {
	case *netlink.Tuntap:
		return l.Mode == netlink.TUNTAP_MODE_TAP && l.Flags&netlink.TUNTAP_VNET_HDR != 0
	case *netlink.Macvlan, *netlink.IPVlan:
		return l.Attrs().NetNsID < 0 && all.isOverlay(all[l.Attrs().ParentIndex])
	case *netlink.Bridge, *netlink.Bond:
		overlay := false
		for _, port := range all {
			switch {
			case port.Attrs().MasterIndex != l.Attrs().Index, port.Type() == "veth":
			case !all.isOverlay(port):
				return false
			default:
				overlay = true
			}
		}
		return overlay
	}
	return false
}

// uplinks returns the links that are up, and by which packets from an address in that VRF could leave.
func (all links) uplinks(vrf int) (found []*netlink.LinkAttrs) {
	for _, l := range all {
		if a := l.Attrs(); a.RawFlags&unix.IFF_UP != 0 && a.MasterIndex == vrf && !carriesNothing(l) && !all.isOverlay(l) {
			found = append(found, a)
		}
	}
	return found
}

// routedMTU returns the MTU for an endpoint whose own link carries nothing. It is the
// least of the uplinks that lead to a gateway, or before there are routes, of all.
func (all links) routedMTU(e Endpoint) (int, error) {
	uplinks := all.uplinks(e.VRF)
	if !slices.ContainsFunc(uplinks, func(l *netlink.LinkAttrs) bool { return l.RawFlags&unix.IFF_LOWER_UP != 0 }) {
		return 0, fmt.Errorf("%v is on %s, and %w: bring up a link by which it is routed", e.Addr, e.Name, ErrNoUplink)
	}
	routed, err := linksToGateways(e)
	if err != nil {
		return 0, fmt.Errorf("list routes: %w", err)
	}
	if used := slices.DeleteFunc(slices.Clone(uplinks), func(l *netlink.LinkAttrs) bool { return !routed[l.Index] }); len(used) > 0 {
		uplinks = used
	}
	return slices.MinFunc(uplinks, func(a, b *netlink.LinkAttrs) int { return a.MTU - b.MTU }).MTU, nil
}

// linksToGateways reads every routing table of e's family.
func linksToGateways(e Endpoint) (map[int]bool, error) {
	family := netlink.FAMILY_V6
	if e.Addr.Is4() {
		family = netlink.FAMILY_V4
	}
	found, left := map[int]bool{}, maxRoutes
	err := netlink.RouteListFilteredIter(family, &netlink.Route{}, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
		if r.Gw != nil || r.Via != nil {
			found[r.LinkIndex] = true
		}
		for _, hop := range r.MultiPath {
			found[hop.LinkIndex] = true
		}
		left--
		return left > 0
	})
	if errors.Is(err, netlink.ErrDumpInterrupted) {
		err = nil
	}
	return found, err
}
