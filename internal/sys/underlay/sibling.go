package underlay

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
)

// Siblings is what follows for an endpoint from other interfaces that have its subnet.
type Siblings struct {
	// BindToDevice says that only sockets that are bound to the interface keep to it. IPv6 takes
	// the interface that a packet names for a wish, which a route of lower metric overrules.
	BindToDevice bool
	// Ingress is the index of the sibling that the routes prefer, if a strict rp_filter lets the subnet's
	// packets in by no other. Ours then follow the routes, or else peers would learn a MAC at which they are dropped.
	Ingress int
}

func findSiblings(e Endpoint, addrs []address) Siblings {
	isSibling := func(a address) bool { return a.link != e.Index && a.subnet == e.Subnet }
	switch {
	case e.Addr.IsLinkLocalUnicast() || !slices.ContainsFunc(addrs, isSibling):
		return Siblings{}
	case e.Addr.Is6():
		return Siblings{BindToDevice: true}
	case max(rpFilter("all"), rpFilter(e.Name)) != 1:
		return Siblings{}
	}
	other := e.Subnet.Addr().Next()
	for slices.ContainsFunc(addrs, func(a address) bool { return a.addr == other }) {
		other = other.Next()
	}
	routes, _ := netlink.RouteGetWithOptions(other.AsSlice(), &netlink.RouteGetOptions{SrcAddr: e.Addr.AsSlice(), OifIndex: e.VRF})
	if len(routes) == 0 || !slices.ContainsFunc(addrs, func(a address) bool { return isSibling(a) && a.link == routes[0].LinkIndex }) {
		return Siblings{}
	}
	return Siblings{Ingress: routes[0].LinkIndex}
}

// rpFilter reads an interface's setting, of which 1 is strict. It is 0 if that fails.
func rpFilter(name string) int {
	text, _ := os.ReadFile("/proc/sys/net/ipv4/conf/" + name + "/rp_filter")
	mode, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return mode
}
