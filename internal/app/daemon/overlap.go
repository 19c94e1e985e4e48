package daemon

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/ipoibd/ipoibd/verbs"
)

// checkOverlap refuses an address whose route would draw the port's own packets
// into the interface, or lose to the route that they take.
func checkOverlap(addrs []netip.Prefix, port verbs.Port) error {
	device, err := net.InterfaceByIndex(port.NetDevice)
	if err != nil {
		return err
	}
	own, err := device.Addrs()
	if err != nil {
		return err
	}
	for _, o := range own {
		subnet, err := netip.ParsePrefix(o.String())
		if err != nil || subnet.Addr() != port.GID.Addr() || subnet.Addr().IsLinkLocalUnicast() {
			continue
		}
		for _, a := range addrs {
			if subnet.Contains(a.Addr()) && a.Bits() >= subnet.Bits() && !a.IsSingleIP() {
				return fmt.Errorf("--addr %v is within %v, the network of %s that carries it: give the interface a subnet of its own", a, subnet.Masked(), device.Name)
			}
		}
	}
	return nil
}
