// Package ibv is the provider for InfiniBand and RoCE cards. It drives them
// through libibverbs, which it loads at run time.
//
// Posts gather in Go and reach the card in chains at Flush. Everything that can
// block happens off the owner's goroutine, and reports back through a mailbox
// that Wait watches. Posting and polling take no lock and allocate nothing.
package ibv

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/verbs"
)

// Config says which port to open.
type Config struct {
	// Device is a port (mlx5_0:1, mlx5_0/1), a device with one active port
	// (mlx5_0) or the kernel's IPoIB interface on a port (ib0). If it is empty,
	// the host must have one active port.
	Device string
	// GIDIndex picks an entry of the port's GID table. If it is nil, that is
	// entry 0 on InfiniBand, and on Ethernet the RoCEv2 entry of the primary IPv4
	// address, else of a global IPv6 one, else of the link-local one.
	GIDIndex *int
	// Memory is the most that the caller means to Alloc, so that Open can fail
	// at once if that much may not be locked. It limits nothing, but queues do not
	// take the lockable memory that is set aside for it.
	Memory int
	// Budget, unless 0, is the memory that the process can spare. Where that is little, completion queues are smaller, and so a port has fewer QPs.
	Budget int64
}

const (
	// maxCompletions is the size of the completion queue, if the card allows it.
	// It cannot overflow: each slot of a receive queue and each QP's marker has an
	// entry set aside, and all send queues draw on one share of the entries.
	maxCompletions = 1<<18 - 1
	// sendShare is the part of the completion queue that is for sends: a quarter.
	sendShare = 4
	// batch is the most work requests or completions that one call carries.
	batch = 64

	// roundTrip is twice the life of a packet in a congested fabric: 67 ms.
	roundTrip verbs.Timeout = 14
	// softwareRoundTrip allows for ACKs that wait for the peer's scheduler: 1.07 s.
	softwareRoundTrip verbs.Timeout = 18
)

// device is one queue, with a context of its own so that its QPs' events come to its owner.
type device struct {
	// Fixed by Open.
	*common
	index   int // of the queue
	port    verbs.Port
	info    PortInfo
	sysfs   dir
	gid     GIDEntry
	rxe     bool // Linux's Soft-RoCE
	ops     cContext
	mailbox mailbox
	// needsGRH says that an InfiniBand port sends nothing without one, as a virtual function that shares a LID.
	needsGRH bool
	// The library's objects.
	context, pd, channel, cq uintptr

	// life is read-locked by set-up calls, so that Close waits for them.
	life       sync.RWMutex
	closed     chan struct{}
	background sync.WaitGroup
	// blocking limits the threads that closing QPs hold in the kernel.
	blocking chan struct{}

	// Shared with set-up calls.
	room    budget
	regions table[uintptr, *region]
	ahs     table[uintptr, *ah]
	srqs    table[uintptr, *srq]
	uds     table[verbs.QPN, *ud]
	rcs     table[verbs.QPN, *rc] // until the owner has seen Closed
	gsis    shares

	// The owner's alone.
	loop
	drops drop.Counts
}

// common is what the queues of a port share. None of it is on the packet path.
type common struct {
	home           *namespace.Namespace
	opened         int          // OpenQueue's count
	qps            atomic.Int64 // that are left
	unallocated    atomic.Int64 // of Config.Memory; negative if more was taken
	maxCompletions int          // of each queue
	// The LID and the partition table, as State last saw them.
	lid   atomic.Uint32
	pkeys atomic.Pointer[[]verbs.PKey]

	countersMu sync.Mutex
	counters   counters
}

// Open opens one port of an RDMA device. Its errors are one line, with the cure.
func Open(c Config) (verbs.Device, error) { return thisHost.open(c) }

func (h host) open(c Config) (verbs.Device, error) {
	info, gid, err := h.locate(c)
	if err != nil {
		return nil, err
	}
	d := &device{common: &common{}, info: info, gid: gid, sysfs: h.port(info), rxe: h.isRXE(info)}
	d.counters = findCounters(d.sysfs)
	d.lid.Store(uint32(info.LID))

	d.home, err = namespace.Current()
	if err != nil {
		return nil, err
	}
	d.maxCompletions = affordableCompletions(cmp.Or(c.Budget, math.MaxInt64))
	if err := d.open(c.Memory); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *device) OpenQueue() (verbs.Queue, error) {
	if d.opened+1 == verbs.MaxQueues {
		return nil, verbs.ErrNoQueue
	}
	q := &device{common: d.common, index: d.opened + 1, info: d.info, sysfs: d.sysfs, gid: d.gid, rxe: d.rxe}
	if err := d.home.Do(func() error { return q.open(0) }); err != nil {
		return nil, err
	}
	d.opened++
	return q, nil
}

// open closes the queue if it fails.
func (d *device) open(memory int) (err error) {
	d.closed, d.blocking = make(chan struct{}), make(chan struct{}, 4)
	d.context, err = openContext(d.info)
	if err == nil {
		if err = d.start(memory); err == nil {
			return nil
		}
		err = fmt.Errorf("%s: %w", d.info.Name(), err)
	}
	_ = d.Close()
	return err
}

