package tuntap

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Addrs returns the host's addresses on this link, and on a bridge or bond that
// it is a port of. It waits for the kernel, so it does not belong on a packet loop.
func (d *Device) Addrs() ([]netip.Addr, error) {
	in, link, err := d.locate()
	if err != nil {
		return nil, err
	}
	stack := in.stack(link)
	v4, err4 := in.addresses(unix.RTM_GETADDR, unix.AF_INET, stack...)
	v6, err6 := in.addresses(unix.RTM_GETADDR, unix.AF_INET6, stack...)
	if err := errors.Join(err4, err6); err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", link.Name, err)
	}
	return append(v4, v6...), nil
}
