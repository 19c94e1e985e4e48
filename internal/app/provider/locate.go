package provider

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

// NotYet is an error that the host may well cure by itself, as when a device or its address comes late.
type NotYet struct{ Err error }

func (e NotYet) Error() string { return e.Err.Error() }
func (e NotYet) Unwrap() error { return e.Err }

// Place is a port, by whichever name it was asked for. If any of it changes, the port has to be opened anew.
type Place struct {
	Provider  verbs.Provider
	Name      string
	GID       verbs.GID
	LinkLayer verbs.LinkLayer
	// On Ethernet, these are the index of the network interface, and the path MTU that fits in that.
	NetDevice int
	MTU       verbs.MTU
	siblings  underlay.Siblings // the embedded engine's
}

// Location is a place with the way to open it.
type Location struct {
	Place
	endpoint underlay.Endpoint // the embedded engine's
	entry    ibv.GIDEntry      // a card's
}

// Open opens the port, with all of c but its device and GID index.
func (l Location) Open(c Config) (verbs.Device, error) {
	if l.Provider == verbs.IBV {
		return ibv.Open(ibv.Config{Device: l.Name, GIDIndex: &l.entry.Index, Memory: c.Memory, Budget: c.Budget})
	}
	device, err := soft.OpenAt(l.endpoint, soft.Config{NoOffload: c.NoOffload})
	if err != nil {
		return nil, err
	}
	return device, nil
}

// Present reports whether the place's devices still exist, whether or not they work.
func (p Place) Present() bool {
	if p.NetDevice != 0 {
		if _, err := netlink.LinkByIndex(p.NetDevice); errors.As(err, new(netlink.LinkNotFoundError)) {
			return false
		}
	}
	return p.Provider != verbs.IBV || ibv.Present(p.Name)
}

// Locate returns the port that c stands for now, in the calling thread's network namespace.
//
// A port that was at last keeps its address while it can, since peers know it by that. Without it, it takes
// none of a worse kind, which they would not reach. It moves to a better kind from a link-local address,
// and from any other until it has settled: at boot, DHCP's may follow that of a router's advertisement.
// A floating address is kept only until there is another.
func Locate(c Config, last Location, settled bool) (Location, error) {
	locate := locateEngine
	if ibv.IsDevice(c.Device) {
		locate = locateCard
	}
	best, held, err := locate(c, last)
	was, now := kindOf(last.GID.Addr()), kindOf(best.GID.Addr())
	ownHasCome := err == nil && held.endpoint.Floating && !best.endpoint.Floating && now <= was
	switch {
	case held.Name != "" && !ownHasCome && (err != nil || now >= was || settled && was != linkLocalIPv6 && was != linkLocalIPv4):
		return held, nil //nolint:nilerr // the address that it has needs no other
	case err == nil && last.Name != "" && best.LinkLayer == verbs.Ethernet && now > was:
		return best, NotYet{fmt.Errorf("%s has lost the address %v: give it that or another of the same family, or name the one that it has as the device", best.Name, last.GID.Addr())}
	}
	return best, err
}

// Outranks reports whether p has a better kind of address than another place on Ethernet.
func (p Place) Outranks(other Place) bool {
	return other.LinkLayer == verbs.Ethernet && kindOf(p.GID.Addr()) < kindOf(other.GID.Addr())
}

// addressKind orders addresses by how many hosts are likely to reach them, the best first.
type addressKind int

const (
	globalIPv4 addressKind = iota
	linkLocalIPv4
	globalIPv6
	linkLocalIPv6
)

func kindOf(a netip.Addr) (kind addressKind) {
	if !a.Is4() {
		kind = globalIPv6
	}
	if a.IsLinkLocalUnicast() {
		kind++
	}
	return kind
}

