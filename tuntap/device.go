// Package tuntap gives the host an Ethernet interface whose cable is this process.
package tuntap

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"unicode"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// The MTUs that Linux allows a TAP.
const (
	minMTU = 68
	maxMTU = 0xffff - packet.EthernetLen
)

// Config describes a TAP device.
type Config struct {
	Name string
	// MAC and MTU are left as they are where zero.
	MAC packet.MAC
	MTU int
	// DefaultMAC and DefaultMTU stand in for those on a device whose own nobody has
	// chosen: a new one, or one that is as `ip tuntap add` left it. Those that are not known yet can follow by SetDefaults.
	DefaultMAC packet.MAC
	DefaultMTU int
	// Addrs are added to any that the device has. If there are some, the link is
	// brought up, and they work when Open returns.
	Addrs []netip.Prefix
	// Up brings the link up even if there are none.
	Up bool
	// Keep leaves a device that Open made in place, with its addresses and routes,
	// after Close or a crash. One that was there before Open always stays.
	Keep bool
	// Existing has Open fail with [ErrGone] rather than make a device.
	Existing bool
	// NoCarrier leaves the cable unplugged until SetCarrier.
	NoCarrier bool
	// Speed, if set, gives what SetSpeed is to show. It is asked in Open and just before
	// each time that the device gets carrier, as that is when a bond reads it.
	Speed func() Speed
}

// ForbiddenInName reports whether no interface's name can have r in it.
func ForbiddenInName(r rune) bool {
	return strings.ContainsRune("/:%", r) || unicode.IsSpace(r) || unicode.IsControl(r)
}

// Check returns what is wrong with c in itself, for which Open would refuse it.
func (c Config) Check() error {
	switch {
	case c.Name == "" || len(c.Name) >= unix.IFNAMSIZ || strings.ContainsFunc(c.Name, ForbiddenInName):
		return fmt.Errorf("%q cannot name an interface: use 1 to %d bytes without spaces, /, : or %%", c.Name, unix.IFNAMSIZ-1)
	case c.Name == "." || c.Name == ".." || c.Name == "all" || c.Name == "default":
		return fmt.Errorf("%q cannot name an interface, as Linux reserves it: choose another name", c.Name)
	case c.MTU != 0 && (c.MTU < minMTU || c.MTU > maxMTU):
		return fmt.Errorf("a TAP cannot have MTU %d: use %d to %d", c.MTU, minMTU, maxMTU)
	case c.MAC.IsMulticast():
		return fmt.Errorf("%v is a group's MAC: use one whose first byte is even", c.MAC)
	}
	for _, prefix := range c.Addrs {
		switch ip := prefix.Addr(); {
		case !prefix.IsValid() || ip.Is4In6() || !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast():
			return fmt.Errorf("%v cannot be an interface's address: use a unicast one, like 198.51.100.1/24", prefix)
		case ip.Is6() && c.MTU != 0 && c.MTU < packet.MinIPv6MTU:
			return fmt.Errorf("%v needs IPv6, which MTU %d is too small for: use %d or more", prefix, c.MTU, packet.MinIPv6MTU)
		}
	}
	return nil
}

// Device is an open TAP. Its methods work from any thread, whatever namespace
// that or the device is in, and at the same time as each other, except for Close.
type Device struct {
	Queue
	more    []*Queue
	origin  *namespace.Namespace // where it was opened
	home    space                // the same, for netlink
	watcher *Watcher
	speed   func() Speed // or nil
	made    bool         // by Open, rather than taken over

	mu    sync.Mutex
	place place
	pins  *ebpf.Map // of the steering program, or nil
	kept  bool      // as SetKeep last set it
	// unchosen is the MAC and the MTU that the device has by default, ours or the kernel's.
	unchosen defaults
}

