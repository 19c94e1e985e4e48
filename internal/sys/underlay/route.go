package underlay

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// egress returns the index of the interface by which packets for dst must leave, or 0 to leave that to the routes.
func (e *Endpoint) egress(dst netip.Addr) int {
	if dst != e.Addr && e.Ingress == 0 && e.Subnet.Contains(dst) {
		return e.Index
	}
	return 0
}

// RouteOptions has the kernel look up the route to dst as it does for the engine's packets.
func (e *Endpoint) RouteOptions(dst netip.Addr) *netlink.RouteGetOptions {
	index := e.egress(dst)
	if dst.IsLinkLocalUnicast() {
		index = e.Index
	}
	if index != 0 && e.BindToDevice { // without a source, IPv6 keeps to the interface as for a socket that is bound to it
		return &netlink.RouteGetOptions{OifIndex: index}
	}
	return &netlink.RouteGetOptions{SrcAddr: e.Addr.AsSlice(), OifIndex: cmp.Or(index, e.VRF)}
}

// FirstRoutedBy returns the first of hosts whose packets from e would leave by one of
// the interfaces with these indexes, or the zero address. It asks in the calling thread's namespace.
func (e *Endpoint) FirstRoutedBy(indexes []int, hosts []netip.Addr) (netip.Addr, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return netip.Addr{}, fmt.Errorf("open netlink: %w", err)
	}
	defer handle.Close()
	for _, host := range hosts {
		// That fails for a host without a route.
		routes, _ := handle.RouteGetWithOptions(host.AsSlice(), e.RouteOptions(host))
		if len(routes) > 0 && slices.Contains(indexes, routes[0].LinkIndex) {
			return host, nil
		}
	}
	return netip.Addr{}, nil
}
