package tuntap

import (
	"bytes"
	"cmp"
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

	"github.com/ipoibd/ipoibd/internal/sys/ifaddr"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// setup brings a link to its Config. It changes only what differs, so that a
// restart disturbs nothing and the owner of a prepared TAP needs no privilege.
type setup struct {
	netlink *netlink.Handle
	link    netlink.Link // as it was found
	added   []netip.Prefix
	undo    []func() error
	// macFollows leaves the link-local address until the device has its MAC.
	macFollows bool
}

func (s *setup) apply(c *Config, fallback defaults) error {
	was := *s.link.Attrs()
	// The owner of a prepared TAP may not change it, and does without the defaults.
	mac := cmp.Or(c.MAC, fallback.mac)
	if err := s.setMAC(mac); err != nil && (mac == c.MAC || !errors.Is(err, unix.EPERM)) {
		return fmt.Errorf("set the MAC of %s: %w", was.Name, err)
	}
	mtu := cmp.Or(c.MTU, fallback.mtu)
	if err := s.setMTU(mtu); err != nil && (mtu == c.MTU || !errors.Is(err, unix.EPERM)) {
		return fmt.Errorf("set the MTU of %s to %d: %w", was.Name, mtu, err)
	}
	s.undo = append(s.undo, tune(was.Name)...)

	if err := s.addAddrs(c.Addrs); err != nil {
		return err
	}
	if was.Flags&net.FlagUp == 0 {
		if !c.wantsUp() {
			return nil
		}
		if !s.macFollows {
			s.addLinkLocal(cmp.Or(mac, macOf(&was)))
		}
		if err := s.netlink.LinkSetUp(s.link); err != nil {
			return fmt.Errorf("bring %s up: %w", was.Name, err)
		}
		s.undo = append(s.undo, func() error { return s.netlink.LinkSetDown(s.link) })
	}
	if c.NoCarrier { // an address that was there may be waiting for carrier, to look for duplicates
		return ifaddr.Await(s.netlink, s.link, s.added)
	}
	s.awaitRunning()
	return ifaddr.Await(s.netlink, s.link, slices.Concat(c.Addrs, s.added))
}

func (s *setup) setMAC(mac packet.MAC) error {
	was := s.link.Attrs().HardwareAddr
	if mac == (packet.MAC{}) || bytes.Equal(was, mac[:]) {
		return nil
	}
	s.undo = append(s.undo, func() error { return s.netlink.LinkSetHardwareAddr(s.link, was) })
	return s.netlink.LinkSetHardwareAddr(s.link, mac[:])
}

func (s *setup) setMTU(mtu int) error {
	was := s.link.Attrs().MTU
	if mtu == 0 || mtu == was {
		return nil
	}
	s.undo = append(s.undo, func() error { return s.netlink.LinkSetMTU(s.link, was) })
	return s.netlink.LinkSetMTU(s.link, mtu)
}

// revert takes back what apply did, as far as it can.
func (s *setup) revert() {
	for _, undo := range slices.Backward(s.undo) {
		_ = undo()
	}
}

func sysctlPath(link, family, name string) string {
	return filepath.Join("/proc/sys/net", family, "conf", link, name)
}

// tune changes the settings by which losing carrier costs a link its neighbours,
// and so a second of traffic, and going down costs it its IPv6 addresses. It leaves
// out those that the kernel lacks or, as in most containers, forbids.
func tune(link string) (undo []func() error) {
	for path, value := range map[string]string{
		sysctlPath(link, "ipv4", "arp_evict_nocarrier"):   "0",
		sysctlPath(link, "ipv6", "ndisc_evict_nocarrier"): "0",
		sysctlPath(link, "ipv6", "keep_addr_on_down"):     "1",
	} {
		if old, err := os.ReadFile(path); err == nil && os.WriteFile(path, []byte(value), 0) == nil {
			undo = append(undo, func() error { return os.WriteFile(path, old, 0) })
		}
	}
	return undo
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
		if was := s.link.Attrs(); err != nil && prefix.Addr().Is6() && was.MTU < packet.MinIPv6MTU {
			return fmt.Errorf("%v needs IPv6, which the MTU %d of %s is too small for: use %d or more", prefix, was.MTU, was.Name, packet.MinIPv6MTU)
		}
		if err != nil {
			return err
		}
		s.added = append(s.added, prefix)
		s.undo = append(s.undo, func() error { return ifaddr.Delete(s.netlink, s.link, prefix) })
	}
	return nil
}

// addLinkLocal adds the address that the kernel would derive from mac as the link
// comes up (RFC 4291 appendix A), but without the second or two of duplicate
// address detection. That stays switched on for other addresses.
func (s *setup) addLinkLocal(mac packet.MAC) {
	const fromMAC = "0\n"
	if mode, _ := os.ReadFile(sysctlPath(s.link.Attrs().Name, "ipv6", "addr_gen_mode")); string(mode) != fromMAC {
		return
	}
	_ = s.addAddrs([]netip.Prefix{linkLocal(mac)}) // the link may have no IPv6
}

func linkLocal(mac packet.MAC) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 0x02, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}), 64)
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

func (c *Config) wantsUp() bool { return c.Up || len(c.Addrs) > 0 }
