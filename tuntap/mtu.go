package tuntap

import "github.com/vishvananda/netlink"

// SetMTU sets the device's MTU, wherever it is.
func (d *Device) SetMTU(mtu int) error {
	return d.within(func(_ space, link *netlink.LinkAttrs) error {
		return netlink.LinkSetMTU(&netlink.Device{LinkAttrs: *link}, mtu)
	})
}
