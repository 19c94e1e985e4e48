package daemon

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// want is a config with all that it names looked up.
type want struct {
	Config
	place        provider.Place
	settings     portSettings
	hosts        datapath.Hosts
	workersGiven bool // and not the default
	memory       int  // the most that its port allocates, for all of its interfaces
}

// plan finds every fault of configs that shows without changing anything.
func (g *Group) plan(configs []Config) ([]*want, error) {
	if err := Check(configs); err != nil {
		return nil, err
	}
	var wants []*want
	earlier := map[provider.Place][]Config{}
	for n, c := range configs {
		w := &want{Config: c}
		w.Interface.Workers = cmp.Or(c.Interface.Workers, defaultWorkers(c.Interface.SRQ))
		w.workersGiven, w.Interface.FixedMTU = c.Interface.Workers != 0, c.MTU != 0
		setting, err := g.lookUp(w)
		if err == nil {
			setting, err = w.checkSharing(earlier[w.place])
		}
		if err != nil {
			return nil, &ConfigError{n, setting, err}
		}
		wants = append(wants, w)
		earlier[w.place] = append(earlier[w.place], c)
	}
	g.fitWorkers(wants)
	ports := byPort(wants)
	for _, w := range wants {
		w.memory = int(datapath.MaxMemory(ports[w.place]...))
	}
	cards := 0
	for place := range ports {
		if place.Provider == verbs.IBV {
			cards++
		}
	}
	if cards > 1 || cards == 1 && len(g.ports) > 0 { // a port checks its own needs as it opens
		return wants, checkMemory(wants)
	}
	return wants, nil
}

func byPort(wants []*want) map[provider.Place][]datapath.Config {
	ports := map[provider.Place][]datapath.Config{}
	for _, w := range wants {
		ports[w.place] = append(ports[w.place], w.Interface)
	}
	return ports
}

func (g *Group) lookUp(w *want) (setting string, err error) {
	if w.place, err = g.locate(&w.Config); err != nil {
		return "device", err
	}
	w.settings = portSettings{noOffload: w.NoOffload, cm: w.CM, pathd: w.Pathd}
	if w.PathdKeyFile != "" {
		if w.settings.pathdKey, err = pathd.ReadKey(w.PathdKeyFile); err != nil {
			return "pathd-key-file", fmt.Errorf("--pathd-key-file: %w", err)
		}
	}
	switch card := w.place.Provider == verbs.IBV; {
	case card && len(w.Allow) > 0:
		return "allow", fmt.Errorf("--allow is for the embedded engine, and %s is an RDMA port, whose card takes packets from any host: leave it out, and use partitions or the switch's filters", w.Device)
	case card && w.NoOffload:
		return "no-udp-offload", fmt.Errorf("--no-udp-offload is for the embedded engine, and %s is an RDMA port: leave it out", w.Device)
	case w.place.LinkLayer == verbs.InfiniBand && len(w.Peers) > 0:
		return "peer", fmt.Errorf("--peer is for Ethernet, and %s is on InfiniBand, where hosts find each other by the broadcast group: leave it out", w.Device)
	}
	w.hosts.Networks = w.Allow
	if w.hosts.Peers, err = provider.ResolvePeers(w.Peers, w.place.GID.Addr()); err != nil {
		return "peer", err
	}
	if g.named(w.Name) == nil {
		if err := tuntap.CheckName(w.Name); err != nil {
			return "name", err
		}
	}
	if p := g.portAt(w.place); p != nil && p.settings == w.settings {
		return g.checkPort(w, p)
	}
	return "", nil
}

// locate takes a spelling that is in use to mean what it did, though the device may be down now, or have another primary address.
func (g *Group) locate(c *Config) (provider.Place, error) {
	for _, a := range g.attached {
		if a.want.spelling() == c.spelling() {
			return a.port.place, nil
		}
	}
	if c.Open != nil {
		return provider.Place{Name: c.Device}, nil
	}
	return provider.Locate(provider.Config{Device: c.Device, GIDIndex: c.GIDIndex})
}

// checkPort returns why an open port will not do for w.
func (g *Group) checkPort(w *want, p *port) (setting string, _ error) {
	if err := p.Check(w.Interface); err != nil {
		return "path-mtu", err
	}
	if setting, err := w.checkDevice(p.info); err != nil {
		return setting, err
	}
	if a := g.named(w.Name); p.info.NetDevice == 0 || a != nil && a.port == p && slices.Equal(a.want.Addrs, w.Addrs) {
		return "", nil
	}
	return "addr", checkOverlap(w.Addrs, p.info)
}

// checkDevice returns what a device lacks that w needs.
func (w *want) checkDevice(info verbs.Port) (setting string, _ error) {
	if err := provider.CheckSRQ(info); err != nil && w.Interface.Mode != datapath.Datagram {
		return "mode", err
	}
	if err := provider.CheckMulticast(info); err != nil && len(w.Peers) == 0 {
		return "peer", err
	}
	return "", nil
}

func (g *Group) named(name string) *attachment {
	for _, a := range g.attached {
		if a.want.Name == name {
			return a
		}
	}
	return nil
}

func (g *Group) portAt(place provider.Place) *port {
	for _, p := range g.ports {
		if p.place == place {
			return p
		}
	}
	return nil
}
