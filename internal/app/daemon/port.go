package daemon

import (
	"os"

	"golang.org/x/sys/unix"

	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/sys/nlevent"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/verbs"
)

// portSettings are those that hold for all of a port's interfaces.
type portSettings struct {
	noOffload bool
	cm        datapath.CMTransport
	pathd     verbs.GID
	pathdKey  pathd.Key
}

// port is an open device with its loop.
type port struct {
	*datapath.Port
	info     verbs.Port
	place    provider.Place
	settings portSettings
	// mayGrow is any goroutine's word that there is memory for a larger one. A round takes it as outgrown before it begins.
	mayGrow  atomic.Bool
	outgrown bool

	ctx context.Context
	// fail ends the loop, and so all of the port's interfaces, for a reason. It is for any goroutine.
	fail    context.CancelCauseFunc
	started <-chan struct{} // the group's: from then on the loop runs, or is about to
	stopped chan struct{}

	following sync.WaitGroup
	relay     atomic.Pointer[underlay.Plain] // from when an interface first lists peers
	uevents   *os.File                       // on a card
}

// ports are a daemon's.
type ports []*port

func (all ports) at(place provider.Place) *port {
	for _, p := range all {
		if p.place == place {
			return p
		}
	}
	return nil
}

func (p *port) suits(w *want) bool {
	return p.place == w.at.Place && p.settings == w.settings && !p.outgrown
}

// openPort opens the port that w is for.
func (g *Group) openPort(w *want) (*port, error) {
	open := w.Open
	if open == nil {
		open = w.at.Open
	}
	c := provider.Config{Device: w.Device, GIDIndex: w.GIDIndex, Memory: w.memory, Budget: max(w.Budget.Total(), 1), NoOffload: w.NoOffload}
	device, err := open(c)
	if err != nil {
		return nil, err
	}
	if err := w.checkDevice(device.Port()); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	if w.Wrap != nil {
		device = w.Wrap(device)
	}
	p := &port{
		info: device.Port(), place: w.at.Place, settings: w.settings,
		started: g.started, stopped: make(chan struct{}),
	}
	config := datapath.PortConfig{Budget: w.Budget, CM: w.CM, Log: g.log, GIDChanged: g.changed, Pathd: w.Pathd, PathdKey: w.settings.pathdKey}
	if w.at.Provider == verbs.IBV {
		config.KernelGroups = kernelGroups(p.info, g.home, g.log)
	}
	p.Port, err = datapath.NewPort(device, config)
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	p.ctx, p.fail = context.WithCancelCause(context.Background())
	if closed(g.started) {
		g.helpers.Go(p.run)
	}
	if p.place.Provider == verbs.IBV {
		// Some drivers tell nobody of a device's removal but udev, and cannot be unloaded until it is closed.
		const fromKernel = 1
		p.uevents, err = nlevent.Listen(g.woken, unix.NETLINK_KOBJECT_UEVENT, fromKernel)
		if err != nil {
			return nil, errors.Join(err, p.close())
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ports = append(g.ports, p)
	return p, nil
}

func (p *port) run() {
	p.fail(p.Run(p.ctx))
	close(p.stopped)
}

func (p *port) stop() {
	if p.fail(nil); closed(p.started) {
		<-p.stopped
	}
}

func (p *port) close() error {
	p.stop()
	if socket := p.relay.Load(); socket != nil {
		_ = socket.Close() // nothing waits in it to be sent
	}
	if p.uevents != nil {
		_ = p.uevents.Close()
	}
	p.following.Wait()
	return p.Close()
}
