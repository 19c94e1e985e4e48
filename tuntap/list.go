package tuntap

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Persistent lists the TAPs of the calling thread's network namespace that exist without a
// program, as those of `ip tuntap add` do. Each has its Name, MAC and MTU.
func Persistent() (taps []Link, err error) {
	var links []netlink.Link
	for err = netlink.ErrDumpInterrupted; errors.Is(err, netlink.ErrDumpInterrupted); {
		links, err = netlink.LinkList()
	}
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	for _, link := range links {
		if tap, ok := link.(*netlink.Tuntap); ok && tap.Mode == netlink.TUNTAP_MODE_TAP && !tap.NonPersist {
			taps = append(taps, Link{Name: tap.Name, MAC: macOf(tap.Attrs()), MTU: tap.MTU})
		}
	}
	return taps, nil
}

// Persists reports whether the device would stay after Close. That is all that `ip tuntap del` changes of one that is in use.
func (d *Device) Persists() bool {
	request, _ := unix.NewIfreq("") // it fails only for a long name
	return unix.IoctlIfreq(d.fd, unix.TUNGETIFF, request) == nil && request.Uint16()&unix.IFF_PERSIST != 0
}
