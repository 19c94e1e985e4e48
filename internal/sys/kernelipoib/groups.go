// Package kernelipoib finds the multicast groups that the kernel's IPoIB interfaces
// need an InfiniBand port to be a full member of.
package kernelipoib

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/ipoibd/ipoibd/verbs"
)

// An IPoIB link address is 4 bytes of flags and QPN, and then a GID.
const (
	addressLen = 20
	gidOffset  = 4
)

// guid is the half of a port's GID that no subnet manager changes.
type guid [8]byte

func guidOf(gid verbs.GID) guid { return guid(gid[8:]) }

// link is an interface of ib_ipoib: a parent or a child.
type link struct {
	index     int
	up        bool
	port      guid
	broadcast verbs.GID
}

// Groups returns the groups of the interfaces in the calling thread's network namespace
// that are on the port with the given GID. hidden counts the interfaces of the device
// that are elsewhere, and so may need any group. Groups waits for the kernel, so it
// does not belong on a packet loop.
func Groups(device string, port verbs.GID) (groups map[verbs.GID]bool, hidden int, err error) {
	total, err := countInterfaces(device)
	if err != nil || total == 0 {
		return nil, 0, err
	}
	links, err := listLinks()
	if err != nil {
		return nil, 0, err
	}
	table, err := os.ReadFile("/proc/thread-self/net/dev_mcast")
	if err != nil {
		return nil, 0, err
	}
	addresses, ports := parseDevMcast(string(table)), append(portGUIDs(device), guidOf(port))
	groups, hidden = map[verbs.GID]bool{}, total
	for _, l := range links {
		if slices.Contains(ports, l.port) {
			hidden--
		}
		if l.up && l.port == guidOf(port) {
			groups[l.broadcast] = true
			for _, mgid := range addresses[l.index] {
				groups[mgid] = true
			}
		}
	}
	if hidden < 0 {
		return groups, 0, fmt.Errorf("the IPoIB interfaces of %s changed while they were listed", device)
	}
	return groups, hidden, nil
}

// portGUIDs leaves out a port that cannot be read, whose interfaces then count as hidden.
func portGUIDs(device string) (guids []guid) {
	paths, _ := filepath.Glob(filepath.Join("/sys/class/infiniband", device, "ports/*/gids/0"))
	for _, path := range paths {
		text, _ := os.ReadFile(path)
		if gid, err := netip.ParseAddr(strings.TrimSpace(string(text))); err == nil {
			guids = append(guids, guidOf(gid.As16()))
		}
	}
	return guids
}

// parseDevMcast returns the MGIDs of each interface index. A line is the index, the
// name, two counts, and a multicast link address in hexadecimal.
func parseDevMcast(table string) map[int][]verbs.GID {
	groups := map[int][]verbs.GID{}
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) != 5 {
			continue
		}
		index, _ := strconv.Atoi(fields[0])
		if address, err := hex.DecodeString(fields[4]); err == nil && len(address) == addressLen {
			groups[index] = append(groups[index], verbs.GID(address[gidOffset:]))
		}
	}
	return groups
}
