package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/tuntap"
)

var errEnded = errors.New("the daemon has ended")

// Group is the interfaces of one daemon, on any number of ports. Each port has a loop of its own.
type Group struct {
	log     *slog.Logger
	home    *namespace.Namespace
	control *control.Server
	helpers sync.WaitGroup
	started chan struct{} // closed by Run
	ended   chan struct{} // closed once there is no interface left

	// changing is held by whoever adds or removes anything, for as long as that takes.
	changing sync.Mutex
	err      error // that ended the last interface

	// These are written under both locks, so that a report never waits for a change.
	mu       sync.Mutex
	ports    []*port
	attached []*attachment
}

// StartGroup makes the interfaces in the calling thread's network namespace. If it
// fails, it leaves nothing behind. Otherwise Run must follow, on any goroutine.
// An error about one of the configs is a [*ConfigError].
func StartGroup(configs []Config, log *slog.Logger) (_ *Group, err error) {
	g := &Group{log: log, started: make(chan struct{}), ended: make(chan struct{})}
	if g.home, err = namespace.Current(); err != nil {
		return nil, err
	}
	if g.control, err = control.Listen(); err == nil {
		if err = g.change(configs); err == nil {
			return g, nil
		}
		g.control.Close()
	}
	g.home.Close()
	return nil, err
}

// Run carries traffic until ctx ends or no interface is left, and then releases
// everything. It returns an error if the last one ended by a failure, such as the
// loss of its device. The first port's loop runs on the calling goroutine.
func (g *Group) Run(ctx context.Context) error {
	g.changing.Lock()
	close(g.started)
	first := g.ports[0]
	for _, p := range g.ports[1:] {
		g.helpers.Go(p.run)
	}
	for _, a := range g.attached {
		g.launch(a)
	}
	g.helpers.Go(func() { g.control.Serve(g.Report) })
	g.helpers.Go(func() {
		select {
		case <-ctx.Done():
			g.shutDown()
		case <-g.ended:
		}
	})
	g.changing.Unlock()

	first.run()
	<-g.ended
	g.control.Close()
	g.helpers.Wait()
	g.home.Close()
	return g.err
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
	defer g.tidy()
	for _, a := range slices.Clone(g.attached) {
		// What has ended just now is to come back.
		if a.tap.Gone() {
			g.lose(a, tuntap.ErrGone)
		} else if err := context.Cause(a.port.ctx); err != nil {
			g.lose(a, err)
		}
	}
	g.closeIdle()
	err := g.home.Do(func() error { return g.change(configs) })
	if err == nil {
		g.err = nil
	}
	return err
}

// Report returns the status of every interface. It is for any goroutine.
func (g *Group) Report() (control.Report, error) {
	g.mu.Lock()
	attached := slices.Clone(g.attached)
	g.mu.Unlock()
	r := control.Report{Interfaces: []datapath.Status{}}
	for _, a := range attached {
		if s, err := a.status(); err == nil { // or else it is ending
			r.Interfaces = append(r.Interfaces, s)
		}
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

// launch starts the goroutines of an interface that is on a port.
func (g *Group) launch(a *attachment) {
	a.start()
	g.helpers.Go(func() {
		err := a.ifc.Wait()
		g.changing.Lock()
		defer g.changing.Unlock()
		if slices.Contains(g.attached, a) { // so it was not asked to end
			g.lose(a, cmp.Or(err, context.Cause(a.port.ctx)))
			g.tidy()
		}
	})
}

// lose releases an interface that has ended by itself.
func (g *Group) lose(a *attachment, cause error) {
	g.detach(a)
	g.lost(a, cause)
}

// lost is lose for an interface that is on no port.
func (g *Group) lost(a *attachment, cause error) {
	switch g.err = nil; {
	case errors.Is(cause, tuntap.ErrGone):
		a.log.Info("the interface was deleted")
	case len(g.attached) > 0:
		a.log.Error("the interface has ended: a reload brings it back", "reason", cause)
	default:
		g.err = cause
	}
	g.err = errors.Join(g.err, a.close())
}

// detach takes an interface off its port. Its TAP stays.
func (g *Group) detach(a *attachment) {
	g.mu.Lock()
	g.attached = slices.DeleteFunc(g.attached, func(other *attachment) bool { return other == a })
	g.mu.Unlock()
	a.detach()
}

func (g *Group) closePort(p *port) error {
	g.mu.Lock()
	g.ports = slices.DeleteFunc(g.ports, func(other *port) bool { return other == p })
	g.mu.Unlock()
	if err := p.close(); err != nil {
		return fmt.Errorf("close %s: %w", p.place.Name, err)
	}
	return nil
}

// closeIdle closes the ports that serve nothing.
func (g *Group) closeIdle() {
	for _, p := range slices.Clone(g.ports) {
		if !slices.ContainsFunc(g.attached, func(a *attachment) bool { return a.port == p }) {
			g.err = errors.Join(g.err, g.closePort(p))
		}
	}
}

// tidy is closeIdle, and ends the group with its last port.
func (g *Group) tidy() {
	if g.closeIdle(); len(g.ports) == 0 && !closed(g.ended) {
		close(g.ended)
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
	for _, a := range slices.Clone(g.attached) {
		g.detach(a)
		g.err = errors.Join(g.err, a.close())
	}
	g.tidy()
}
