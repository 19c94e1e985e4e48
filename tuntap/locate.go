package tuntap

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// ErrOutOfReach is wrapped by the errors of a device that was moved to a network
// namespace in which this process may not do what was asked. Its frames pass all the same.
var ErrOutOfReach = errors.New("the interface is in another network namespace")

// errUnsettled means that the device is on the move, or that its namespace is ending.
var errUnsettled = errors.New("the interface is between network namespaces")

// endingTime is how long a namespace that has ended is given to delete its devices.
// Linux before 6.10 corrupts the namespace's count if TUNGETDEVNETNS comes in that time.
const endingTime = time.Second

// place is where a device was last seen.
type place struct {
	space
	index int
	ended time.Time // when the space was found to have ended
}

// identity is what a TAP's descriptor tells anyone, wherever the device is.
type identity struct {
	name string
	mac  packet.MAC
}

func (id identity) matches(link *netlink.LinkAttrs) bool {
	return link != nil && link.Name == id.name && bytes.Equal(link.HardwareAddr, id.mac[:])
}

func (d *Device) identify() (identity, error) {
	// A struct ifreq, whose hardware address unix.Ifreq has no way to give.
	var request struct {
		name   [unix.IFNAMSIZ]byte
		family uint16
		mac    packet.MAC
		_      [16]byte
	}
	for _, call := range []uintptr{unix.TUNGETIFF, unix.SIOCGIFHWADDR} {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(d.fd), call, uintptr(unsafe.Pointer(&request))); errno {
		case 0:
		case unix.EBADFD, unix.EBADF:
			return identity{}, ErrGone
		default:
			return identity{}, os.NewSyscallError("ioctl", errno)
		}
	}
	return identity{unix.ByteSliceToString(request.name[:]), request.mac}, nil
}

// locate returns the device's link, and the namespace that has it now. The
// descriptor has the last word, since names and indexes are given out again.
func (d *Device) locate() (space, *netlink.LinkAttrs, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	id, err := d.identify()
	if err != nil {
		return space{}, nil, err
	}
	link, err := d.place.link(d.place.index, "")
	if id.matches(link) {
		return d.place.space, link, nil
	}
	if errors.Is(err, unix.EINVAL) && d.place.ended.IsZero() {
		d.place.ended = time.Now()
	}
	in := d.home
	link, _ = in.link(0, id.name)
	if !id.matches(link) {
		if in, err = d.search(); err == nil {
			link, _ = in.link(0, id.name)
		}
	}
	if id.matches(link) {
		d.place = place{space: in, index: link.Index}
		return in, link, nil
	}
	if again, _ := d.identify(); again == id && errors.Is(err, ErrOutOfReach) {
		return space{}, nil, err
	}
	return space{}, nil, errUnsettled
}

// search asks the descriptor for the device's namespace.
func (d *Device) search() (space, error) {
	if time.Since(d.place.ended) < endingTime {
		return space{}, errUnsettled
	}
	ns, err := d.namespace()
	if err != nil {
		return space{}, err
	}
	defer ns.Close()
	if ns.Is(d.origin) {
		return d.home, nil
	}
	return d.home.other(ns.FD())
}

func (d *Device) namespace() (*namespace.Namespace, error) {
	fd, err := unix.IoctlRetInt(d.fd, unix.TUNGETDEVNETNS)
	if errors.Is(err, unix.EPERM) {
		return nil, fmt.Errorf("%w, and to see into that takes CAP_NET_ADMIN", ErrOutOfReach)
	}
	if err != nil {
		return nil, os.NewSyscallError("TUNGETDEVNETNS", err)
	}
	return namespace.Adopt(fd), nil
}

// Do calls f on a thread in the network namespace that the device is in now.
// Whatever f opens there keeps the namespace alive, so f must close it.
func (d *Device) Do(f func() error) error {
	return d.within(func(space, *netlink.LinkAttrs) error { return f() })
}

func (d *Device) within(f func(space, *netlink.LinkAttrs) error) error {
	in, link, err := d.locate()
	if err != nil {
		return err
	}
	ns := d.origin
	if !in.isHome() {
		if ns, err = d.namespace(); err != nil {
			return err
		}
		defer ns.Close()
	}
	entered := false
	err = ns.Do(func() error { entered = true; return f(in, link) })
	if !entered && errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w, and to enter that takes CAP_SYS_ADMIN", ErrOutOfReach)
	}
	return err
}
