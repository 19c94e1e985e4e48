package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// settleTime is how long after a device's first address a better kind may still replace it.
const settleTime = time.Minute

// want is a config with all that it names looked up, for one round of reconciling.
type want struct {
	Config
	given *Config // as the operator gave it
	index int     // of that, among the others
	// fresh says that the interface has not had this config before, and strict that the operator has just given
	// it, and so is there to hear of a fault and to mend it. Otherwise an interface with a fault waits.
	fresh, strict bool
	iface         *iface // nil until it has one
	why           error  // it cannot run now

	at           provider.Location // the last that it had, if it has none now
	settings     portSettings
	hosts        datapath.Hosts
	workersGiven bool  // and not the default
	fewerWorkers error // why it has fewer than it might
	memory       int   // the most that its port allocates, for all of its interfaces
}

// fail takes a fault of w's, or nil, and returns it if the round has to end for it.
// A reload may add an interface that waits, but does not make one wait that runs.
func (w *want) fail(err error) error {
	runs := w.iface != nil && w.iface.attached() != nil
	if err == nil || !w.strict || !runs && errors.As(err, new(provider.NotYet)) {
		w.why = cmp.Or(w.why, err)
		return nil
	}
	if known, ok := errors.AsType[*ConfigError](err); ok {
		return &ConfigError{w.index, known.Setting, known.Err}
	}
	return &ConfigError{Index: w.index, Err: err}
}

// sighting is where a device was last found.
type sighting struct {
	provider.Location
	first   time.Time // that it was found at all
	err     error     // why it is not found now
	lingers bool      // it is not, but its port stays open
}

// plan is what the interfaces are to be, given the host as it is now. Making it changes nothing.
type plan struct {
	*Group
	wants        []*want
	seen         map[spelling]sighting
	taps         map[string]tuntap.Link // of the children that are new
	stillNoticed map[string]time.Time
	left         []unserved
}

func (g *Group) plan(configs []*Config) (*plan, error) {
	p := &plan{Group: g, seen: map[spelling]sighting{}, taps: map[string]tuntap.Link{}, stillNoticed: map[string]time.Time{}}
	for n, c := range p.addChildren(configs) {
		w := &want{Config: *c, given: c, index: n, iface: g.named(c.Name)}
		w.fresh = w.iface == nil || w.iface.config != c
		w.strict = w.fresh && c.parent == nil
		w.Interface.Workers = cmp.Or(c.Interface.Workers, defaultWorkers(c.Interface.SRQ))
		w.workersGiven, w.Interface.FixedMTU = c.Interface.Workers != 0 && c.parent == nil, cmp.Or(c.parent, c).MTU != 0
		if err := w.fail(p.locate(w)); err != nil {
			return nil, err
		}
		p.wants = append(p.wants, w)
	}
	p.awaitNames()

	// Of two that turn out to conflict, one that runs there comes first, but a child yields to any that is configured.
	stays := func(w *want) bool {
		a := w.attachment()
		return w.parent == nil && !w.fresh && a != nil && a.port.place == w.at.Place
	}
	sharing := map[provider.Place][]*Config{}
	for _, first := range []bool{true, false} {
		for _, w := range p.wants {
			if w.why != nil || stays(w) != first {
				continue
			}
			if err := w.fail(p.check(w, sharing[w.at.Place])); err != nil {
				return nil, err
			}
			if w.why == nil {
				sharing[w.at.Place] = append(sharing[w.at.Place], w.given)
			}
		}
	}
	return p, p.fitMemory()
}

func (w *want) attachment() *attachment {
	if w.iface == nil {
		return nil
	}
	return w.iface.attached()
}

func (p *plan) locate(w *want) error {
	if w.iface == nil && w.parent == nil {
		if err := tuntap.CheckName(w.Name); err != nil {
			return inSetting("name", err)
		}
	}
	w.settings = portSettings{noOffload: w.NoOffload, cm: w.CM, pathd: w.Pathd, pathdKey: w.pathdKey}
	s, known := p.seen[w.spelling()]
	if !known {
		s = p.look(&w.Config)
		p.seen[w.spelling()] = s
	}
	w.at = s.Location
	return inSetting("device", s.err)
}

