package tuntap

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
)

// Loop is what in the host's configuration can lead the embedded engine's packets into a TAP.
type Loop struct {
	// Routed is a host whose route does, if there is one.
	Routed netip.Addr
	// Bridged says that the TAP is in one bridge or bond with the engine's device. VLANs may yet keep them apart.
	Bridged bool
}

// FindLoop looks at the engine with the address self, and its routes to some hosts. What it
// cannot find out is no loop, as when the TAP is in another namespace than that address.
func (d *Device) FindLoop(self netip.Addr, hosts []netip.Addr) (found Loop) {
	_ = d.within(func(in space, link *netlink.LinkAttrs) error {
		e, err := underlay.Find(self.String())
		if err != nil {
			return err
		}
		device, err := in.link(e.Index, "")
		if err != nil {
			return err
		}
		above := slices.DeleteFunc(in.stack(link), func(index int) bool { return index == e.VRF })
		found.Bridged = slices.ContainsFunc(in.stack(device), func(index int) bool { return slices.Contains(above, index) })
		if found.Bridged {
			above = above[:1]
		}
		found.Routed, err = e.FirstRoutedBy(above, hosts)
		return err
	})
	return found
}
