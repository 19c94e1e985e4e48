package ibv

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/verbs"
)

// PortInfo is one port of an RDMA device, as the kernel shows it.
type PortInfo struct {
	Device string // mlx5_0
	Number int    // from 1

	// State and PhysicalState are in the kernel's words: ACTIVE, INIT or DOWN;
	// LinkUp, Polling or Disabled.
	State         string
	PhysicalState string
	LinkLayer     verbs.LinkLayer
	GUID          verbs.GUID // the node's
	LID           verbs.LID
	MTU           verbs.MTU // 0 if the device cannot be opened
	NetDevice     string    // the interface under a RoCE port
	GIDs          []GIDEntry

	// Verbs and UMAD are the device files for queue pairs, and for QP 1.
	Verbs, UMAD Node
	// KernelCM says that the ib_cm module owns QP 1's connection management.
	KernelCM bool
}

// Name returns the port as an operator would write it.
func (p PortInfo) Name() string { return p.Device + ":" + strconv.Itoa(p.Number) }

// Active reports whether the port can carry traffic.
func (p PortInfo) Active() bool { return p.State == "ACTIVE" }

// GIDEntry is a used entry of a port's GID table.
type GIDEntry struct {
	Index     int
	GID       verbs.GID
	RoCEv2    bool
	NetDevice string // on RoCE, the interface that has this address
}

// Node is a device file.
type Node struct {
	Path string // empty if the kernel has none for the port
	Err  error  // why this process cannot use it, with the cure
}

// Ports lists this host's RDMA ports. It changes nothing, and needs libibverbs
// only for their MTUs.
func Ports() []PortInfo {
	ports := thisHost.ports()
	for i := range ports {
		p := &ports[i]
		p.GIDs = thisHost.port(*p).gids()
		if context, err := openContext(*p); err == nil {
			p.MTU, _ = queryMTU(context, p.Number)
			_ = destroy(lib.closeDevice, "the device", context)
		}
	}
	return ports
}

// PortNames lists the names of this host's RDMA ports, which is quick.
func PortNames() (names []string) {
	for _, p := range thisHost.ports() {
		names = append(names, p.Name())
	}
	return names
}

// Present reports whether the port of that name is there to be used. A driver that cannot take a device
// from its users first removes the file that they opened, and then waits for them to close it.
func Present(name string) bool {
	return slices.ContainsFunc(thisHost.ports(), func(p PortInfo) bool { return p.Name() == name && p.Verbs.Path != "" })
}

// host is the root of a file system with /sys and /dev in it.
type host string

const thisHost host = "/"

// dir is a directory in sysfs. What cannot be read there counts as empty, which
// is how the kernel shows an unused table entry or a feature that it lacks.
type dir string

func (h host) class(names ...string) dir { return dir(h).sub("sys", "class").sub(names...) }

func (h host) port(p PortInfo) dir {
	return h.class("infiniband", p.Device, "ports", strconv.Itoa(p.Number))
}

func (d dir) sub(names ...string) dir { return dir(filepath.Join(string(d), filepath.Join(names...))) }

func (d dir) has(name string) bool {
	_, err := os.Stat(string(d.sub(name)))
	return err == nil
}

func (d dir) list() []string {
	entries, _ := os.ReadDir(string(d))
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	return names
}

// indexes returns the numbers that name d's entries, in order.
func (d dir) indexes() []int {
	var indexes []int
	for _, name := range d.list() {
		if i, err := strconv.Atoi(name); err == nil {
			indexes = append(indexes, i)
		}
	}
	slices.Sort(indexes)
	return indexes
}

