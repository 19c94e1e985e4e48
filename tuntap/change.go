package tuntap

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/ifaddr"
)

// CheckName returns why Open could not take the name in the calling thread's network namespace, or nil.
func CheckName(name string) error {
	_, err := findTAP(name, 0)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil
	}
	return err
}

// Gone reports whether the device has been deleted.
func (d *Device) Gone() bool {
	_, err := d.identify()
	return errors.Is(err, ErrGone)
}

// SetKeep says whether a device that Open made stays after Close or a crash. One that
// was there before Open is somebody else's to delete, and stays whatever keep is.
func (d *Device) SetKeep(keep bool) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.made || keep == d.kept {
		return nil
	}
	if err := unix.IoctlSetInt(d.fd, unix.TUNSETPERSIST, bit(keep)); err != nil {
		return os.NewSyscallError("TUNSETPERSIST", err)
	}
	d.kept = keep
	return nil
}

// SetMTU sets the device's MTU, wherever it is.
func (d *Device) SetMTU(mtu int) error {
	return d.within(func(_ space, link *netlink.LinkAttrs) error {
		return netlink.LinkSetMTU(&netlink.Device{LinkAttrs: *link}, mtu)
	})
}

// Change gives the device the MTU and the addresses in which to differs from from.
// The rest stays as an operator may have set it meanwhile. If Change fails, or if
// undo is called, the device is as it was.
func (d *Device) Change(from, to Config) (undo func(), err error) {
	if err := to.Check(); err != nil {
		return nil, err
	}
	mtu := cmp.Or(to.MTU, to.DefaultMTU)
	if to.MTU == from.MTU && mtu == cmp.Or(from.MTU, from.DefaultMTU) {
		mtu = 0
	}
	if mtu == 0 && slices.Equal(from.Addrs, to.Addrs) && (from.wantsUp() || !to.Up) {
		return func() {}, nil
	}
	s := &setup{netlink: new(netlink.Handle)} // which opens a socket for each request
	undo = func() { _ = d.Do(func() error { s.revert(); return nil }) }
	if err := d.within(func(_ space, link *netlink.LinkAttrs) error {
		s.link = &netlink.Device{LinkAttrs: *link}
		if !from.wantsUp() {
			return s.apply(&Config{MTU: mtu, Addrs: to.Addrs, Up: to.Up, NoCarrier: true}, defaults{})
		}
		return s.change(mtu, from.Addrs, to.Addrs)
	}); err != nil {
		undo()
		return nil, withCure(fmt.Errorf("change %s: %w", to.Name, err))
	}
	return undo, nil
}

func (s *setup) change(mtu int, from, to []netip.Prefix) error {
	// Routes go with the last address, and without this setting, a subnet's addresses with its first.
	_ = os.WriteFile(sysctlPath(s.link.Attrs().Name, "ipv4", "promote_secondaries"), []byte("1"), 0)
	if err := s.setMTU(mtu); err != nil {
		return fmt.Errorf("set MTU %d: %w", mtu, err)
	}
	added := without(to, from)
	if err := s.addAddrs(added); err != nil {
		return err
	}
	for _, prefix := range without(from, to) {
		switch err := ifaddr.Delete(s.netlink, s.link, prefix); {
		case err == nil:
			s.undo = append(s.undo, func() error { return ifaddr.Add(s.netlink, s.link, []netip.Prefix{prefix}) })
		case !errors.Is(err, unix.EADDRNOTAVAIL) && !errors.Is(err, unix.ENXIO): // it, or IPv6, has gone already
			return fmt.Errorf("delete %v: %w", prefix, err)
		}
	}
	return s.addAddrs(added) // again, as an IPv6 address cannot have two prefix lengths at once
}

func without(all, some []netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(all), func(p netip.Prefix) bool { return slices.Contains(some, p) })
}
