package tuntap

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"strconv"
	"strings"
)

// groupTables are the kernel's lists of multicast memberships, which netlink gives
// for IPv4 only since Linux 6.15. An open one stays with its network namespace.
type groupTables struct{ v4, v6 *os.File }

// openGroupTables leaves out a table that the kernel lacks.
func openGroupTables() (t groupTables) {
	t.v4, _ = os.Open("/proc/thread-self/net/igmp")
	t.v6, _ = os.Open("/proc/thread-self/net/igmp6")
	return t
}

func (t groupTables) close() { _, _ = t.v4.Close(), t.v6.Close() }

func readTable(f *os.File) (string, error) {
	if f == nil {
		return "", nil
	}
	text, err := io.ReadAll(io.NewSectionReader(f, 0, math.MaxInt64))
	return string(text), err
}

// Groups returns the IPv4 and IPv6 multicast groups that the host is in on this
// link. It reads those of all links, so it does not belong on a packet loop.
func (d *Device) Groups() ([]netip.Addr, error) {
	v4, err := readTable(d.groups.v4)
	if err != nil {
		return nil, fmt.Errorf("list multicast groups: %w", err)
	}
	v6, err := readTable(d.groups.v6)
	if err != nil {
		return nil, fmt.Errorf("list multicast groups: %w", err)
	}
	return append(parseIGMP(v4, d.index), parseIGMP6(v6, d.index)...), nil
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

// parseIGMP6 reads lines that begin with a link's index, its name and a group.
func parseIGMP6(table string, index int) (groups []netip.Addr) {
	for line := range strings.Lines(table) {
		if fields := strings.Fields(line); len(fields) > 2 && fields[0] == strconv.Itoa(index) {
			if b, err := hex.DecodeString(fields[2]); err == nil && len(b) == 16 {
				groups = append(groups, netip.AddrFrom16([16]byte(b)))
			}
		}
	}
	return groups
}
