package daemon

import (
	"cmp"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// Planned is what a start would make of a config now.
type Planned struct {
	Config
	// Err is why the start would fail, or with a [provider.NotYet] why the interface would wait. What follows may then be zero.
	Err        error
	Place      provider.Place
	Hosts      *datapath.HostsStatus
	Unresolved []datapath.UnresolvedPeer
	// Memory is the most that its port allocates, for all of its interfaces.
	Memory       int
	FewerWorkers error
}

// Preview plans a start in the calling thread's network namespace, and waits for names for up to limit. It
// opens no port and makes no TAP, so it does not know whether the names of the interfaces are free.
func Preview(configs []Config, limit time.Duration) (all []Planned, err error) {
	host, err := watch(slog.New(slog.DiscardHandler))
	if err != nil {
		return nil, err
	}
	defer host.unwatch()
	g := &Group{surroundings: host}
	// An interface that has its config already waits with a fault, where a new one ends the round with the first.
	var given []*Config
	for _, c := range configs {
		given = append(given, &c)
		g.ifaces = append(g.ifaces, &iface{config: &c, made: tuntap.Config{Name: c.Name}})
	}
	_, err = g.plan(given) // which starts the lookups
	if err != nil {
		return nil, err
	}
	g.cache.Await(limit)
	p, err := g.plan(given)
	if err != nil {
		return nil, err
	}
	for _, w := range p.wants {
		all = append(all, Planned{
			Config: w.Config, Err: cmp.Or(w.why, w.readKey(), w.checkPlace()), Place: w.at.Place,
			Hosts: w.hostsStatus(), Unresolved: unresolved(g.cache, w.names()), Memory: w.memory, FewerWorkers: w.fewerWorkers,
		})
	}
	return all, nil
}

// checkPlace is as much of fit as needs no open port.
func (w *want) checkPlace() error {
	if w.at.NetDevice == 0 {
		return nil
	}
	info := verbs.Port{Name: w.at.Name, GID: w.at.GID, MTU: w.at.MTU, NetDevice: w.at.NetDevice}
	return cmp.Or(datapath.CheckPathMTU(w.Interface.PathMTU, info), checkOverlap(w.Addrs, info))
}

// hostsStatus is nil unless w is on Ethernet.
func (w *want) hostsStatus() *datapath.HostsStatus {
	if w.at.LinkLayer != verbs.Ethernet {
		return nil
	}
	s := &datapath.HostsStatus{Networks: w.hosts.Networks, Peers: w.hosts.Peers}
	for address := range maps.Values(w.Interface.Neighbors) {
		s.Neighbors = append(s.Neighbors, address.GID.Addr())
	}
	slices.SortFunc(s.Neighbors, netip.Addr.Compare)
	s.Neighbors = slices.Compact(s.Neighbors)
	return s
}
