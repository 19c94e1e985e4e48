// Package datapath turns a host's Ethernet frames into IPoIB messages and back.
// It chooses RC or UD for each packet, makes connections, and replaces those that fail.
//
// A [Port] owns a device and its connection manager, and serves its interfaces
// from one goroutine, the loop. Nothing here is locked: other goroutines reach the
// loop through [Port.Do].
//
// # Buffers
//
// A frame is read from the TAP straight into a slot of the port's send pool,
// behind room for the IPoIB header. That slot then belongs to exactly one of a
// peer's queue, an address handle's queue and a QP, until it is sent or dropped.
// A received message is written to the TAP from its receive buffer, which is
// given back in the same turn.
package datapath

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// sendSlots bounds all that waits or is in flight toward the fabric: 128 MiB.
	sendSlots = 2048
)

// PortConfig describes a Port. The zero value is a good one.
type PortConfig struct {
	// CM says how connection management travels.
	CM Carrier
	// Log gets news of connections. Peers can cause it at any rate, and its handler must not block.
	Log *slog.Logger
	// KernelGroups lists the groups that the kernel's interfaces need an InfiniBand port
	// to stay in. It may be slow, and is called once at a time. Nil means that there are none.
	KernelGroups func() sa.KernelGroups
	// Pathd, unless zero, is the GID of a path cache service to ask before the subnet administrator.
	Pathd    verbs.GID
	PathdKey pathd.Key

	// Tests replace the clock, the randomness and the other goroutines.
	clock  func() time.Time
	random rand.Source
	inline bool
}

// Port is a device with the interfaces that it serves.
type Port struct {
	owner   sync.Mutex // guards looping, and the whole port while that is false
	looping bool
	looped  chan struct{} // closed as Run returns

	config PortConfig
	device verbs.Device
	info   verbs.Port
	jobs   *jobs
	pool   sendPool
	subnet subnet

	cm        *cm.Manager
	gsi       *datagrams             // nil if the carrier is in-band
	finalMADs ring.Ring[cm.Outgoing] // that wait for room
	closing   bool                   // there is no loop, and so no job

	interfaces []*Interface
	byQPN      map[verbs.QPN]*conn
	byCM       map[*cm.Conn]*conn
	handles    handles
	strangers  strangers
	timers     timer.Heap[*peer]

	spare    srq.Slot // for the next frame from a TAP
	hasSpare bool

	fds         []unix.PollFd // the jobs' wake-up, then each interface's TAP
	completions [64]verbs.Completion
	drops       drop.Counts // those that belong to no one interface
	fatal       error
	fragmentID  uint32
}

// NewPort takes charge of a device. If it fails, the device is still the caller's to close.
func NewPort(device verbs.Device, c PortConfig) (*Port, error) {
	if c.clock == nil {
		c.clock, c.random = time.Now, rand.NewPCG(rand.Uint64(), rand.Uint64())
	}
	if c.Log == nil {
		c.Log = slog.New(slog.DiscardHandler)
	}
	info := device.Port()
	if c.Pathd != (verbs.GID{}) && info.LinkLayer != verbs.InfiniBand {
		return nil, fmt.Errorf("--pathd is for InfiniBand, and %s is on Ethernet, which has no paths to ask for: leave it out", info.Name)
	}
	jobs, err := newJobs(c.inline)
	if err != nil {
		return nil, err
	}
	p := &Port{
		looped:     make(chan struct{}),
		config:     c,
		device:     device,
		info:       info,
		jobs:       jobs,
		strangers:  strangers{familiar: map[verbs.GID]int{}},
		byQPN:      map[verbs.QPN]*conn{},
		byCM:       map[*cm.Conn]*conn{},
		fds:        []unix.PollFd{{Fd: int32(jobs.fd), Events: unix.POLLIN}},
		fragmentID: uint32(c.random.Uint64()),
	}
	p.cm = cm.New(cm.Config{Port: info, Rand: c.random, MaxConns: min(maxPeers, info.MaxQPs/2), Familiar: p.strangers.knows})
	p.handles = handles{port: p, byPath: map[verbs.Path]*handle{}}
	if p.pool.Pool, err = srq.NewPool(device, sendSlots*srq.SlotSize, p.setup); err == nil {
		err = p.openCarrier()
	}
	if p.subnet = (&roce{p}); err == nil && info.LinkLayer == verbs.InfiniBand {
		p.subnet, err = newInfiniBand(p)
	}
	if err != nil {
		jobs.close()
		return nil, err
	}
	return p, nil
}

// ErrClosed is what Do returns once the loop has ended.
var ErrClosed = errors.New("the port has stopped")

// Do runs f on the loop, and waits for it. It is for any goroutine but the loop's.
// Before Run, the caller's goroutine stands in for the loop.
func (p *Port) Do(f func()) error {
	if p.standIn() {
		defer p.owner.Unlock()
		if p.jobs.stopped() {
			return ErrClosed
		}
		f()
		return nil
	}
	done := make(chan struct{})
	p.jobs.post(func() { f(); close(done) })
	select {
	case <-done:
		return nil
	case <-p.jobs.ended:
		return ErrClosed
	}
}

// standIn takes the owner's lock and reports true, unless the loop runs.
func (p *Port) standIn() bool {
	p.owner.Lock()
	if p.looping {
		p.owner.Unlock()
		return false
	}
	return true
}

func (p *Port) setLooping(looping bool) {
	p.owner.Lock()
	defer p.owner.Unlock()
	p.looping = looping
}

// borrow makes the calling goroutine the port's owner, while the loop stands still.
func (p *Port) borrow() (giveBack func()) {
	if p.standIn() {
		return p.owner.Unlock
	}
	lent, back := make(chan struct{}), make(chan struct{})
	p.jobs.post(func() { close(lent); <-back })
	select {
	case <-lent:
		return func() { close(back) }
	case <-p.looped:
		p.owner.Lock()
		return p.owner.Unlock
	}
}

// setup runs work, which makes set-up calls, where it cannot stall packets, and
// then done on the loop. Both may have run when it returns.
func (p *Port) setup(work, done func()) {
	if p.info.SlowSetup && !p.closing {
		p.jobs.start(work, done)
		return
	}
	work()
	done()
}
