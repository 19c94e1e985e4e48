// Package worker is the packet path. A [Worker] is a goroutine with a completion queue and a send pool. For each
// interface it has a [Link]: a queue of the TAP, an SRQ with its part of the window ledger, and the connections of
// the flows that hash to it. The first worker also has the port's datagram QPs.
//
// Workers share nothing, and decide nothing that is slow or concerns another. The control loop gives them
// snapshots and orders, by the methods of [Team], [Conn] and [Agent], and they send it an [Event] of what it has to know.
// All else in this package runs on a worker.
package worker

import (
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath/internal/fq"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// SendSlots returns the size of a worker's send pool, which bounds all that it has waiting or
// in flight. The first has 128 MiB, as it carries all datagrams and every peer that takes one connection.
func SendSlots(index int) int {
	if index == 0 {
		return 2048
	}
	return 1024
}

// Config describes a [Worker].
type Config struct {
	Index int
	// Queue is a [verbs.Device] for the first.
	Queue   verbs.Queue
	Loop    loop.Config
	Control *loop.Loop
	Budget  *budget.Budget
	// PortChanged is called on the control loop at each event of the port, and Fail when the worker cannot go on.
	PortChanged func(reregister bool)
	Fail        func(error)
}

// Worker serves one queue of a device.
type Worker struct {
	*loop.Loop
	config  Config
	port    verbs.Port
	memory  memory
	pool    *tx.Pool
	store   fq.Store
	counts  credit.Messages
	handles *ud.Handles // the first worker's
	account *tx.Account // for what belongs to no one interface
	events  *loop.Pipe[Event]
	// up and down lead to and from the first worker, whose inbound has all the ups.
	up, down *loop.Pipe[handoff]
	inbound  []*loop.Pipe[handoff]
	behind   bool // some of those wait for a buffer, and frames must not pass them

	links  []*Link
	conns  map[verbs.QPN]*Conn
	agents []*ud.QP
	timers timer.Heap[*sendQueue]
	// reviews has the connections whose credits are to be looked at.
	reviews timer.Heap[*Conn]

	fds         []unix.PollFd // the loop's, then each link's TAP
	completions [64]verbs.Completion
	busy        time.Duration
	yieldedAt   time.Time
}

// New returns a worker that does not run yet. It makes set-up calls.
func New(c Config) (*Worker, error) {
	l, err := loop.New(c.Loop)
	if err != nil {
		return nil, err
	}
	w := &Worker{Loop: l, config: c, port: c.Queue.Port(), conns: map[verbs.QPN]*Conn{}, events: newEvents(c.Control, c.Index)}
	w.fds = []unix.PollFd{{Fd: l.FD(), Events: unix.POLLIN}}
	w.joinBudget()
	w.pool, err = tx.NewPool(c.Queue, SendSlots(c.Index), w.setup, w.memory.Member)
	if err == nil {
		w.counts, err = credit.NewMessages(c.Queue)
	}
	if err != nil {
		w.Abandon()
		return nil, err
	}
	w.account = w.pool.NewAccount()
	if c.Index == 0 {
		w.handles = ud.NewHandles(c.Queue.(verbs.Device), w.setup)
	}
	return w, nil
}

// setup runs work, which makes set-up calls, where it cannot stall packets, and
// then done on the worker. Both may have run when it returns.
func (w *Worker) setup(work, done func()) {
	if w.port.SlowSetup {
		w.Start(work, done)
		return
	}
	work()
	done()
}

// Setup makes set-up calls on the worker's queue, and waits for them. It is for any goroutine that is no loop.
func (w *Worker) Setup(calls func() error) (err error) {
	if w.port.SlowSetup {
		return calls()
	}
	if err := w.Do(func() { err = calls() }); err != nil {
		return err
	}
	return err
}

// tell has the control loop call f. It is for what happens once to a connection or an interface, and must not be lost.
func (w *Worker) tell(f func(now time.Time)) {
	w.config.Control.Post(func() { f(w.config.Control.Now()) })
}

// Run serves the queue until Stop, or until it cannot wait any more.
func (w *Worker) Run() error { return w.Loop.Run(w.Step) }

// Step takes a turn, and waits on the queue until there is reason for the next.
func (w *Worker) Step() error {
	w.turn()
	w.yield()
	return w.config.Queue.Wait(w.fds, w.deadline())
}

// yield passes through Go's scheduler before that would force it, after 10 ms. The runtime's monitor would then
// also take the worker's P, move it to another thread, and wake every 20 µs for the next 50 times.
func (w *Worker) yield() {
	const every = 8 * time.Millisecond
	if now := w.Now(); now.Sub(w.yieldedAt) >= every {
		w.yieldedAt = now
		runtime.Gosched()
	}
}

// turn does a bounded amount of each kind of work.
func (w *Worker) turn() {
	now := w.Now()
	w.Deliver(w.fds[0].Revents != 0)
	w.memory.Touch(now)
	w.takeHandoffs(now)
	w.poll(now)
	for n, l := range w.links {
		l.turn(now, w.fds[1+n].Revents != 0)
	}
	for q, ok := w.timers.Expired(now); ok; q, ok = w.timers.Expired(now) {
		q.pump(now)
	}
	for c, ok := w.reviews.Expired(now); ok; c, ok = w.reviews.Expired(now) {
		c.review(now)
	}
	for _, qp := range w.agents {
		qp.Turn(now)
	}
	if loop.Due(w.pool.Deadline(), now) {
		w.pool.Tick(now)
	}
	if w.handles != nil {
		w.handles.Tick(now)
	}
	// With no buffer to read into, frames wait in the TAP's own queue.
	mayRead := w.pool.MayRead() && w.pool.Available(now)
	for n, l := range w.links {
		w.fds[1+n] = unix.PollFd{Fd: -1, Events: unix.POLLIN}
		if mayRead && l.reading() && !l.pushingBack() {
			w.fds[1+n].Fd = int32(l.host.tap.FD())
		}
	}
	// ACK timers start here, so they get the true time.
	w.config.Queue.Flush(w.Now())
	w.busy += w.Now().Sub(now)
}

// deadline returns when the next turn is due even if nothing comes, or the zero time.
func (w *Worker) deadline() time.Time {
	if w.Backlog() > 0 || w.behind && w.pool.Available(w.Now()) {
		return poll.Now
	}
	next := timer.Earliest(w.timers.Deadline(), w.reviews.Deadline(), w.pool.Deadline())
	if w.handles != nil {
		next = timer.Earliest(next, w.handles.Deadline())
	}
	for _, l := range w.links {
		next = timer.Earliest(next, l.deadline())
	}
	return next
}

// poll takes a batch of completions. A datagram is a fraction of a message's work, and
// those of one turn are coalesced, so up to maxPolls batches are taken while they end in one.
func (w *Worker) poll(now time.Time) {
	const maxPolls = 4
	for range maxPolls {
		count := w.config.Queue.Poll(now, w.completions[:])
		for n := range count {
			w.complete(now, &w.completions[n])
		}
		if count < len(w.completions) || w.conns[w.completions[count-1].QPN] != nil {
			return
		}
	}
}

// complete hands a completion to its owner.
func (w *Worker) complete(now time.Time, c *verbs.Completion) {
	switch c.Kind {
	case verbs.DeviceLost:
		w.config.Fail(fmt.Errorf("%s is gone, or has failed", w.port.Name))
		return
	case verbs.PortChanged, verbs.Reregister:
		reregister := c.Kind == verbs.Reregister
		w.tell(func(time.Time) { w.config.PortChanged(reregister) })
		return
	default:
	}
	if conn := w.conns[c.QPN]; conn != nil {
		conn.complete(now, c)
		return
	}
	for _, l := range w.links {
		if l.complete(now, c) {
			return
		}
	}
	for _, qp := range w.agents {
		if c.QPN == qp.QP.QPN() {
			qp.Complete(now, c)
		}
	}
}

// Stats is what a worker knows of itself.
type Stats struct {
	Busy     time.Duration // in its turns
	Counters verbs.Counters
	// SendBuffers hold a packet that waits or is in flight. Unsent counts the datagrams and MADs that have not left.
	SendBuffers, Unsent int
}

// Stats belongs on the worker.
func (w *Worker) Stats() Stats {
	s := Stats{Busy: w.busy, Counters: w.config.Queue.Counters(), SendBuffers: w.pool.InUse()}
	s.Counters.Drops.Add(w.account.Drops)
	for _, qp := range w.agents {
		s.Unsent += qp.Unsent()
	}
	for _, l := range w.links {
		if l.datagrams != nil {
			s.Unsent += l.datagrams.qp.Unsent()
		}
	}
	return s
}

// Close releases the worker's queue, once no loop of the port runs. The first worker is the last to close.
func (w *Worker) Close() error {
	w.Abandon()
	return w.config.Queue.Close()
}

// Abandon is Close for a worker whose queue stays the caller's.
func (w *Worker) Abandon() {
	w.memory.Leave()
	w.Loop.Close()
}
