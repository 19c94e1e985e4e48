package ibv

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/verbs"
)

// IsDevice reports whether name is meant as an RDMA port, whether or not that
// port exists or works: it is the name of an RDMA device or of an InfiniBand
// interface, or it has a port after a colon or a slash. It reads only sysfs.
func IsDevice(name string) bool { return thisHost.isDevice(name) }

func (h host) isDevice(name string) bool {
	if _, err := netip.ParseAddr(name); err == nil {
		return false
	}
	if _, err := netip.ParsePrefix(name); err == nil {
		return false
	}
	return strings.ContainsAny(name, ":/") || slices.Contains(h.class("infiniband").list(), name) || h.isIPoIB(name)
}

func (h host) isIPoIB(name string) bool {
	kind, _ := h.class("net", name).number("type")
	return kind == unix.ARPHRD_INFINIBAND
}

// Misnamed is Locate's error for a name that will not come to mean one usable port by itself.
type Misnamed struct{ error }

// Locate returns the port that Open would open, and the entry of its GID table that it would
// take. It needs no library. If only the entry is lacking, it returns the port with the error.
func Locate(c Config) (PortInfo, GIDEntry, error) { return thisHost.locate(c) }

func (h host) locate(c Config) (PortInfo, GIDEntry, error) {
	p, err := h.choosePort(c.Device)
	if err != nil {
		return PortInfo{}, GIDEntry{}, err
	}
	p.GIDs = h.port(p).gids()
	gid, err := chooseGID(p, c.GIDIndex, interfaceAddrs)
	return p, gid, err
}

// choosePort returns the one active port that name stands for, or the one port
// that it names on InfiniBand.
func (h host) choosePort(name string) (PortInfo, error) {
	all := h.ports()
	if len(all) == 0 {
		return PortInfo{}, fmt.Errorf("no RDMA port %q, nor any other: load the card's driver, such as mlx5_ib, or name an Ethernet interface to use the embedded engine", name)
	}
	named, err := h.portsNamed(name, all)
	if err != nil {
		return PortInfo{}, err
	}
	if len(named) == 0 {
		return PortInfo{}, fmt.Errorf("no RDMA port %q: choose from %s", name, describePorts(all))
	}
	active := filter(named, PortInfo.Active)
	switch {
	case len(active) > 1:
		return PortInfo{}, Misnamed{fmt.Errorf("%d RDMA ports are active: name one of %s", len(active), describePorts(active))}
	case len(active) == 0 && len(named) == 1 && named[0].LinkLayer == verbs.InfiniBand:
		return named[0], nil // its user can wait for a subnet manager
	case len(active) == 0:
		return PortInfo{}, notActive(named, filter(all, PortInfo.Active))
	case h.class("infiniband", active[0].Device).word("node_type") == "RNIC":
		return PortInfo{}, Misnamed{fmt.Errorf("%s is an iWARP device, which has no datagrams: name its Ethernet interface to use the embedded engine", active[0].Device)}
	}
	return active[0], nil
}

func filter[T any](list []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(list), func(v T) bool { return !keep(v) })
}

func (h host) portsNamed(name string, all []PortInfo) ([]PortInfo, error) {
	if name == "" {
		return all, nil
	}
	if ports := filter(all, func(p PortInfo) bool { return p.Device == name }); len(ports) > 0 {
		return ports, nil
	}
	if i := strings.LastIndexAny(name, ":/"); i >= 0 {
		return filter(all, func(p PortInfo) bool { return p.Device == name[:i] && strconv.Itoa(p.Number) == name[i+1:] }), nil
	}
	if !h.isIPoIB(name) {
		return nil, nil
	}

	// An IPoIB interface's hardware address ends in its port's GUID.
	link := h.class("net", name)
	address, _ := net.ParseMAC(link.text("address"))
	ports := filter(all, func(p PortInfo) bool {
		e, ok := h.port(p).gid(0)
		return ok && p.LinkLayer == verbs.InfiniBand && strings.HasSuffix(string(address), string(e.GID[8:]))
	})
	if len(ports) > 0 && link.text("iflink") != link.text("ifindex") {
		return nil, Misnamed{fmt.Errorf("%s is one partition of a port: use --device %s --pkey %s", name, ports[0].Name(), link.text("pkey"))}
	}
	return ports, nil
}

