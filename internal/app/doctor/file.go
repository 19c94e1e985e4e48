package doctor

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/app/reach"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// namesLimit is the wait for the names of a file's peers.
const namesLimit = 2 * time.Second

// interfaceFacts are about an interface of a config file.
type interfaceFacts struct {
	daemon.Planned
	running  bool  // a daemon has an interface of that name
	name     error // why no TAP can have it otherwise
	unrouted []netip.Addr
}

// gatherFile plans a start, and examines each port as its interfaces would use it.
func (f *facts) gatherFile(configs []daemon.Config) error {
	planned, err := daemon.Preview(configs, namesLimit)
	if err != nil {
		return err
	}
	var places []provider.Place
	for _, p := range planned {
		i := interfaceFacts{Planned: p, running: slices.ContainsFunc(f.host.daemons, func(s datapath.Status) bool { return s.Name == p.Name })}
		if !i.running {
			i.name = tuntap.CheckName(p.Name)
		}
		i.findRoutes()
		f.interfaces = append(f.interfaces, i)
		if p.Place.Name != "" && !slices.Contains(places, p.Place) {
			places = append(places, p.Place)
		}
	}
	for _, place := range places {
		f.gatherPort(place)
	}
	return nil
}

func (i *interfaceFacts) findRoutes() {
	if i.Hosts == nil || len(i.Hosts.Peers) == 0 {
		return
	}
	from, err := provider.FindEndpoint(nameAddress(i.Place.GID.Addr(), i.Place.Name))
	if err != nil { // the port's own section tells of that
		return
	}
	i.unrouted = slices.DeleteFunc(slices.Clone(i.Hosts.Peers), func(to netip.Addr) bool { return reach.FindRoute(from, to).Err == nil })
}

func (f *facts) gatherPort(place provider.Place) {
	var needs cardNeeds
	var device string
	for _, i := range f.interfaces {
		if i.Place == place {
			device, needs.gidIndex = i.Device, i.GIDIndex
			needs.memory, needs.pkeys = max(needs.memory, int64(i.Memory), 1), append(needs.pkeys, i.Interface.PKey)
			needs.add(i.Interface.Mode, len(i.Peers) > 0)
		}
	}
	if place.Provider == verbs.IBV {
		f.cards = append(f.cards, f.host.gatherCard(device, needs))
		return
	}
	e := f.host.gatherEngine(device)
	e.rival = e.running != "" && !slices.ContainsFunc(f.interfaces, func(i interfaceFacts) bool { return i.running })
	f.engines = append(f.engines, e)
}

func (i interfaceFacts) judge() section {
	s := section{name: i.Name, kind: "interface"}
	if i.running {
		s.add(ok, "Name", "a daemon runs it now, and would take the file by a reload")
	} else {
		s.require("Name", i.name, "is free")
	}
	c := i.Interface
	if errors.As(i.Err, new(provider.NotYet)) {
		s.add(fail, "Settings", "it would wait: %v", i.Err)
		return s
	}
	if !s.require("Settings", i.Err, "%s mode, with P_Key %v, on %s", c.Mode, c.PKey, i.Place.Name) {
		return s
	}
	s.add(ok, "Memory", "the buffers of its port take up to %s", size(int64(i.Memory)))
	if i.FewerWorkers != nil {
		s.add(warn, "Workers", "only %d: %v", c.UsableWorkers(), i.FewerWorkers)
	}
	i.judgePeers(&s)
	return s
}

// judgePeers only warns, since a daemon runs on without some of its peers.
func (i interfaceFacts) judgePeers(s *section) {
	for _, u := range i.Unresolved {
		s.add(warn, "Peers", "%s has no address (%s): mend the name, or list the address", u.Name, u.Error)
	}
	for _, addr := range i.unrouted {
		s.add(warn, "Peers", "there is no route to %v: add one with `ip route add`", addr)
	}
	if i.Hosts != nil && len(i.Hosts.Peers) > len(i.unrouted) {
		s.add(ok, "Peers", "%d with an address and a route; add --peer HOST to test the path to one", len(i.Hosts.Peers)-len(i.unrouted))
	}
}
