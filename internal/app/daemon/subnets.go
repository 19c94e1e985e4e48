package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/app/provider"
)

// listSubnets returns the networks that the device's addresses put on its link: for a
// point-to-point address, the far end. Every link has the link-local one, so that
// counts only for a GID that is in it.
func listSubnets(place provider.Place) (subnets []netip.Prefix, err error) {
	own := place.GID.Addr()
	var addrs []netlink.Addr
	for err = netlink.ErrDumpInterrupted; errors.Is(err, netlink.ErrDumpInterrupted); {
		addrs, err = netlink.AddrList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: place.NetDevice}}, netlink.FAMILY_ALL)
	}
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", place.Name, err)
	}
	for _, a := range addrs {
		network := cmp.Or(a.Peer, a.IPNet)
		ip, _ := netip.AddrFromSlice(network.IP)
		bits, _ := network.Mask.Size()
		if ip = ip.Unmap(); ip.Is4() == own.Is4() && (!ip.IsLinkLocalUnicast() || own.IsLinkLocalUnicast()) {
			subnets = append(subnets, netip.PrefixFrom(ip, bits).Masked())
		}
	}
	return subnets, nil
}