func describePorts(ports []PortInfo) string {
	names := make([]string, len(ports))
	for i, p := range ports {
		link := "InfiniBand"
		if p.LinkLayer == verbs.Ethernet {
			link = strings.TrimSuffix("RoCE on "+p.NetDevice, " on ")
		}
		names[i] = fmt.Sprintf("%s (%s, %s)", p.Name(), link, p.State)
	}
	return strings.Join(names, ", ")
}

func notActive(named, others []PortInfo) error {
	p := named[0]
	var cure string
	switch {
	case p.LinkLayer == verbs.Ethernet:
		cure = "bring " + cmp.Or(p.NetDevice, "its Ethernet interface") + " up and check its cable"
	case p.PhysicalState == "LinkUp":
		cure = "start a subnet manager, such as opensm"
	default:
		cure = "check the cable and the switch port, since the link is " + p.PhysicalState
	}
	if len(others) > 0 {
		cure += ", or choose from " + describePorts(others)
	}
	return fmt.Errorf("RDMA port not active: %s: %s", describePorts(named), cure)
}

// chooseGID returns the entry of p's table that is to be our address, which is
// the one at index unless that is nil. addrs lists an interface's preferred addresses.
func chooseGID(p PortInfo, index *int, addrs func(netDevice string) []netip.Addr) (GIDEntry, error) {
	if index == nil && p.LinkLayer == verbs.InfiniBand {
		index = new(0)
	}
	if index != nil {
		if i := slices.IndexFunc(p.GIDs, func(e GIDEntry) bool { return e.Index == *index }); i >= 0 {
			return p.GIDs[i], nil
		}
		return GIDEntry{}, fmt.Errorf("%s has no GID at index %d: choose from %s", p.Name(), *index, describeGIDs(p.GIDs))
	}

	usable := filter(p.GIDs, func(e GIDEntry) bool { return e.RoCEv2 })
	if len(usable) == 0 {
		return GIDEntry{}, fmt.Errorf("%s has no RoCEv2 GID: give %s an IP address, or set --gid-index to one of %s",
			p.Name(), cmp.Or(p.NetDevice, "its Ethernet interface"), describeGIDs(p.GIDs))
	}
	// The table's order is an accident of history, so only ties are left to it.
	rank := func(e GIDEntry) []int {
		ip := e.GID.Addr()
		family, upper := 0, 0
		switch {
		case ip.Is6() && ip.IsLinkLocalUnicast():
			family = 2
		case ip.Is6():
			family = 1
		}
		if e.NetDevice != p.NetDevice { // a VLAN, say
			upper = 1
		}
		own := append(addrs(e.NetDevice), ip)
		return []int{family, upper, slices.Index(own, ip)}
	}
	return slices.MinFunc(usable, func(a, b GIDEntry) int { return slices.Compare(rank(a), rank(b)) }), nil
}

func describeGIDs(table []GIDEntry) string {
	names := make([]string, len(table))
	for i, e := range table {
		var kind string
		switch {
		case e.RoCEv2:
			kind = ", RoCEv2"
		case e.NetDevice != "":
			kind = ", RoCEv1"
		}
		names[i] = fmt.Sprintf("%d (%v%s)", e.Index, e.GID.Addr(), kind)
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}

// interfaceAddrs returns the address that the embedded engine would take on an interface, if there is one.
func interfaceAddrs(name string) []netip.Addr {
	e, err := underlay.Find(name)
	if err != nil {
		return nil
	}
	return []netip.Addr{e.Addr}
}

// findGID returns where e is in a port's table now. An IP address that was
// removed and added again, as when its link went down, can have a new index.
func (d dir) findGID(e GIDEntry) (uint8, error) {
	if now, ok := d.gid(e.Index); ok && now == e {
		return uint8(e.Index), nil
	}
	for _, now := range d.gids() {
		e.Index = now.Index
		if now == e {
			return uint8(e.Index), nil
		}
	}
	return 0, fmt.Errorf("the port no longer has the address %v", e.GID.Addr())
}