// locateEngine returns where a new engine would be, and where last's address is now if that belongs to the device.
func locateEngine(c Config, last Location) (best, held Location, err error) {
	device := strings.TrimSpace(c.Device)
	e, err := FindEndpoint(device)
	if err != nil && canName(device) {
		err = NotYet{err}
	}
	// A port of a bridge or a bond leaves its addresses and its packets to its master.
	masters := mastersOf(device)
	for _, master := range masters {
		if above, aboveErr := underlay.Find(master); aboveErr == nil && (err != nil || kindOf(above.Addr) <= kindOf(e.Addr)) {
			e, err = above, nil
		}
	}
	if err == nil && c.GIDIndex != nil {
		return best, held, fmt.Errorf("--gid-index is for RDMA ports, and %s is a network interface: to choose an address, give it to --device", e.Name)
	}
	if err == nil {
		best, err = engineAt(e), ibv.CheckUDPPort(e)
	}
	if last.Provider != verbs.Soft || best.GID == last.GID {
		return best, held, err
	}
	// The device may have been renamed, or be a port of Open vSwitch, whose addresses are on no master.
	if kept, keptErr := underlay.Find(last.GID.Addr().String()); keptErr == nil {
		bare := err != nil || kindOf(e.Addr) > kindOf(kept.Addr)
		if kept.Index == e.Index || bare && (kept.Index == last.NetDevice || len(masters) > 0) {
			held = engineAt(kept)
		}
	}
	return best, held, err
}

func engineAt(e underlay.Endpoint) Location {
	return Location{Place: Place{verbs.Soft, e.Name, verbs.GIDFromAddr(e.Addr), verbs.Ethernet, e.Index, soft.PathMTU(e.MTU), e.Siblings}, endpoint: e}
}

// canName reports whether a host could ever have a device of that name or address.
func canName(device string) bool {
	const longestAltName = 127
	if addr, err := netip.ParseAddr(device); err == nil {
		return !addr.IsMulticast() && !addr.IsUnspecified()
	}
	return device != "" && len(device) <= longestAltName && !strings.ContainsFunc(device, tuntap.ForbiddenInName)
}

// mastersOf returns the bridge or bond that a device is a port of, and those above that. A VRF takes no addresses.
func mastersOf(device string) (names []string) {
	link, err := netlink.LinkByName(device)
	for err == nil && link.Attrs().MasterIndex != 0 {
		link, err = netlink.LinkByIndex(link.Attrs().MasterIndex)
		if err == nil && link.Type() != "vrf" {
			names = append(names, link.Attrs().Name)
		}
	}
	return names
}

// locateCard is locateEngine for an RDMA port.
func locateCard(c Config, last Location) (best, held Location, err error) {
	port, entry, err := ibv.Locate(ibv.Config{Device: c.Device, GIDIndex: c.GIDIndex})
	if err != nil && last.Provider == verbs.IBV { // the device's other port may have become active too
		if same, sameEntry, sameErr := ibv.Locate(ibv.Config{Device: last.Name, GIDIndex: c.GIDIndex}); same.Number != 0 {
			port, entry, err = same, sameEntry, sameErr
		}
	}
	if errors.As(err, new(ibv.Misnamed)) {
		return best, held, err
	}
	if port.Verbs.Err != nil {
		return best, held, NotYet{port.Verbs.Err}
	}
	if at := slices.IndexFunc(port.GIDs, func(e ibv.GIDEntry) bool {
		return e.GID == last.GID && e.RoCEv2 == last.entry.RoCEv2 && (e.NetDevice == last.entry.NetDevice || e.NetDevice == entry.NetDevice)
	}); at >= 0 && port.Name() == last.Name && entry.GID != last.GID {
		held = cardAt(port, port.GIDs[at])
	}
	if err == nil && port.LinkLayer == verbs.InfiniBand {
		err = port.UMAD.Err
	}
	if err != nil {
		return best, held, NotYet{err}
	}
	return cardAt(port, entry), held, nil
}

func cardAt(port ibv.PortInfo, entry ibv.GIDEntry) Location {
	l := Location{Place: Place{Provider: verbs.IBV, Name: port.Name(), GID: entry.GID, LinkLayer: port.LinkLayer}, entry: entry}
	if port.LinkLayer == verbs.Ethernet {
		if link, err := netlink.LinkByName(entry.NetDevice); err == nil {
			l.NetDevice, l.MTU = link.Attrs().Index, soft.PathMTU(link.Attrs().MTU)
		}
	}
	return l
}