// look finds a device. A port that is open stays so while its device exists and there is no other place for it,
// since a link that is down or lacks its address usually comes back as it was.
func (p *plan) look(c *Config) sighting {
	if c.Open != nil {
		return sighting{Location: provider.Location{Place: provider.Place{Name: c.Device}}}
	}
	s := p.sightings[c.spelling()]
	at, err := provider.Locate(provider.Config{Device: c.Device, GIDIndex: c.GIDIndex}, s.Location, time.Since(s.first) > settleTime)
	switch {
	case err == nil:
		return sighting{Location: at, first: cmp.Or(s.first, time.Now())}
	case p.ports.at(s.Place) != nil && s.Present() && !errors.Is(err, underlay.ErrNoUplink): // which the device's own carrier does not show
		return sighting{Location: s.Location, first: s.first, lingers: true}
	}
	s.err, s.lingers = err, false
	return s
}

func (p *plan) awaitNames() {
	fresh := false
	for _, w := range p.wants {
		for _, name := range w.names() {
			_, _ = p.cache.Addrs(name)
			fresh = fresh || w.strict
		}
	}
	if fresh {
		p.cache.Await(firstAnswer)
	}
}

// check returns why w cannot run where it was found, beside others.
func (p *plan) check(w *want, others []*Config) error {
	switch card := w.at.Provider == verbs.IBV; {
	case card && len(w.Allow) > 0:
		return inSetting("allow", fmt.Errorf("--allow is for the embedded engine, and %s is an RDMA port, whose card takes packets from any host: leave it out, and use partitions or the switch's filters", w.Device))
	case card && w.NoOffload:
		return inSetting("no-udp-offload", fmt.Errorf("--no-udp-offload is for the embedded engine, and %s is an RDMA port: leave it out", w.Device))
	case w.at.LinkLayer == verbs.InfiniBand && len(w.Peers) > 0:
		return inSetting("peer", fmt.Errorf("--peer is for Ethernet, and %s is on InfiniBand, where hosts find each other by the broadcast group: leave it out", w.Device))
	}
	if err := w.checkSL(); err != nil {
		return inSetting("sl", err)
	}
	err := w.findHosts(p.cache)
	// A device without its address has no subnets for now, and a host may be too short of memory to list them.
	unknown := p.seen[w.spelling()].lingers || errors.As(err, new(syscall.Errno))
	if a := w.attachment(); unknown && !w.fresh && a != nil && a.port.place == w.at.Place {
		w.hosts, err = a.want.hosts, nil
	}
	if err != nil {
		return inSetting("peer", err)
	}
	if err := inSetting(w.checkSharing(others)); err != nil {
		return err
	}
	if port := p.ports.at(w.at.Place); port != nil && port.settings == w.settings {
		return w.fit(port)
	}
	return nil
}

// fit returns why an open port will not do for w. A path MTU that the device has ceased to carry gives way.
func (w *want) fit(p *port) error {
	if !w.strict {
		w.Interface.PathMTU = min(w.Interface.PathMTU, p.info.MTU)
	}
	if err := p.Check(w.Interface); err != nil {
		return inSetting("path-mtu", err)
	}
	if err := w.checkDevice(p.info); err != nil {
		return err
	}
	if a := w.attachment(); p.info.NetDevice == 0 || a != nil && a.port == p && slices.Equal(a.want.Addrs, w.Addrs) {
		return nil
	}
	return inSetting("addr", checkOverlap(w.Addrs, p.info))
}

// checkDevice returns what a device lacks that w needs.
func (w *want) checkDevice(info verbs.Port) error {
	if err := provider.CheckSRQ(info); err != nil && w.Interface.Mode != datapath.Datagram {
		return inSetting("mode", err)
	}
	if len(w.Peers) == 0 {
		return inSetting("peer", provider.CheckMulticast(info))
	}
	return nil
}

// readKey reads the file that c names, which a reload does again.
func (c *Config) readKey() (err error) {
	if c.PathdKeyFile == "" {
		return nil
	}
	c.pathdKey, err = pathd.ReadKey(c.PathdKeyFile)
	if err != nil {
		return fmt.Errorf("--pathd-key-file: %w", err)
	}
	return nil
}
