package tuntap

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Groups returns the IPv4 and IPv6 multicast groups that the host is in on this
// link, and on a bridge or bond that it is a port of. It waits for the kernel, so
// it does not belong on a packet loop.
func (d *Device) Groups() ([]netip.Addr, error) {
	in, link, err := d.locate()
	if err != nil {
		return nil, err
	}
	stack := in.stack(link)
	v4, err4 := in.addresses(unix.RTM_GETMULTICAST, unix.AF_INET, stack...)
	if errors.Is(err4, unix.EOPNOTSUPP) {
		v4, err4 = d.readIGMP(stack)
	}
	v6, err6 := in.addresses(unix.RTM_GETMULTICAST, unix.AF_INET6, stack...)
	if errors.Is(err6, unix.EOPNOTSUPP) {
		err6 = nil // the kernel has no IPv6
	}
	if err := errors.Join(err4, err6); err != nil {
		return nil, fmt.Errorf("list multicast groups: %w", err)
	}
	groups := slices.Concat(v4, v6)
	slices.SortFunc(groups, netip.Addr.Compare)
	return slices.Compact(groups), nil
}

// readIGMP lists the IPv4 groups of some links, which netlink does only in recent kernels.
func (d *Device) readIGMP(indexes []int) (groups []netip.Addr, err error) {
	var table []byte
	err = d.Do(func() (err error) {
		table, err = os.ReadFile("/proc/thread-self/net/igmp")
		return err
	})
	if errors.Is(err, ErrOutOfReach) || errors.Is(err, os.ErrNotExist) {
		return []netip.Addr{netip.AddrFrom4([4]byte{224, 0, 0, 1})}, nil // every host is in that
	}
	for _, index := range indexes {
		groups = append(groups, parseIGMP(string(table), index)...)
	}
	return groups, err
}

// parseIGMP reads a line for each link, and under it an indented one for each
// group, whose address is printed as a number in the machine's byte order.
func parseIGMP(table string, index int) (groups []netip.Addr) {
	ours := false
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		if line[0] != '\t' {
			ours = fields[0] == strconv.Itoa(index)
		} else if n, err := strconv.ParseUint(fields[0], 16, 32); ours && err == nil {
			groups = append(groups, netip.AddrFrom4([4]byte(binary.NativeEndian.AppendUint32(nil, uint32(n)))))
		}
	}
	return groups
}