// start learns the limits of an open context, and makes what all QPs share.
func (d *device) start(memory int) (err error) {
	d.ops = *dl.Pointer[cContext](d.context)
	var attr cDeviceAttr
	if err := status(lib.queryDevice.Call(d.context, uintptr(unsafe.Pointer(&attr)))); err != nil {
		return fmt.Errorf("ibv_query_device: %w", err)
	}
	completions, err := d.setMemoryAside(memory, min(int(attr.maxCQE), d.maxCompletions))
	if err != nil {
		return err
	}
	d.sendRoom = completions / sendShare
	if err := d.describe(attr, completions); err != nil {
		return err
	}
	d.room = budget{entries: completions - d.sendRoom, qps: &d.qps}
	if d.index == 0 {
		d.qps.Store(int64(d.port.MaxQPs))
	}

	d.pd, err = object(lib.allocPD.Call(d.context))
	if err != nil {
		return fmt.Errorf("ibv_alloc_pd: %w", err)
	}
	d.channel, err = object(lib.createChannel.Call(d.context))
	if err != nil {
		return fmt.Errorf("ibv_create_comp_channel: %w", err)
	}
	d.cq, err = object(lib.createCQ.Call(d.context, uintptr(completions), 0, d.channel, uintptr(d.index%int(max(d.ops.numCompVectors, 1)))))
	if err != nil {
		return pinError("creating the completion queue", completions*entryBytes, err)
	}
	return d.startLoop()
}

func (d *device) describe(attr cDeviceAttr, completions int) error {
	port, err := queryPort(d.context, d.info.Number)
	if err != nil {
		return err
	}
	mtu := mtuOf(port.activeMTU)
	if d.info.LinkLayer == verbs.InfiniBand {
		mtu = mtuOf(port.maxMTU) // the subnet manager may not have been yet
		d.needsGRH = port.flags&portNeedsGRH != 0
	}
	d.port = verbs.Port{
		Provider:  verbs.IBV,
		Name:      d.info.Name(),
		LinkLayer: d.info.LinkLayer,
		GID:       d.gid.GID,
		GUID:      d.info.GUID,
		MTU:       mtu,

		MaxQPs:       min(int(attr.maxQP), (completions-d.sendRoom)/markerSlots),
		MaxSendDepth: min(int(attr.maxQPWR)-markerSlots, d.sendRoom),
		NoMulticast:  attr.maxGroups == 0,

		// The sum of a round trip and the card's delay, to the nearest code.
		AckTimeout: min(max(roundTrip, attr.ackDelay), verbs.MaxTimeout),
		SlowSetup:  true,
	}
	if attr.maxSRQ > 0 {
		d.port.MaxSRQDepth = min(int(attr.maxSRQWR), completions/2)
	}
	if d.rxe {
		d.port.AckTimeout = max(d.port.AckTimeout, softwareRoundTrip)
	}
	if link, err := net.InterfaceByName(d.gid.NetDevice); err == nil {
		d.port.NetDevice = link.Index
	}
	return nil
}

func (d *device) Port() verbs.Port {
	port := d.port
	port.LID = verbs.LID(d.lid.Load())
	return port
}

// Active reports whether the port can carry traffic now, from the address that
// it was opened with. It is a set-up call.
func (d *device) Active() bool {
	if d.sysfs.word("state") != "ACTIVE" {
		return false
	}
	_, err := d.sysfs.findGID(d.gid)
	return err == nil
}

func (d *device) Counters() verbs.Counters { return verbs.Counters{Drops: d.drops} }

func (c *common) PortCounters() verbs.Counters {
	c.countersMu.Lock()
	defer c.countersMu.Unlock()
	return c.counters.read()
}

// enter begins a set-up call, which leave ends, unless the device is closed.
func (d *device) enter() error {
	d.life.RLock()
	select {
	case <-d.closed:
		d.life.RUnlock()
		return fmt.Errorf("%s: %w", d.port.Name, os.ErrClosed)
	default:
		return nil
	}
}

func (d *device) leave() { d.life.RUnlock() }

func (d *device) Close() error {
	if d.enter() != nil {
		return nil // it is closed already
	}
	d.leave()
	d.life.Lock()
	defer d.life.Unlock()
	close(d.closed)
	d.background.Wait()
	d.lose()
	if d.index == 0 {
		openDevices.remove(d.common, d.common)
		d.home.Close()
	}

	// Each object goes before those that it refers to.
	var errs []error
	for _, g := range d.gsis.all() {
		errs = append(errs, g.release())
	}
	errs = append(errs,
		d.rcs.each((*rc).release),
		d.uds.each((*ud).release),
		d.srqs.each((*srq).release),
		d.ahs.each((*ah).release),
		d.regions.each((*region).release),
		destroy(lib.destroyCQ, "the completion queue", d.cq),
		destroy(lib.destroyChannel, "the completion channel", d.channel),
		destroy(lib.deallocPD, "the protection domain", d.pd),
		destroy(lib.closeDevice, "the device", d.context),
	)
	if d.mailbox.bell != nil {
		d.mailbox.bell.Close()
	}
	if d.scratchPages != nil {
		errs = append(errs, unix.Munmap(d.scratchPages))
	}
	return errors.Join(errs...)
}
