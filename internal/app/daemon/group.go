package daemon

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
)

var errEnded = errors.New("the daemon has ended")

// Group is the interfaces of one daemon, on any number of ports. It holds what the operator
// has asked for, and reconciles what runs with that whenever either it or the host changes.
type Group struct {
	*surroundings
	control *control.Server
	helpers sync.WaitGroup
	started chan struct{} // closed by Run
	ended   chan struct{} // closed once there is no interface left

	// changing is held for a round of reconciling, as long as that takes.
	changing  sync.Mutex
	sightings map[spelling]sighting
	noticed   map[string]time.Time // the TAPs that are not served yet, and since when
	err       error                // of releasing things

	// These are written under both locks, so that a report never waits for a change.
	mu       sync.Mutex
	ports    ports
	ifaces   []*iface
	unserved []unserved
}

// StartGroup makes the interfaces in the calling thread's network namespace. Those that cannot run yet
// wait. If it fails, it leaves nothing behind. Otherwise Run must follow, on any goroutine.
// An error about one of the configs is a [*ConfigError].
func StartGroup(configs []Config, log *slog.Logger) (_ *Group, err error) {
	g := &Group{started: make(chan struct{}), ended: make(chan struct{})}
	g.surroundings, err = watch(log)
	if err != nil {
		return nil, err
	}
	g.control, err = control.Listen()
	if err != nil {
		g.unwatch()
		return nil, err
	}
	if err := g.apply(configs); err != nil {
		g.shutDown()
		g.release()
		return nil, err
	}
	return g, nil
}

// Run carries traffic until ctx ends or all interfaces have been deleted, and then
// releases everything. The first port's loop runs on the calling goroutine.
func (g *Group) Run(ctx context.Context) error {
	g.changing.Lock()
	close(g.started)
	own := func() {}
	for n, p := range g.ports {
		if n == 0 {
			own = p.run
		} else {
			g.helpers.Go(p.run)
		}
	}
	g.launch()
	g.helpers.Go(func() { g.control.Serve(g.Report) })
	g.helpers.Go(func() {
		g.follow(ctx, g.ended, g.heal)
		g.shutDown()
	})
	g.changing.Unlock()

	own()
	<-g.ended
	g.release()
	return g.err
}

func (g *Group) release() {
	g.control.Close()
	g.helpers.Wait()
	g.unwatch()
}

// Apply makes the group what configs describe, and disturbs no interface whose
// config is as it was. If it fails, nothing has changed. It is for any goroutine,
// while Run runs. An error about one of the configs is a [*ConfigError].
func (g *Group) Apply(configs []Config) error {
	<-g.started
	g.changing.Lock()
	defer g.changing.Unlock()
	if closed(g.ended) {
		return errEnded
	}
	defer g.changed() // for another look, if something waits
	g.cache.Refresh()
	return g.home.Do(func() error {
		g.dropEnded()
		err := g.apply(configs)
		if err != nil {
			_ = g.reconcile(g.configs())
		}
		return err
	})
}

func (g *Group) apply(configs []Config) error {
	if err := Check(configs); err != nil {
		return err
	}
	var given []*Config
	for n, c := range configs {
		if err := c.readKey(); err != nil {
			return &ConfigError{n, "pathd-key-file", err}
		}
		if i := g.named(c.Name); i != nil && reflect.DeepEqual(i.config, &c) {
			given = append(given, i.config)
		} else {
			given = append(given, &c)
		}
	}
	return g.reconcile(given)
}

// heal is a round with the configs as they are. It reports whether anything is left that may change with no event.
func (g *Group) heal() (waiting bool) {
	g.changing.Lock()
	defer g.changing.Unlock()
	for _, p := range g.ports {
		p.outgrown = p.mayGrow.Load()
	}
	err := g.home.Do(func() error {
		g.dropEnded()
		return g.reconcile(g.configs())
	})
	if len(g.ifaces) == 0 && !closed(g.ended) {
		close(g.ended)
	}
	return err != nil || g.childrenMayChange() || slices.ContainsFunc(g.ifaces, (*iface).needsLooking)
}

// configs returns what the operator has last asked for, less the interfaces that have been deleted since.
func (g *Group) configs() (all []*Config) {
	for _, i := range g.ifaces {
		if i.config != nil && i.config.parent == nil {
			all = append(all, i.config)
		}
	}
	return all
}

// dropEnded releases the TAPs that have been deleted, and what has failed beneath the others.
func (g *Group) dropEnded() {
	for _, i := range slices.Clone(g.ifaces) {
		if i.tap.Gone() {
			i.log.Info("the interface was deleted")
			g.err = errors.Join(g.err, g.closeIface(i))
		} else if a := i.attached(); a != nil && a.failure() != nil {
			i.fail(a)
		}
	}
	g.closeIdle(nil)
}

// launch starts the goroutines of whatever is new.
func (g *Group) launch() {
	for _, i := range g.ifaces {
		i.start()
	}
}

// Report returns the status of every interface. It is for any goroutine.
func (g *Group) Report() (control.Report, error) {
	g.mu.Lock()
	ifaces, unserved := slices.Clone(g.ifaces), g.unserved
	g.mu.Unlock()
	r := control.Report{Interfaces: []datapath.Status{}}
	for _, i := range ifaces {
		if s, ok := i.status(); ok {
			r.Interfaces = append(r.Interfaces, s)
		}
	}
	for _, u := range unserved {
		r.Interfaces = append(r.Interfaces, portlessStatus(u.link, u.config, u.why))
	}
	if closed(g.ended) {
		return r, errEnded
	}
	return r, nil
}

// Ping returns once every port's loops have had a turn. It is for any goroutine.
func (g *Group) Ping() error {
	g.mu.Lock()
	ports := slices.Clone(g.ports)
	g.mu.Unlock()
	for _, p := range ports {
		p.Ping()
	}
	if closed(g.ended) {
		return errEnded
	}
	return nil
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (g *Group) named(name string) *iface {
	for _, i := range g.ifaces {
		if i.made.Name == name {
			return i
		}
	}
	return nil
}

func (g *Group) closeIface(i *iface) error {
	g.mu.Lock()
	g.ifaces = slices.DeleteFunc(g.ifaces, func(other *iface) bool { return other == i })
	g.mu.Unlock()
	return i.close()
}

// closeIdle closes the ports that serve nothing, but for those that are wanted.
func (g *Group) closeIdle(wanted func(*port) bool) {
	for _, p := range slices.Clone(g.ports) {
		if wanted != nil && wanted(p) || slices.ContainsFunc(g.ifaces, func(i *iface) bool { a := i.attached(); return a != nil && a.port == p }) {
			continue
		}
		g.mu.Lock()
		g.ports = slices.DeleteFunc(g.ports, func(other *port) bool { return other == p })
		g.mu.Unlock()
		if err := p.close(); err != nil {
			g.log.Warn("the port did not close cleanly", "device", p.place.Name, "reason", err)
		}
	}
}

// shutDown stops the loops first, since closing a port is quicker than leaving it.
func (g *Group) shutDown() {
	g.changing.Lock()
	defer g.changing.Unlock()
	for _, p := range g.ports {
		p.fail(nil)
	}
	for _, p := range g.ports {
		p.stop()
	}
	for _, i := range slices.Clone(g.ifaces) {
		g.err = errors.Join(g.err, g.closeIface(i))
	}
	g.closeIdle(nil)
	if !closed(g.ended) {
		close(g.ended)
	}
}
