package daemon

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/app/provider"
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

	ctx context.Context
	// fail ends the loop, and so all of the port's interfaces, for a reason. It is for any goroutine.
	fail    context.CancelCauseFunc
	started <-chan struct{} // the group's: from then on the loop runs, or is about to
	stopped chan struct{}

	following sync.WaitGroup
	relay     atomic.Pointer[underlay.Plain] // from when an interface first lists peers

	mu      sync.Mutex
	subnets []netip.Prefix                         // of the device beneath the embedded engine
	hosts   map[*datapath.Interface]datapath.Hosts // as configured
}

// openPort opens the port that w is for.
func (g *Group) openPort(w *want) (*port, error) {
	open := w.Open
	if open == nil {
		open = provider.Open
	}
	c := provider.Config{Device: w.Device, GIDIndex: w.GIDIndex, Memory: w.memory, NoOffload: w.NoOffload}
	if w.place.Provider == verbs.Soft {
		if now, err := provider.Locate(c); err == nil && now != w.place {
			c.Device = w.place.GID.Addr().String() // which is no longer the device's primary address
		}
	}
	device, err := open(c)
	if err != nil {
		return nil, err
	}
	if _, err := w.checkDevice(device.Port()); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	if w.Wrap != nil {
		device = w.Wrap(device)
	}
	p := &port{
		info: device.Port(), place: w.place, settings: w.settings,
		started: g.started, stopped: make(chan struct{}), hosts: map[*datapath.Interface]datapath.Hosts{},
	}
	config := datapath.PortConfig{CM: w.CM, Log: g.log, Pathd: w.Pathd, PathdKey: w.settings.pathdKey}
	if w.place.Provider == verbs.IBV {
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
	if p.place.Provider == verbs.Soft {
		if err := p.followSubnets(g.home, g.log); err != nil {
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
	p.following.Wait()
	return p.Close()
}

// admit lets in an interface's hosts, and the port's subnets.
func (p *port) admit(ifc *datapath.Interface, hosts datapath.Hosts) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hosts[ifc] = hosts
	ifc.SetHosts(p.withSubnets(hosts), p.relay.Load())
}

func (p *port) withSubnets(hosts datapath.Hosts) datapath.Hosts {
	return datapath.Hosts{Peers: hosts.Peers, Networks: slices.Concat(p.subnets, hosts.Networks)}
}