// text reads an attribute, which is never more than a page, in a third of the
// system calls that os.ReadFile makes. Tables have hundreds of them.
func (d dir) text(names ...string) string {
	fd, err := unix.Open(string(d.sub(names...)), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	var page [4096]byte
	n, _ := unix.Read(fd, page[:])
	_ = unix.Close(fd)
	return strings.TrimSpace(string(page[:max(n, 0)]))
}

// number reads a decimal, or hex after 0x.
func (d dir) number(names ...string) (uint64, bool) {
	n, err := strconv.ParseUint(d.text(names...), 0, 64)
	return n, err == nil
}

// word reads a value such as "4: ACTIVE".
func (d dir) word(name string) string {
	_, word, _ := strings.Cut(d.text(name), ": ")
	return word
}

// ports lists the ports, without their GIDs and MTUs, which are slow to learn.
func (h host) ports() []PortInfo {
	var ports []PortInfo
	for _, name := range h.class("infiniband").list() {
		dev := h.class("infiniband", name)
		guid, _ := strconv.ParseUint(strings.ReplaceAll(dev.text("node_guid"), ":", ""), 16, 64)
		for _, number := range dev.sub("ports").indexes() {
			p := PortInfo{Device: name, Number: number, GUID: verbs.GUID(guid), LinkLayer: verbs.InfiniBand}
			d := h.port(p)
			p.State, p.PhysicalState = d.word("state"), d.word("phys_state")
			if d.text("link_layer") == "Ethernet" {
				p.LinkLayer, p.NetDevice = verbs.Ethernet, d.text("gid_attrs", "ndevs", "0")
			}
			lid, _ := d.number("lid")
			p.LID = verbs.LID(lid)
			p.Verbs = h.node(p, "infiniband_verbs", "uverbs")
			p.UMAD = h.umad(p)
			p.KernelCM = d.kernelCM()
			ports = append(ports, p)
		}
	}
	return ports
}

// isRXE reports whether a port is Soft-RoCE's. No other driver names its interface so.
func (h host) isRXE(p PortInfo) bool { return h.class("infiniband", p.Device).has("parent") }

func (h host) umad(p PortInfo) Node { return h.node(p, "infiniband_mad", "umad") }

// kernelCM reports whether ib_cm serves a port, where it then keeps counters.
func (d dir) kernelCM() bool { return d.has("cm_rx_msgs") }

// node finds a port's device file of one kind, which a module named after it provides.
func (h host) node(p PortInfo, class, kind string) Node {
	for _, name := range h.class(class).list() {
		d := h.class(class, name)
		port, perPort := d.number("port")
		if !strings.HasPrefix(name, kind) || d.text("ibdev") != p.Device || perPort && int(port) != p.Number {
			continue
		}
		n := Node{Path: filepath.Join(string(h), "dev", "infiniband", name)}
		switch err := unix.Faccessat(unix.AT_FDCWD, n.Path, unix.R_OK|unix.W_OK, unix.AT_EACCESS); {
		case os.IsNotExist(err):
			n.Err = fmt.Errorf("%s is missing: in a container, pass /dev/infiniband in", n.Path)
		case err != nil:
			n.Err = fmt.Errorf("cannot use %s (%w): run as root, or grant access with a udev rule", n.Path, err)
		}
		return n
	}
	return Node{Err: fmt.Errorf("%s has no %s device: run modprobe ib_%[2]s", p.Name(), kind)}
}

// gid reads one entry of a port's GID table, and reports whether it is in use.
func (d dir) gid(index int) (GIDEntry, bool) {
	e, name := GIDEntry{Index: index}, strconv.Itoa(index)
	if e.GID.UnmarshalText([]byte(d.text("gids", name))) != nil || e.GID == (verbs.GID{}) {
		return e, false
	}
	e.RoCEv2 = d.text("gid_attrs", "types", name) == "RoCE v2"
	e.NetDevice = d.text("gid_attrs", "ndevs", name)
	// On InfiniBand an unused entry can show the subnet prefix, with no GUID.
	return e, e.NetDevice != "" || [8]byte(e.GID[8:]) != [8]byte{}
}

// gids lists the entries that a path can refer to, which it does in one byte.
func (d dir) gids() []GIDEntry {
	var table []GIDEntry
	for index := range 256 {
		if e, ok := d.gid(index); ok {
			table = append(table, e)
		}
	}
	return table
}

// pkey reads one entry of a port's partition table.
func (d dir) pkey(index uint16) (verbs.PKey, bool) {
	key, ok := d.number("pkeys", strconv.Itoa(int(index)))
	return verbs.PKey(key), ok
}

// pkeyIndex finds key's partition in a port's table. The subnet manager decides
// the membership, so the other kind will do if it is the only one there.
func (d dir) pkeyIndex(key verbs.PKey) (uint16, error) {
	var table []verbs.PKey
	for index := uint16(0); ; index++ {
		k, ok := d.pkey(index)
		if !ok {
			break
		}
		if k == key && k.Admits(k.Full()) {
			return index, nil
		}
		table = append(table, k)
	}
	if i := slices.IndexFunc(table, key.Full().Admits); i >= 0 {
		return uint16(i), nil
	}
	table = slices.DeleteFunc(table, func(k verbs.PKey) bool { return !k.Admits(k.Full()) })
	return 0, fmt.Errorf("the port is not in partition %v, only in %v: choose one of those, or have the subnet manager add it", key, table)
}
