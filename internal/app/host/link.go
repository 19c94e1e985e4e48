package host

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/sys/ifaddr"
)

// Device is the name of the interface that joins a host to its Network or Pair.
const Device = "eth0"

// settleTime bounds the wait for the kernel to act on a change of carrier.
const settleTime = 10 * time.Second

func upLink(name string, mtu int) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.Flags = name, mtu, net.FlagUp
	return attrs
}

// addVeth lays a cable from the interface name in near to the Device of far.
// Both ends are born in their namespaces, and down.
func addVeth(near *Host, name string, far *Host, mtu int) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = name, mtu
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = Device, netlink.NsFd(far.ns)
	if err := near.Netlink().LinkAdd(veth); err != nil {
		return fmt.Errorf("make a veth pair of MTU %d: %w", mtu, err)
	}
	return nil
}

// setIPv6 changes a setting that is absent where the kernel or the link has no IPv6.
func (h *Host) setIPv6(setting, value string) error {
	if err := h.Sysctl("ipv6/conf/"+setting, value); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// configure brings the Device up with addrs.
func (h *Host) configure(addrs []netip.Prefix) error {
	if err := h.setIPv6(Device+"/accept_dad", "0"); err != nil {
		return err
	}
	link, err := h.netlink.LinkByName(Device)
	if err == nil {
		err = h.netlink.LinkSetUp(link)
	}
	if err != nil {
		return fmt.Errorf("bring %s up: %w", Device, err)
	}
	return ifaddr.Add(h.netlink, link, addrs)
}

func (h *Host) awaitCarrier(name string) error {
	for deadline := time.Now().Add(settleTime); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		link, err := h.netlink.LinkByName(name)
		if err != nil {
			return fmt.Errorf("look up %s: %w", name, err)
		}
		if link.Attrs().OperState == netlink.OperUp {
			return nil
		}
	}
	return fmt.Errorf("%s has no carrier after %v", name, settleTime)
}

// awaitReady waits until the Device and all its addresses work.
func (h *Host) awaitReady() error {
	if err := h.awaitCarrier(Device); err != nil {
		return err
	}
	link, err := h.netlink.LinkByName(Device)
	if err != nil {
		return fmt.Errorf("look up %s: %w", Device, err)
	}
	addrs, err := ifaddr.List(h.netlink, link)
	if err != nil {
		return err
	}
	return ifaddr.Await(h.netlink, link, addrs)
}