// Open makes a TAP in the calling thread's network namespace, or takes over a
// persistent one that nothing serves. If Open fails, the error is one line with
// the cause and the cure, and the host is as it was.
func Open(c Config) (_ *Device, err error) {
	if err := c.Check(); err != nil {
		return nil, err
	}
	d := &Device{Queue: Queue{-1}, speed: c.Speed}
	d.origin, err = namespace.Current()
	if err != nil {
		return nil, err
	}
	d.home, err = openHome()
	if err != nil {
		d.origin.Close()
		return nil, err
	}
	// The kernel lets anyone join a multi-queue TAP that is in use, and splits the
	// frames between them. Look first, so as to take none from a live daemon.
	found, err := findTAP(c.Name, 0)
	absent := errors.As(err, new(netlink.LinkNotFoundError))
	if absent && c.Existing {
		err = ErrGone
	} else if err == nil || absent {
		err = d.open(&c, found)
	}
	if err != nil {
		attached := d.fd >= 0
		_ = d.Close()
		if attached && found != nil {
			restoreFormat(found)
		}
		return nil, withCure(err)
	}
	return d, nil
}

// open takes over found, or makes the device if that is nil.
func (d *Device) open(c *Config, found *netlink.Tuntap) error {
	link, err := d.attach(c, found)
	if err != nil {
		return err
	}
	d.made, d.place = found == nil, place{space: d.home, index: link.Index}
	if err := d.watch(); err != nil {
		return err
	}
	if c.NoCarrier {
		if err := d.SetCarrier(false); err != nil {
			return err
		}
	}
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open netlink: %w", err)
	}
	defer handle.Close()
	s := setup{netlink: handle, link: link}
	fallback := defaultsFor(c, found)
	own := defaultsFor(&Config{DefaultMAC: macOf(link.Attrs()), DefaultMTU: link.MTU}, found)
	if c.MAC == (packet.MAC{}) {
		d.unchosen.mac = cmp.Or(fallback.mac, own.mac)
		s.macFollows = c.NoCarrier && d.unchosen.mac != fallback.mac
	}
	if c.MTU == 0 {
		d.unchosen.mtu = cmp.Or(fallback.mtu, own.mtu)
	}
	err = s.apply(c, fallback)
	// Last, so that a device made by a failed Open goes with its queue.
	if err == nil {
		err = d.SetKeep(c.Keep)
	}
	if err != nil {
		s.revert()
		return err
	}
	d.showSpeed()
	return nil
}

func withCure(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: run as root, or with CAP_NET_ADMIN", err)
	}
	return err
}

// Index returns the device's interface index, in the namespace where it was last seen.
func (d *Device) Index() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.place.index
}

// HomeIndex returns the device's interface index in the namespace where it was opened, or 0 if it is not there now.
func (d *Device) HomeIndex() int {
	in, link, err := d.locate()
	if err != nil || !in.isHome() {
		return 0
	}
	return link.Index
}

// Watcher returns the watcher of the device's own link, which Close closes.
func (d *Device) Watcher() *Watcher { return d.watcher }

// SetCarrier plugs or unplugs the device's cable.
func (d *Device) SetCarrier(on bool) error {
	if on {
		d.showSpeed()
	}
	err := unix.IoctlSetPointerInt(d.fd, unix.TUNSETCARRIER, bit(on))
	if errors.Is(err, unix.EBADFD) {
		return ErrGone
	}
	// Linux may put off acting on it for a second, but not once somebody has looked at the link.
	_, _, _ = d.locate()
	d.watcher.wake()
	return os.NewSyscallError("TUNSETCARRIER", err)
}

// Dropped returns how many of the host's frames the kernel has dropped on their
// way to Read: the TX dropped of `ip -s link`.
func (d *Device) Dropped() (uint64, error) {
	_, link, err := d.locate()
	if err != nil || link.Statistics == nil {
		return 0, err
	}
	return link.Statistics.TxDropped, nil
}

// Close removes the device, or leaves it without carrier if it is to stay.
func (d *Device) Close() error {
	if d.watcher != nil {
		d.watcher.Close()
	}
	d.closeQueues(0)
	d.home.close()
	d.origin.Close()
	fd := d.fd
	if fd < 0 {
		return nil
	}
	d.fd = -1
	return os.NewSyscallError("close", unix.Close(fd))
}
