package underlay

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrNoDevice is wrapped by Find for a name that no interface has.
var ErrNoDevice = errors.New("no device is named")

// Endpoint is an address of a network interface.
type Endpoint struct {
	Addr  netip.Addr
	Name  string
	Index int
	MTU   int
}

// Find resolves an interface's name or one of the host's addresses, in the
// calling thread's namespace. Of an interface's addresses it takes the primary
// IPv4 one, else a global IPv6 one, else the link-local one.
func Find(device string) (Endpoint, error) {
	device = strings.TrimSpace(device)
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return Endpoint{}, fmt.Errorf("list network interfaces: %w", err)
	}
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return Endpoint{}, fmt.Errorf("list addresses: %w", err)
	}
	slices.SortStableFunc(addrs, func(a, b netlink.Addr) int { return rank(a) - rank(b) })

	wanted, notAddr := netip.ParseAddr(device)
	var names []string
	for _, link := range links {
		l := link.Attrs()
		names = append(names, l.Name)
		named := l.Name == device || slices.Contains(l.AltNames, device)
		at := slices.IndexFunc(addrs, func(a netlink.Addr) bool {
			return a.LinkIndex == l.Index &&
				(named || addrOf(a) == wanted.Unmap().WithZone("") && (wanted.Zone() == "" || wanted.Zone() == l.Name))
		})
		switch {
		case !named && at < 0:
			continue
		case l.Flags&net.FlagUp == 0:
			return Endpoint{}, fmt.Errorf("%s is down: run `ip link set %s up`", l.Name, l.Name)
		case at < 0:
			return Endpoint{}, fmt.Errorf("%s has no IP address, which RoCEv2 needs: run `ip addr add ADDRESS/LENGTH dev %s`", l.Name, l.Name)
		}
		return Endpoint{Addr: addrOf(addrs[at]), Name: l.Name, Index: l.Index, MTU: l.MTU}, nil
	}
	if notAddr == nil {
		return Endpoint{}, fmt.Errorf("no interface here has the address %v: give --device one that `ip addr` shows", wanted)
	}
	if p, err := netip.ParsePrefix(device); err == nil {
		return Endpoint{}, fmt.Errorf("%v has a prefix length: give --device an address of this host without /%d", p, p.Bits())
	}
	return Endpoint{}, fmt.Errorf("%w %q: give --device one of %s", ErrNoDevice, device, strings.Join(names, ", "))
}

func addrOf(a netlink.Addr) netip.Addr {
	addr, _ := netip.AddrFromSlice(a.IP)
	return addr.Unmap()
}

// rank orders addresses by how well they serve as a lasting GID.
func rank(a netlink.Addr) int {
	var r int
	switch addr := addrOf(a); {
	case a.Flags&unix.IFA_F_DADFAILED != 0: // another host has it
		r = 8
	case addr.Is6() && addr.IsLinkLocalUnicast():
		r = 6
	case addr.Is6():
		r = 4
	case a.Scope != unix.RT_SCOPE_UNIVERSE: // such as zeroconf's, which the kernel lists first
		r = 2
	}
	// For IPv6 the secondary flag means a temporary address.
	if a.Flags&(unix.IFA_F_SECONDARY|unix.IFA_F_DEPRECATED) != 0 {
		r++
	}
	return r
}
