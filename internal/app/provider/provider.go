// Package provider opens the device that an operator names, on a card or on the embedded engine.
package provider

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

const lookupTimeout = 5 * time.Second

// Config says what to open.
type Config struct {
	// Device is a network interface or a local address, for the embedded engine, or an RDMA port.
	Device string

	// These are for RDMA ports: see [ibv.Config].
	GIDIndex *int
	Memory   int

	// NoOffload is for the embedded engine: see [soft.Config].
	NoOffload bool
}

// Place is a port, by whichever name it was asked for.
type Place struct {
	Provider  verbs.Provider
	Name      string
	GID       verbs.GID
	LinkLayer verbs.LinkLayer
}

// Locate returns the port that Open would open.
func Locate(c Config) (Place, error) {
	if ibv.IsDevice(c.Device) {
		port, entry, err := ibv.Locate(ibv.Config{Device: c.Device, GIDIndex: c.GIDIndex})
		return Place{verbs.IBV, port.Name(), entry.GID, port.LinkLayer}, err
	}
	endpoint, err := FindEndpoint(c.Device)
	if err == nil && c.GIDIndex != nil {
		err = fmt.Errorf("--gid-index is for RDMA ports, and %s is a network interface: to choose an address, give it to --device", endpoint.Name)
	}
	if err == nil {
		err = ibv.CheckUDPPort(endpoint)
	}
	return Place{verbs.Soft, endpoint.Name, verbs.GIDFromAddr(endpoint.Addr), verbs.Ethernet}, err
}

// Open opens the provider that the device's name calls for, and never the other in its place.
func Open(c Config) (verbs.Device, error) {
	if ibv.IsDevice(c.Device) {
		return ibv.Open(ibv.Config{Device: c.Device, GIDIndex: c.GIDIndex, Memory: c.Memory})
	}
	if _, err := Locate(c); err != nil {
		return nil, err
	}
	device, err := soft.Open(soft.Config{Device: c.Device, NoOffload: c.NoOffload})
	if err != nil {
		return nil, err
	}
	return device, nil
}

// CheckSRQ returns why a port cannot run connected mode, with the cure, or nil.
func CheckSRQ(p verbs.Port) error {
	if p.MaxSRQDepth == 0 {
		return fmt.Errorf("%s has no shared receive queues, which connected mode needs: use --mode datagram", p.Name)
	}
	return nil
}

// CheckMulticast returns why a port's hosts cannot find each other unless they are listed, with the cure, or nil.
func CheckMulticast(p verbs.Port) error {
	if p.NoMulticast && p.LinkLayer == verbs.Ethernet {
		return fmt.Errorf("%s has no multicast, so no other host could be found: list the hosts of the link with --peer, here and on each of them", p.Name)
	}
	return nil
}

// Emulated reports whether software does a card's work at p: the embedded engine,
// or a kernel driver on top of a network interface, as rxe and siw are.
func Emulated(p verbs.Port) bool {
	if p.Provider == verbs.Soft {
		return true
	}
	device, _, _ := strings.Cut(p.Name, ":")
	_, err := os.Stat(filepath.Join("/sys/class/infiniband", device, "parent"))
	return err == nil
}

// FindEndpoint is [underlay.Find], with the host's RDMA ports among the choices for a device that was not found.
func FindEndpoint(device string) (underlay.Endpoint, error) {
	endpoint, err := underlay.Find(device)
	if !errors.Is(err, underlay.ErrNoDevice) {
		return endpoint, err
	}
	var names []string
	for _, p := range ibv.Ports() {
		names = append(names, p.Name())
	}
	if len(names) > 0 {
		err = fmt.Errorf("%w, or the RDMA port %s", err, strings.Join(names, " or "))
	}
	return endpoint, err
}

// ResolvePeers turns names and addresses into addresses of self's family, less this host's own.
func ResolvePeers(hosts []string, self netip.Addr) ([]netip.Addr, error) {
	own, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("list this host's addresses: %w", err)
	}
	isOwn := func(a netip.Addr) bool {
		// Debian's /etc/hosts gives a host's own name a loopback address.
		return a == self || a.IsLoopback() && !self.IsLoopback() || slices.ContainsFunc(own, func(o net.Addr) bool {
			n, ok := o.(*net.IPNet)
			return ok && n.IP.Equal(a.AsSlice())
		})
	}
	var peers []netip.Addr
	for _, name := range hosts {
		ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
		cancel()
		if lookup, ok := errors.AsType[*net.DNSError](err); ok {
			err = errors.New(lookup.Err) // without the name, which it does not quote
		}
		if err != nil {
			return nil, fmt.Errorf("--peer %q has no address (%w): give an IP address, or a name that resolves", name, err)
		}
		for i, a := range addrs {
			addrs[i] = a.Unmap().WithZone("")
		}
		at := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Is4() == self.Is4() })
		switch {
		case slices.ContainsFunc(addrs, isOwn):
		case at < 0:
			return nil, fmt.Errorf("--peer %s cannot be reached from %v: give peers in the device's address family", name, self)
		case !addrs[at].IsGlobalUnicast() && !addrs[at].IsLinkLocalUnicast() && !addrs[at].IsLoopback():
			return nil, fmt.Errorf("--peer %s is not one host: give its address on the underlay", name)
		case !slices.Contains(peers, addrs[at]):
			peers = append(peers, addrs[at])
		}
	}
	return peers, nil
}
