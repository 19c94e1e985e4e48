package tuntap

import (
	"bytes"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/sys/ifaddr"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// defaults are those of a Config that suit a device. The others are zero.
type defaults struct {
	mac packet.MAC
	mtu int
}

// defaultsFor leaves alone whatever an operator, a bond or an earlier run may have
// chosen for found, which is nil for a new device.
func defaultsFor(c *Config, found *netlink.Tuntap) (d defaults) {
	if found == nil {
		return defaults{c.DefaultMAC, c.DefaultMTU}
	}
	// A device remembers that it was served with a virtio header. A master takes its MTU and MAC from its ports.
	if found.Flags&netlink.TUNTAP_VNET_HDR != 0 || found.MasterIndex != 0 {
		return defaults{}
	}
	const kernelMTU = 1500
	if found.MTU == kernelMTU {
		d.mtu = c.DefaultMTU
	}
	if hasRandomMAC(found.Attrs()) {
		d.mac = c.DefaultMAC
	}
	return d
}

// hasRandomMAC reports whether a link is known to have the MAC that the kernel drew
// for it. Only sysfs tells, and that may be showing another namespace's links.
func hasRandomMAC(link *netlink.LinkAttrs) bool {
	read := func(name string) string {
		text, _ := os.ReadFile(filepath.Join("/sys/class/net", link.Name, name))
		return strings.TrimSpace(string(text))
	}
	const random = "1"
	return read("addr_assign_type") == random && read("address") == link.HardwareAddr.String()
}

// SetDefaults gives the device other defaults than it was opened with, unless it has had its own chosen for it.
func (d *Device) SetDefaults(mac packet.MAC, mtu int) {
	d.mu.Lock()
	now := d.unchosen
	d.mu.Unlock()
	// As in Open, whoever may not change the device does without.
	_ = d.within(func(_ space, link *netlink.LinkAttrs) error {
		s := setup{netlink: new(netlink.Handle), link: &netlink.Device{LinkAttrs: *link}}
		if link.MasterIndex != 0 {
			return nil
		}
		if link.MTU == now.mtu && s.setMTU(mtu) == nil {
			now.mtu = mtu
		}
		if bytes.Equal(link.HardwareAddr, now.mac[:]) && s.setMAC(mac) == nil {
			if link.Flags&net.FlagUp != 0 {
				_ = ifaddr.Delete(s.netlink, s.link, linkLocal(now.mac)) // it may have none
				s.addLinkLocal(mac)
			}
			now.mac = mac
		}
		return nil
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unchosen = now
}
