package underlay

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
)

// ErrNoDevice is wrapped by Find for a name that no interface has.
var ErrNoDevice = errors.New("no device is named")

// Endpoint is an address of a network interface.
type Endpoint struct {
	Addr  netip.Addr
	Name  string
	Index int
	MTU   int
	// Routed says that the interface carries nothing, as lo does. MTU is then that of the uplinks.
	Routed bool
	// Subnet has the hosts that are reached by this interface, whichever the routes prefer. It may be zero.
	Subnet netip.Prefix
	Siblings
	// VRF is the index of the one that the interface is in, or 0.
	VRF int
	// Floating says that the address is one that moves between hosts.
	Floating bool
}

// Find resolves an interface's name or one of the host's addresses, in the calling thread's namespace. Of an
// interface's addresses it takes an IPv4 one, else a global IPv6 one, else the link-local one, and of those the one most likely to stay.
func Find(device string) (Endpoint, error) {
	device = strings.TrimSpace(device)
	list, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return Endpoint{}, fmt.Errorf("list network interfaces: %w", err)
	}
	addrs, err := listAddresses()
	if err != nil {
		return Endpoint{}, fmt.Errorf("list addresses: %w", err)
	}

	wanted, notAddr := netip.ParseAddr(device)
	var names []string
	for _, link := range list {
		l := link.Attrs()
		names = append(names, l.Name)
		named := l.Name == device || slices.Contains(l.AltNames, device)
		at := slices.IndexFunc(addrs, func(a address) bool {
			return a.link == l.Index &&
				(named || a.addr == wanted.Unmap().WithZone("") && (wanted.Zone() == "" || wanted.Zone() == l.Name))
		})
		switch {
		case !named && at < 0:
			continue
		case l.Flags&net.FlagUp == 0:
			return Endpoint{}, fmt.Errorf("%s is down: run `ip link set %s up`", l.Name, l.Name)
		case at < 0:
			return Endpoint{}, fmt.Errorf("%s has no IP address, which RoCEv2 needs: run `ip addr add ADDRESS/LENGTH dev %s`", l.Name, l.Name)
		}
		return describe(link, addrs[at], list, addrs)
	}
	if notAddr == nil {
		return Endpoint{}, fmt.Errorf("no interface here has the address %v: give --device one that `ip addr` shows", wanted)
	}
	if p, err := netip.ParsePrefix(device); err == nil {
		return Endpoint{}, fmt.Errorf("%v has a prefix length: give --device an address of this host without /%d", p, p.Bits())
	}
	return Endpoint{}, fmt.Errorf("%w %q: give --device one of %s", ErrNoDevice, device, strings.Join(names, ", "))
}

func describe(link netlink.Link, a address, list []netlink.Link, addrs []address) (_ Endpoint, err error) {
	all, l := links{}, link.Attrs()
	for _, other := range list {
		all[other.Attrs().Index] = other
	}
	e := Endpoint{Addr: a.addr, Name: l.Name, Index: l.Index, MTU: l.MTU, VRF: all.vrfOf(link)}
	switch {
	case !carriesNothing(link):
		e.Subnet, e.Floating = a.subnet, a.floats(addrs)
		e.Siblings = findSiblings(e, addrs)
	case !a.addr.IsLoopback():
		e.Routed = true
		e.MTU, err = all.routedMTU(e)
	}
	if err != nil {
		return Endpoint{}, err
	}
	return e, nil
}
