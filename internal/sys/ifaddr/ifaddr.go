// Package ifaddr gives an interface IP addresses that work at once.
package ifaddr

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// settleTime bounds Await. It covers the kernel's duplicate address detection,
// which an address that was already there may still be going through, and a kernel that is very busy.
const settleTime = 20 * time.Second

// Add gives link those of addrs that it lacks. IPv4 addresses get their subnet's
// broadcast address, and IPv6 addresses skip duplicate address detection.
func Add(h *netlink.Handle, link netlink.Link, addrs []netip.Prefix) error {
	for _, prefix := range addrs {
		if !prefix.IsValid() {
			return errors.New("add an address: it is empty")
		}
		addr := toNetlink(prefix)
		if prefix.Addr().Is6() {
			addr.Flags = unix.IFA_F_NODAD
		}
		if err := h.AddrAdd(link, addr); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add %v to %s: %w", prefix, link.Attrs().Name, err)
		}
	}
	return nil
}

// Delete takes an address from link.
func Delete(h *netlink.Handle, link netlink.Link, prefix netip.Prefix) error {
	return h.AddrDel(link, toNetlink(prefix))
}

func toNetlink(p netip.Prefix) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}}
}

// List returns the addresses of link, in the kernel's order of preference.
func List(h *netlink.Handle, link netlink.Link) ([]netip.Prefix, error) {
	addrs, err := h.AddrList(link, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list the addresses of %s: %w", link.Attrs().Name, err)
	}
	var all []netip.Prefix
	for _, addr := range addrs {
		if ip, ok := netip.AddrFromSlice(addr.IP); ok {
			bits, _ := addr.Mask.Size()
			all = append(all, netip.PrefixFrom(ip.Unmap(), bits))
		}
	}
	return all, nil
}

// Await waits until the host takes packets for addrs on link, which must have
// carrier. An IPv6 address gets its local route from a kernel worker, a moment
// after it was added.
func Await(h *netlink.Handle, link netlink.Link, addrs []netip.Prefix) error {
	deadline := time.Now().Add(settleTime)
	for _, prefix := range addrs {
		for prefix.Addr().Is6() && !isLocal(h, link, prefix.Addr()) {
			if time.Now().After(deadline) {
				return fmt.Errorf("%v on %s is not usable after %v: see whether another host has it", prefix, link.Attrs().Name, settleTime)
			}
			time.Sleep(time.Millisecond)
		}
	}
	return nil
}

func isLocal(h *netlink.Handle, link netlink.Link, ip netip.Addr) bool {
	routes, err := h.RouteGetWithOptions(ip.AsSlice(), &netlink.RouteGetOptions{OifIndex: link.Attrs().Index})
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}
