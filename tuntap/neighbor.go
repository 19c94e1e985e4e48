package tuntap

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// Neighbor is an entry of the host's neighbour table.
type Neighbor struct {
	IP netip.Addr
	// Source is the address from which the host would ask for IP. It is 0.0.0.0,
	// as in an ARP probe, if the host has no IPv4 address.
	Source netip.Addr
}

// Neighbors returns what the host believes to be at mac on this link, or on a
// bridge or bond that it is a port of, less IPv6 neighbours that it has no address
// to ask from. It reads the host's whole table, so it does not belong on a packet loop.
func (d *Device) Neighbors(mac packet.MAC) (found []Neighbor, err error) {
	err = d.within(func(in space, link *netlink.LinkAttrs) error {
		for _, index := range in.stack(link) {
			more, err := neighbors(index, mac)
			if err != nil {
				return err
			}
			found = append(found, more...)
		}
		return nil
	})
	return found, err
}

func neighbors(index int, mac packet.MAC) ([]Neighbor, error) {
	entries, err := netlink.NeighList(index, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list neighbours: %w", err)
	}
	var found []Neighbor
	for _, entry := range entries {
		ip, ok := netip.AddrFromSlice(entry.IP)
		if !ok || !bytes.Equal(entry.HardwareAddr, mac[:]) {
			continue
		}
		ip = ip.Unmap()
		source, ok := sourceFor(index, ip)
		switch {
		case ok:
		case ip.Is4():
			source, ok = netip.IPv4Unspecified(), true
		default: // no route leads there; any link-local address will do
			source, ok = sourceFor(index, netip.IPv6LinkLocalAllNodes())
		}
		if ok {
			found = append(found, Neighbor{IP: ip, Source: source})
		}
	}
	return found, nil
}

// sourceFor asks the kernel, which knows the host's rules and which addresses are tentative.
func sourceFor(index int, ip netip.Addr) (netip.Addr, bool) {
	routes, err := netlink.RouteGetWithOptions(ip.AsSlice(), &netlink.RouteGetOptions{OifIndex: index})
	if err != nil || len(routes) == 0 {
		return netip.Addr{}, false
	}
	source, ok := netip.AddrFromSlice(routes[0].Src)
	source = source.Unmap()
	return source, ok && !source.IsLoopback() && !source.IsUnspecified()
}
