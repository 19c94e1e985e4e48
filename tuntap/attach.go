package tuntap

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/songgao/water"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const cloneDevice = "/dev/net/tun"

// ErrBusy is wrapped by Open and CheckName for a TAP that has a program.
var ErrBusy = errors.New("is in use by a running program")

// attach gives d the only queue of found, or of a new TAP if that is nil.
func (d *Device) attach(c *Config, found *netlink.Tuntap) (_ *netlink.Tuntap, err error) {
	name, exists := c.Name, found != nil
	flags := uint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR | iffBackpressure)
	if c.NoCarrier {
		flags |= unix.IFF_NO_CARRIER // before Linux 6.0 it has carrier for a moment
	}
	multiQueue := !exists || found.Flags&netlink.TUNTAP_MULTI_QUEUE != 0
	if multiQueue {
		flags |= unix.IFF_MULTI_QUEUE
	}
	if !exists {
		flags |= unix.IFF_TUN_EXCL
	}
	d.fd, err = claim(name, flags)
	if err != nil {
		return nil, err
	}
	// Look again, for a rival that started at the same moment.
	tap, err := findTAP(name, 1)
	if err != nil {
		return nil, err
	}
	// A persistent device remembers both of these from its last user.
	if err := unix.IoctlSetPointerInt(d.fd, unix.TUNSETVNETHDRSZ, virtioLen); err != nil {
		return nil, fmt.Errorf("set the header size of %s: %w", name, err)
	}
	if err := unix.IoctlSetInt(d.fd, unix.TUNSETOFFLOAD, 0); err != nil {
		return nil, fmt.Errorf("set the offloads of %s: %w", name, err)
	}
	if !multiQueue {
		return tap, nil // the claim is the one queue that it can have
	}
	queue, err := openQueue(name, exists)
	if err != nil {
		return nil, fmt.Errorf("open a queue of %s: %w", name, err)
	}
	_ = unix.Close(d.fd) // or frames would be steered to it
	d.fd = queue
	return tap, nil
}

// restoreFormat takes the virtio header off a device that had none, so that it still counts as never served.
func restoreFormat(was *netlink.Tuntap) {
	if _, err := findTAP(was.Name, 0); err != nil || was.Flags&netlink.TUNTAP_VNET_HDR != 0 {
		return
	}
	if fd, err := claim(was.Name, uint16(was.Mode)|uint16(was.Flags)|unix.IFF_NO_CARRIER); err == nil {
		_ = unix.Close(fd)
	}
}

// findTAP returns the named TAP, unless it has queues other than ours.
func findTAP(name string, ours int) (*netlink.Tuntap, error) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return nil, fmt.Errorf("look up %s: %w", name, err)
	}
	tap, ok := link.(*netlink.Tuntap)
	switch {
	case !ok:
		return nil, errOtherKind(name, link.Type())
	case tap.Mode != netlink.TUNTAP_MODE_TAP:
		return nil, errOtherKind(name, "tun")
	case tap.Queues+tap.DisabledQueues > ours:
		return nil, errBusy(name)
	}
	return tap, nil
}

func errOtherKind(name, kind string) error {
	return fmt.Errorf("%s already exists and is not a TAP (its type is %s): choose another name", name, kind)
}

func errBusy(name string) error {
	return fmt.Errorf("%s %w, perhaps another ipoibd: stop that, or choose another name", name, ErrBusy)
}

// claim opens the first queue, which decides the format of all. water cannot ask
// for a virtio header, but its queues inherit one while this queue is open.
func claim(name string, flags uint16) (int, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return -1, err
	}
	request.SetUint16(flags)
	fd, err := unix.Open(cloneDevice, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	switch {
	case errors.Is(err, os.ErrPermission):
		return -1, fmt.Errorf("no permission to open %s: run as root, give it mode 0666, or in a container add --device %[1]s", cloneDevice)
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENODEV), errors.Is(err, unix.ENXIO):
		return -1, fmt.Errorf("open %s: %w: run modprobe tun, or in a container add --device %[1]s", cloneDevice, err)
	case err != nil:
		return -1, fmt.Errorf("open %s: %w", cloneDevice, err)
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		_ = unix.Close(fd)
		if errors.Is(err, unix.EBUSY) {
			return -1, errBusy(name)
		}
		return -1, fmt.Errorf("open the TAP %s: %w", name, err)
	}
	return fd, nil
}

// openQueue adds a queue to a claimed device. water always sets or clears the
// device's persistence, so it must be told what that is.
func openQueue(name string, persistent bool) (int, error) {
	// water's descriptor lacks close-on-exec: no child may be forked while it lives.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	queue, err := water.New(water.Config{
		DeviceType:             water.TAP,
		PlatformSpecificParams: water.PlatformSpecificParams{Name: name, Persist: persistent, MultiQueue: true},
	})
	if err != nil {
		return -1, err
	}
	// Keeping a copy and closing the file takes the queue out of Go's poller, which
	// would wake a second thread for every frame.
	defer func() { _ = queue.Close() }()
	file, ok := queue.ReadWriteCloser.(*os.File)
	if !ok {
		return -1, errors.New("water gave no file")
	}
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	return fd, os.NewSyscallError("fcntl", err)
}
