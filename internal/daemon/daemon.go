// Package daemon assembles a provider, the datapath and a TAP into a running interface.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/control"
	"github.com/ipoibd/ipoibd/internal/namespace"
	"github.com/ipoibd/ipoibd/internal/provider"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// Config describes one interface and the port beneath it.
type Config struct {
	Name  string
	Addrs []netip.Prefix
	MTU   int // 0 for what suits the mode
	Keep  bool

	Device    string
	GIDIndex  *int           // cards only
	Peers     []string       // embedded engine only
	Allow     []netip.Prefix // embedded engine only
	NoOffload bool           // embedded engine only
	CM        datapath.Carrier
	// Pathd is the GID of a path cache service, or zero. The file, if named, holds its key.
	Pathd        verbs.GID
	PathdKeyFile string

	Interface datapath.Config
	Log       *slog.Logger
	// NoCensus is for a host that has had no TCP connection yet, and so needs none.
	NoCensus bool
	// Wrap, if set, stands between the datapath and the provider, to inject faults.
	Wrap func(verbs.Device) verbs.Device
	// Open, if set, gives the device in the provider's place.
	Open func(provider.Config) (verbs.Device, error)
}

// Daemon is an interface that is ready for traffic.
type Daemon struct {
	log       *slog.Logger
	home      *namespace.Namespace
	port      *datapath.Port
	ifc       *datapath.Interface
	tap       *tuntap.Device
	underlay  *tuntap.Watcher // nil if the port has no network interface
	control   *control.Server
	census    chan struct{}
	teardowns []func() error
	last      datapath.Status
}

// Start makes the interface in the calling thread's network namespace. If it
// fails, it leaves nothing behind. Otherwise Run must follow, on any goroutine.
func Start(c Config) (_ *Daemon, err error) {
	d := &Daemon{log: c.Log, census: make(chan struct{}, 1)}
	defer func() {
		if err != nil {
			_ = d.tearDown() // the first error is the one that helps
		}
	}()
	if d.home, err = namespace.Current(); err != nil {
		return nil, err
	}
	d.atExit(func() error { d.home.Close(); return nil })

	port := datapath.PortConfig{CM: c.CM, Log: c.Log, Alone: noKernelIPoIB, Pathd: c.Pathd}
	if c.PathdKeyFile != "" {
		if port.PathdKey, err = pathd.ReadKey(c.PathdKeyFile); err != nil {
			return nil, fmt.Errorf("--pathd-key-file: %w", err)
		}
	}
	if c.Open == nil {
		c.Open = provider.Open
	}
	device, err := c.Open(provider.Config{
		Device: c.Device, GIDIndex: c.GIDIndex, Memory: int(datapath.MostMemory(c.Interface)), Peers: c.Peers, NoOffload: c.NoOffload,
	})
	if err != nil {
		return nil, err
	}
	if c.Wrap != nil {
		device = c.Wrap(device)
	}
	if d.port, err = datapath.NewPort(device, port); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	d.atExit(d.port.Close)
	c.Interface.Flight = hostFlight()
	if !c.NoCensus {
		c.Interface.SRQ.Census = d.wantCensus
	}
	if d.ifc, err = d.port.AddInterface(c.Interface); err != nil {
		return nil, err
	}
	if index := device.Port().NetDevice; index != 0 {
		if err := checkOverlap(c.Addrs, device.Port()); err != nil {
			return nil, err
		}
		if d.underlay, err = tuntap.Watch(index); err != nil {
			return nil, err
		}
		d.atExit(func() error { d.underlay.Close(); return nil })
	}
	if d.control, err = control.Listen(); err != nil {
		return nil, err
	}
	d.atExit(func() error { d.control.Close(); return nil })

	// The TAP comes last: its MAC follows from the address, and with Keep it cannot be undone.
	if c.MTU == 0 {
		c.MTU = d.ifc.DefaultMTU()
	}
	if d.tap, err = tuntap.Open(tuntap.Config{Name: c.Name, MAC: d.ifc.Address().MAC(), MTU: c.MTU, Addrs: c.Addrs, Keep: c.Keep}); err != nil {
		return nil, err
	}
	d.atExit(d.tap.Close)
	link, err := d.tap.Watcher().Next()
	if err != nil {
		return nil, err
	}
	d.ifc.Serve(d.tap, link)
	return d, nil
}

// noKernelIPoIB asks after the driver, since its interfaces may be in any network namespace.
func noKernelIPoIB() bool {
	_, err := os.Stat("/sys/module/ib_ipoib")
	_, noSysfs := os.Stat("/sys/module")
	return errors.Is(err, os.ErrNotExist) && noSysfs == nil
}

func (d *Daemon) atExit(f func() error) { d.teardowns = append(d.teardowns, f) }

func (d *Daemon) tearDown() (err error) {
	for _, f := range slices.Backward(d.teardowns) {
		err = errors.Join(err, f())
	}
	return err
}

// Run carries traffic until ctx ends or the interface or its device is deleted, and then releases everything.
func (d *Daemon) Run(ctx context.Context) error {
	s := d.ifc.Status()
	d.log.Info("ready", "interface", s.Name, "mac", s.MAC, "mtu", s.MTU, "mode", s.Mode,
		"provider", s.Provider, "device", s.Device, "gid", s.GID, "qpn", s.QPN)

	helpers, stop := context.WithCancel(context.Background())
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var running sync.WaitGroup
	running.Go(func() { d.control.Serve(d.report) })
	running.Go(d.followTAP)
	running.Go(func() { d.takeCensuses(helpers) })
	if d.underlay != nil {
		running.Go(func() { d.followUnderlay(s.DatagramMTU, func() { fail(errDeviceGone) }) })
	}

	err := d.port.Run(ctx)
	d.last = d.ifc.Status()
	if errors.Is(err, tuntap.ErrGone) {
		d.log.Info("the interface was deleted")
		err = nil
	} else if err == nil && errors.Is(context.Cause(ctx), errDeviceGone) {
		err = fmt.Errorf("%s %w", s.Device, errDeviceGone)
	}
	stop()
	d.control.Close()
	d.tap.Watcher().Close()
	if d.underlay != nil {
		d.underlay.Close()
	}
	running.Wait()
	return errors.Join(err, d.tearDown())
}

// Status returns a snapshot of the interface. It is for any goroutine, while Run runs.
func (d *Daemon) Status() (s datapath.Status, err error) {
	err = d.port.Do(func() { s = d.ifc.Status() })
	return s, err
}

// Last returns the interface as it was at the end. Run must have returned.
func (d *Daemon) Last() datapath.Status { return d.last }

func (d *Daemon) report() (control.Report, error) {
	s, err := d.Status()
	return control.Report{Interfaces: []datapath.Status{s}}, err
}
