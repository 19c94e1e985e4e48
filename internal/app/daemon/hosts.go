package daemon

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/names"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// firstAnswer is how long a start or a reload waits for new names, so that those which resolve at once work from the first packet.
	firstAnswer = 500 * time.Millisecond
	// While ARP goes unanswered, the names of hosts that have been silent for silentFor are doubted that often.
	silentFor = 2 * time.Second
)

// hostName matches what a resolver could know. An IP address with a slip in it does not end as a name does.
var hostName = regexp.MustCompile(`^([\w-]{1,63}\.)*[\w-]*[A-Za-z_][\w-]*\.?$`)

// CheckPeer returns why a listed peer can never be a host.
func CheckPeer(peer string) error {
	const longestName = 254
	addr, err := netip.ParseAddr(peer)
	switch {
	case err != nil && (len(peer) > longestName || !hostName.MatchString(peer)):
		return fmt.Errorf("--peer %q has no address: give an IP address, or a host's name", peer)
	case err == nil && !isOneHost(addr.Unmap()):
		return fmt.Errorf("--peer %s is not one host: give its address on the underlay", peer)
	}
	return nil
}

func isOneHost(a netip.Addr) bool {
	return a.IsGlobalUnicast() || a.IsLinkLocalUnicast() || a.IsLoopback()
}

// names returns those of w's peers that have to be looked up.
func (w *want) names() (all []names.Name) {
	for _, peer := range w.Peers {
		if _, err := netip.ParseAddr(peer); err != nil && w.at.Name != "" {
			all = append(all, names.Name{Host: peer, IPv4: w.at.GID.Addr().Is4()})
		}
	}
	return all
}

// findHosts sets with whom w talks: the device's subnets, the allowed networks, and those peers that have an address, less this host.
func (w *want) findHosts(cache *names.Cache) (err error) {
	w.hosts = datapath.Hosts{}
	if w.at.Provider == verbs.Soft {
		w.hosts.Networks, err = listSubnets(w.at.Place)
	}
	w.hosts.Networks = append(w.hosts.Networks, w.Allow...)
	if err != nil || len(w.Peers) == 0 {
		return err
	}
	self := w.at.GID.Addr()
	isOwn, err := ownAddresses(self)
	if err != nil {
		return err
	}
	for _, peer := range w.Peers {
		literal, notLiteral := netip.ParseAddr(peer)
		addrs := []netip.Addr{literal.Unmap().WithZone("")}
		if notLiteral != nil {
			addrs, _ = cache.Addrs(names.Name{Host: peer, IPv4: self.Is4()})
		}
		switch at := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Is4() == self.Is4() && isOneHost(a) }); {
		case slices.ContainsFunc(addrs, isOwn):
		case at < 0 && notLiteral == nil:
			return w.wrongFamily(peer)
		case at >= 0 && !slices.Contains(w.hosts.Peers, addrs[at]):
			w.hosts.Peers = append(w.hosts.Peers, addrs[at])
		}
	}
	return nil
}

func (w *want) wrongFamily(peer string) error {
	self := w.at.GID.Addr()
	err := fmt.Errorf("--peer %s cannot be reached from %v: give peers in the device's address family", peer, self)
	if _, notAddr := netip.ParseAddr(w.spelling().device); notAddr != nil && self.Is6() { // an IPv4 address may follow
		return provider.NotYet{Err: err}
	}
	return err
}

func ownAddresses(self netip.Addr) (isOwn func(netip.Addr) bool, _ error) {
	own, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("list this host's addresses: %w", err)
	}
	return func(a netip.Addr) bool {
		// Debian's /etc/hosts gives a host's own name a loopback address.
		return a == self || a.IsLoopback() && !self.IsLoopback() || slices.ContainsFunc(own, func(o net.Addr) bool {
			n, ok := o.(*net.IPNet)
			return ok && n.IP.Equal(a.AsSlice())
		})
	}, nil
}

// unresolved returns the names that have no address yet.
func unresolved(cache *names.Cache, all []names.Name) (missing []datapath.UnresolvedPeer) {
	for _, name := range all {
		if _, err := cache.Addrs(name); err != nil {
			missing = append(missing, datapath.UnresolvedPeer{Name: name.Host, Error: err.Error()})
		}
	}
	return missing
}

// doubtNames has the names of silent hosts looked up again whenever one may have moved, until ctx ends.
func (a *attachment) doubtNames(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.unanswered:
		}
		all := a.listed()
		if len(all) == 0 {
			continue
		}
		heard := a.ifc.Heard(silentFor)
		for _, name := range all {
			addrs, _ := a.cache.Addrs(name)
			if !slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return heard[verbs.GIDFromAddr(addr)] }) {
				a.cache.Doubt(name)
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(silentFor):
		}
	}
}
