// Package datapath turns a host's Ethernet frames into IPoIB messages and back.
//
// A [Port] owns a device, and serves its interfaces with one control loop and a
// number of workers. This package assembles them, and is all that others see:
//
//	worker  the packet path; with tx, its buffers, and ud, its datagram QPs
//	conn    connections, and their recovery
//	neigh   peers, ARP and NDP
//	bridge  the guests behind a TAP
//	subnet  paths, groups and keys
//
// The methods of Port and [Interface] are for any goroutine.
package datapath

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/verbs"
)

// ErrClosed is what a port's methods return once it has stopped.
var ErrClosed = loop.ErrClosed

// A port that is stopping goes on sending its last MADs while that gets anywhere:
// it gives up after leaveStall without progress, and after leaveLimit in all.
const (
	leaveStall = time.Second
	leaveLimit = 10 * time.Second
	leavePoll  = 2 * time.Millisecond
)

// Port is a device with the interfaces that it serves.
type Port struct {
	config  PortConfig
	device  verbs.Device
	info    verbs.Port
	control *control
	first   *worker.Worker

	failure context.Context // whose cause is why the port cannot go on
	fail    context.CancelCauseFunc
	loops   sync.WaitGroup
	stopped chan struct{} // closed as Run returns

	mu                sync.Mutex
	workers           []*worker.Worker
	running, stopping bool
}

// NewPort takes charge of a device. If it fails, the device is still the caller's to close.
func NewPort(device verbs.Device, c PortConfig) (_ *Port, err error) {
	if c.random == nil {
		c.random = rand.NewPCG(rand.Uint64(), rand.Uint64())
	}
	if c.Log == nil {
		c.Log = slog.New(slog.DiscardHandler)
	}
	p := &Port{config: c, device: device, info: device.Port(), stopped: make(chan struct{})}
	p.failure, p.fail = context.WithCancelCause(context.Background())
	if c.Pathd != (verbs.GID{}) && p.info.LinkLayer != verbs.InfiniBand {
		return nil, fmt.Errorf("--pathd is for InfiniBand, and %s is on Ethernet, which has no paths to ask for: leave it out", p.info.Name)
	}
	p.control, err = newControl(c, p.info)
	if err != nil {
		return nil, err
	}
	p.first, err = p.newWorker(device)
	if err == nil {
		p.workers = append(p.workers, p.first)
		err = p.control.start(device, p.first)
	}
	if err != nil {
		p.control.Close()
		if p.first != nil {
			p.first.Abandon()
		}
		return nil, err
	}
	return p, nil
}

func (p *Port) newWorker(queue verbs.Queue) (*worker.Worker, error) {
	return worker.New(worker.Config{
		Index: len(p.workers), Queue: queue, Loop: p.config.loop, Control: p.control.Loop, Budget: p.config.Budget,
		PortChanged: func(reregister bool) { p.control.subnet.PortChanged(reregister) }, Fail: p.fail,
	})
}

// needWorkers returns the first count workers, which it adds if need be. They last as long as the port.
func (p *Port) needWorkers(count int) ([]*worker.Worker, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.workers) < count {
		if p.stopping {
			return nil, ErrClosed
		}
		queue, err := p.device.OpenQueue()
		if err != nil {
			return nil, err
		}
		w, err := p.newWorker(queue)
		if err != nil {
			return nil, errors.Join(err, queue.Close())
		}
		p.workers = append(p.workers, w)
		err = errors.Join(w.Connect(p.first), p.control.Do(func() { p.control.workers = append(p.control.workers, w) }))
		if p.running {
			p.loops.Go(func() { p.runLoop(w.Run) })
		}
		if err != nil {
			return nil, err
		}
	}
	return slices.Clone(p.workers[:count]), nil
}

func (p *Port) allWorkers() []*worker.Worker {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.workers)
}

// Loops counts the goroutines that carry the port's work.
func (p *Port) Loops() int { return 1 + len(p.allWorkers()) }

// Check returns why the port cannot serve such an interface, as far as that is known without trying.
func (p *Port) Check(c Config) error { return CheckPathMTU(c.PathMTU, p.info) }

// CheckPathMTU returns why a port cannot carry a path MTU, or nil.
func CheckPathMTU(mtu verbs.MTU, port verbs.Port) error {
	if mtu > port.MTU {
		return fmt.Errorf("path MTU %v is above the %v that %s carries: lower it, or raise the MTU of the network", mtu, port.MTU, port.Name)
	}
	return nil
}

// Run serves the interfaces, with the first worker on the calling goroutine. When ctx ends it tells the peers
// that their connections are over, leaves the subnet's groups, and returns nil. Otherwise it returns the
// reason why it cannot go on. By then nothing uses the TAPs any more. It outlasts its interfaces.
func (p *Port) Run(ctx context.Context) error {
	defer close(p.stopped)
	p.mu.Lock()
	p.running = true
	p.loops.Go(func() { p.runLoop(p.control.run) })
	for _, w := range p.workers[1:] {
		p.loops.Go(func() { p.runLoop(w.Run) })
	}
	p.mu.Unlock()

	p.loops.Go(func() {
		select {
		case <-ctx.Done():
			p.leave()
		case <-p.failure.Done():
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.stopping = true
		p.control.Stop()
		for _, w := range p.workers {
			w.Stop()
		}
	})
	p.runLoop(p.first.Run)
	p.loops.Wait()
	return context.Cause(p.failure)
}

func (p *Port) runLoop(run func() error) {
	if err := run(); err != nil {
		p.fail(err)
	}
}

func (p *Port) leave() {
	var interfaces []*Interface
	_ = p.control.Do(func() { interfaces = p.control.listInterfaces() }) // each of these fails only if the port has
	for _, i := range interfaces {
		if s, err := i.Snapshot(); err == nil {
			i.last.Store(&s)
		}
	}
	_ = p.control.Do(p.control.leave)

	began := time.Now()
	for progressAt, fewest := began, -1; time.Since(progressAt) < leaveStall && time.Since(began) < leaveLimit; time.Sleep(leavePoll) {
		var groups, mads int
		err := errors.Join(p.control.Do(func() { groups = p.control.leaving() }), p.first.Do(func() { mads = p.first.Stats().Unsent }))
		if err != nil || groups+mads == 0 {
			return
		}
		if fewest < 0 || groups+mads < fewest {
			progressAt, fewest = time.Now(), groups+mads
		}
	}
}

// Ping returns once the control loop and every worker have had a turn, or have stopped.
func (p *Port) Ping() {
	_ = p.control.Do(func() {})
	for _, w := range p.allWorkers() {
		_ = w.Do(func() {})
	}
}

// ReceiveRelayed takes a packet from the socket of [Interface.SetHosts], and returns when it is done with it.
func (p *Port) ReceiveRelayed(from netip.AddrPort, packet []byte) {
	_ = p.first.Do(func() { p.first.ReceiveRelayed(from, packet) }) // it fails if the port has stopped
}

// Close closes the device. Run, if it was called, must have returned. The TAPs stay open.
func (p *Port) Close() (err error) {
	workers := p.allWorkers()
	p.control.End()
	for _, w := range workers {
		w.End()
	}
	p.control.Close()
	for _, w := range slices.Backward(workers) {
		err = errors.Join(err, w.Close())
	}
	return err
}
