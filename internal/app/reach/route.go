package reach

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
)

// Route is the first hop toward a host, as this host's tables have it.
type Route struct {
	Err     error // if there is none
	Device  string
	Gateway netip.Addr // unless the host is on the link
	// NoNeighbor says that the next hop has been asked for with ARP or NDP, and has not answered.
	NoNeighbor bool
}

// FindRoute looks up the way that an endpoint's packets take, and sends nothing.
func FindRoute(from underlay.Endpoint, to netip.Addr) (r Route) {
	routes, err := netlink.RouteGetWithOptions(to.AsSlice(), from.RouteOptions(to))
	if err != nil {
		return Route{Err: err}
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return Route{Err: err}
	}
	gateway, _ := netip.AddrFromSlice(routes[0].Gw)
	if via, ok := routes[0].Via.(*netlink.Via); ok {
		gateway, _ = netip.AddrFromSlice(via.Addr)
	}
	r.Device, r.Gateway = link.Attrs().Name, gateway.Unmap()
	r.NoNeighbor = neighbor(link.Attrs().Index, cmp.Or(r.Gateway, to)).State&(netlink.NUD_FAILED|netlink.NUD_INCOMPLETE) != 0
	return r
}

// neighbor returns the kernel's entry, or a zero one.
func neighbor(index int, addr netip.Addr) netlink.Neigh {
	all, _ := netlink.NeighList(index, netlink.FAMILY_ALL) // a dump that was interrupted still has entries
	if at := slices.IndexFunc(all, func(n netlink.Neigh) bool { return n.IP.Equal(addr.AsSlice()) }); at >= 0 {
		return all[at]
	}
	return netlink.Neigh{}
}

func macOf(index int, addr netip.Addr) net.HardwareAddr { return neighbor(index, addr).HardwareAddr }

// otherFamily returns an address of e's interface that is not of e's family: a global one if there is one.
func otherFamily(e underlay.Endpoint) (_ underlay.Endpoint, ok bool) {
	family := netlink.FAMILY_V4
	if e.Addr.Is4() {
		family = netlink.FAMILY_V6
	}
	addrs, _ := netlink.AddrList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: e.Index}}, family)
	if len(addrs) == 0 {
		return e, false
	}
	widest, _ := netip.AddrFromSlice(slices.MinFunc(addrs, func(a, b netlink.Addr) int { return a.Scope - b.Scope }).IP)
	other, err := underlay.Find(widest.Unmap().WithZone(e.Name).String())
	return other, err == nil
}
