package datapath

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/conn"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/verbs"
)

// While a worker has maxBacklog orders waiting, the control loop takes no events, which would lead to more.
// It looks again after backlogWait.
const (
	maxBacklog  = 8192
	backlogWait = time.Millisecond
)

// control is a port's control loop. It has all that is slow or shared, and never touches a queue of the device.
type control struct {
	*loop.Loop
	config  PortConfig
	workers []*worker.Worker
	subnet  subnet.Subnet
	conns   *conn.Manager
	limits  *neigh.Limits
	drops   drop.Counts // those that belong to no one interface

	links []*link // of the interfaces that are being served
}

func newControl(c PortConfig, port verbs.Port) (*control, error) {
	l, err := loop.New(c.loop)
	if c.CM == AutoCM && port.Provider == verbs.Soft {
		c.CM = QP1
	} else if c.CM == AutoCM {
		c.CM = InBand
	}
	return &control{Loop: l, config: c, limits: neigh.NewLimits(c.Budget)}, err
}

// start opens the shares of QP 1, on a worker that does not run yet.
func (c *control) start(device verbs.Device, first *worker.Worker) (err error) {
	c.workers, c.subnet = append(c.workers, first), subnet.NewRoCE(device)
	if device.Port().LinkLayer == verbs.InfiniBand {
		c.subnet, err = subnet.NewInfiniBand(subnet.Config{
			Device: device, Control: c.Loop, First: first, Log: c.config.Log, Rand: c.config.random, Drops: &c.drops,
			KernelGroups: c.config.KernelGroups, GIDChanged: c.config.GIDChanged, Pathd: c.config.Pathd, PathdKey: c.config.PathdKey,
		})
	}
	if err != nil {
		return err
	}
	c.conns, err = conn.NewManager(conn.Config{
		Device: device, First: first, Subnet: c.subnet, Limits: c.limits, Rand: c.config.random, Drops: &c.drops, QP1: c.config.CM == QP1,
	})
	return err
}

func (c *control) run() error {
	parker, err := poll.NewParker(c.FD())
	if err != nil {
		return c.Run(func() error { return err })
	}
	defer parker.Close()
	var woken bool
	return c.Run(func() (err error) {
		c.turn(woken)
		woken, err = parker.Wait(c.deadline())
		return err
	})
}

func (c *control) turn(woken bool) {
	c.Deliver(woken)
	now := c.Now()
	if !c.backlogged() {
		for _, w := range c.workers {
			w.DeliverEvents(now)
		}
	}
	for _, l := range c.links {
		l.tick(now)
	}
	// The subnet's news moves connections, and their failures put questions to the subnet.
	c.subnet.Turn(now)
	c.conns.Turn(now)
	c.subnet.Turn(now)
	c.conns.Turn(now)
}

func (c *control) backlogged() bool {
	return slices.ContainsFunc(c.workers, func(w *worker.Worker) bool { return w.Backlog() >= maxBacklog })
}

func (c *control) deadline() time.Time {
	next := timer.Earliest(c.conns.Deadline(), c.subnet.Deadline())
	for _, l := range c.links {
		next = timer.Earliest(next, l.deadline())
	}
	if slices.ContainsFunc(c.workers, func(w *worker.Worker) bool { return w.Events() > 0 }) {
		next = timer.Earliest(next, c.Now().Add(backlogWait))
	}
	return next
}

func (c *control) listInterfaces() (all []*Interface) {
	for _, l := range c.links {
		all = append(all, l.owner)
	}
	return all
}

// leave tells all peers and the subnet that the port is going. It frees nothing, since closing the device is quicker.
func (c *control) leave() {
	for len(c.links) > 0 {
		c.stop(c.links[0])
	}
	c.subnet.Close(c.Now())
}

// leaving returns how many groups are still to be left, and has the MADs for that posted.
func (c *control) leaving() int {
	c.subnet.Turn(c.Now())
	return c.subnet.Leaving()
}

// stop ends an interface's part in the port, unless that has been done.
func (c *control) stop(l *link) {
	if at := slices.Index(c.links, l); at >= 0 {
		c.links = slices.Delete(c.links, at, at+1)
		l.stop(c.Now())
	}
}
