package tuntap

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/host/ifaddr"
	"github.com/ipoibd/ipoibd/internal/packet"
)

// setup brings a link to its Config. It changes only what differs, so that a
// restart disturbs nothing and the owner of a prepared TAP needs no privilege.
type setup struct {
	netlink *netlink.Handle
	link    netlink.Link // as it was found
	undo    []func() error
}

func (s *setup) apply(c *Config) error {
	was := *s.link.Attrs()
	mac := was.HardwareAddr
	if c.MAC != (packet.MAC{}) && !bytes.Equal(mac, c.MAC[:]) {
		mac = c.MAC[:]
		if err := s.netlink.LinkSetHardwareAddr(s.link, mac); err != nil {
			return fmt.Errorf("set the MAC of %s: %w", was.Name, err)
		}
		s.undo = append(s.undo, func() error { return s.netlink.LinkSetHardwareAddr(s.link, was.HardwareAddr) })
	}
	if c.MTU != 0 && c.MTU != was.MTU {
		if err := s.netlink.LinkSetMTU(s.link, c.MTU); err != nil {
			return fmt.Errorf("set the MTU of %s to %d: %w", was.Name, c.MTU, err)
		}
		s.undo = append(s.undo, func() error { return s.netlink.LinkSetMTU(s.link, was.MTU) })
	}
	// Without these, losing carrier costs the neighbours, and so a second of
	// traffic, and going down costs the IPv6 addresses.
	s.trySysctl("ipv4", "arp_evict_nocarrier", "0")
	s.trySysctl("ipv6", "ndisc_evict_nocarrier", "0")
	s.trySysctl("ipv6", "keep_addr_on_down", "1")

	addrs := c.Addrs
	if err := s.addAddrs(addrs); err != nil {
		return err
	}
	if was.Flags&net.FlagUp == 0 {
		if len(addrs) == 0 {
			return nil
		}
		if own, ok := s.addLinkLocal(packet.MAC(mac)); ok {
			addrs = append(slices.Clip(addrs), own)
		}
		if err := s.netlink.LinkSetUp(s.link); err != nil {
			return fmt.Errorf("bring %s up: %w", was.Name, err)
		}
		s.undo = append(s.undo, func() error { return s.netlink.LinkSetDown(s.link) })
	}
	s.awaitRunning()
	return ifaddr.Await(s.netlink, s.link, addrs)
}

// revert takes back what apply did, as far as it can.
func (s *setup) revert() {
	for _, undo := range slices.Backward(s.undo) {
		_ = undo()
	}
}

func (s *setup) sysctlPath(family, name string) string {
	return filepath.Join("/proc/sys/net", family, "conf", s.link.Attrs().Name, name)
}

// trySysctl changes a setting of the link, unless the kernel lacks it or, as in
// most containers, forbids that.
func (s *setup) trySysctl(family, name, value string) {
	path := s.sysctlPath(family, name)
	if old, err := os.ReadFile(path); err == nil && os.WriteFile(path, []byte(value), 0) == nil {
		s.undo = append(s.undo, func() error { return os.WriteFile(path, old, 0) })
	}
}

func (s *setup) addAddrs(addrs []netip.Prefix) error {
	present, err := ifaddr.List(s.netlink, s.link)
	if err != nil {
		return err
	}
	for _, prefix := range addrs {
		if slices.Contains(present, prefix) {
			continue
		}
		err := ifaddr.Add(s.netlink, s.link, []netip.Prefix{prefix})
		if prefix.Addr().Is6() && (errors.Is(err, unix.EACCES) || errors.Is(err, unix.EOPNOTSUPP)) {
			return fmt.Errorf("IPv6 is switched off, so %s cannot have %v: set the sysctl disable_ipv6 to 0, or leave the address out", s.link.Attrs().Name, prefix)
		}
		if err != nil {
			return err
		}
		s.undo = append(s.undo, func() error { return ifaddr.Delete(s.netlink, s.link, prefix) })
	}
	return nil
}

// addLinkLocal adds the address that the kernel would derive from mac as the link
// comes up (RFC 4291 appendix A), but without the second or two of duplicate
// address detection. That stays switched on for other addresses.
func (s *setup) addLinkLocal(mac packet.MAC) (netip.Prefix, bool) {
	const fromMAC = "0\n"
	if mode, _ := os.ReadFile(s.sysctlPath("ipv6", "addr_gen_mode")); string(mode) != fromMAC {
		return netip.Prefix{}, false
	}
	ip := [16]byte{0xfe, 0x80, 8: mac[0] ^ 0x02, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
	prefix := netip.PrefixFrom(netip.AddrFrom16(ip), 64)
	return prefix, s.addAddrs([]netip.Prefix{prefix}) == nil
}

// awaitRunning gives the kernel the second that it may take to notice carrier.
// Until then it discards what the host sends.
func (s *setup) awaitRunning() {
	for deadline := time.Now().Add(2 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		link, err := s.netlink.LinkByIndex(s.link.Attrs().Index)
		if err != nil || link.Attrs().RawFlags&unix.IFF_RUNNING != 0 {
			return
		}
	}
}
