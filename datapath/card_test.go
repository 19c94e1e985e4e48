package datapath

import (
	"bytes"
	"cmp"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/test/ibswitch"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/advice"
)

type engine interface {
	verbs.Queue
	Deadline() time.Time
}

// card is the embedded engine with a card's habits and faults. It knows what has been made on it.
type card struct {
	*cardQueue
	device verbs.Device
	queues []*cardQueue

	slow       bool
	ackTimeout verbs.Timeout
	live       bool // its port has goroutines, so Wait does wait
	classless  bool // its MADs lose the feature of classes, both ways
	exhausted  bool
	mayAlloc   func() error // if set, is asked before each allocation

	bytes atomic.Int64 // that are allocated
	rcs   []*cardRC    // that have not closed
	uds   []*cardUD
}

type cardQueue struct {
	engine
	card  *card
	held  []verbs.Completion
	owner *worker.Worker

	// What the worker waits for.
	fds      []unix.PollFd
	deadline time.Time
}

func newCard(device verbs.Device) *card {
	c := &card{device: device}
	c.cardQueue = c.addQueue(device)
	return c
}

func (c *card) addQueue(q verbs.Queue) *cardQueue {
	c.queues = append(c.queues, &cardQueue{engine: q.(engine), card: c})
	return c.queues[len(c.queues)-1]
}

func (c *card) OpenQueue() (verbs.Queue, error) {
	q, err := c.device.OpenQueue()
	if err != nil {
		return nil, err
	}
	return c.addQueue(q), nil
}

func (c *card) CreateAH(p verbs.Path) (verbs.AH, error)     { return c.device.CreateAH(p) }
func (c *card) PortCounters() verbs.Counters                { return c.device.PortCounters() }
func (c *card) CreateUD(u verbs.UDConfig) (verbs.UD, error) { return c.addUD(c.device.CreateUD(u)) }
func (c *card) OpenGSI(s, r int) (verbs.UD, error)          { return c.addUD(c.device.OpenGSI(s, r)) }

// subnetCard gives a card the calls that only a subnet's has.
type subnetCard struct {
	*card
	sim *ibswitch.Card
}

func (c subnetCard) State() verbs.PortState                          { return c.sim.State() }
func (c subnetCard) OpenAgent(a verbs.AgentConfig) (verbs.UD, error) { return c.sim.OpenAgent(a) }
func (c subnetCard) ReserveUD(s, r int) (qp verbs.ReservedUD, err error) {
	err = c.setup(func() (err error) {
		qp, err = c.addUD(c.sim.ReserveUD(s, r))
		return err
	})
	return qp, err
}

func (q *cardQueue) Port() verbs.Port {
	p := q.engine.Port()
	p.SlowSetup, p.AckTimeout = q.card.slow, cmp.Or(q.card.ackTimeout, p.AckTimeout)
	return p
}

// Wait leaves the waiting to the rig.
func (q *cardQueue) Wait(fds []unix.PollFd, deadline time.Time) error {
	if q.card.live {
		return q.engine.Wait(fds, deadline)
	}
	q.fds, q.deadline = fds, deadline
	return nil
}

func (q *cardQueue) due() time.Time {
	if len(q.held) > 0 {
		return poll.Now
	}
	return timer.Earliest(q.deadline, q.Deadline())
}

// hold runs the transport alone.
func (q *cardQueue) hold(now time.Time) {
	var out [64]verbs.Completion
	q.held = append(q.held, out[:q.engine.Poll(now, out[:])]...)
	q.Flush(now)
}

func (q *cardQueue) Poll(now time.Time, out []verbs.Completion) int {
	q.held = append(q.held, out[:q.engine.Poll(now, out)]...)
	n, c := copy(out, q.held), q.card
	q.held = slices.Delete(q.held, 0, n)
	for _, w := range out[:n] {
		if w.Kind == verbs.Closed {
			c.rcs = slices.DeleteFunc(c.rcs, func(qp *cardRC) bool { return qp.qpn == w.QPN })
		}
		if c.classless && w.Kind == verbs.Received && c.ud(w.QPN) != nil {
			dropClasses(c.ud(w.QPN).posted[w.ID][verbs.GRHLen:][:w.Len])
		}
	}
	return n
}

// dropClasses makes a MAD's private data that of an ipoibd which knows neither classes nor credits.
func dropClasses(message []byte) {
	const featuresAt, classesAndCredits, workersAt = 7, 0x06, 16
	if at := bytes.Index(message, []byte("ipbd")); at >= 0 {
		message[at+featuresAt] &^= classesAndCredits
		clear(message[at+workersAt:][:2])
	}
}

// setup makes a set-up call on the queue's worker, if it has been given that. Unlike a card, the engine takes none from elsewhere.
func (q *cardQueue) setup(call func() error) error {
	if q.owner == nil {
		return call()
	}
	var err error
	refused := q.owner.Do(func() { err = call() })
	return cmp.Or(refused, err)
}

func (q *cardQueue) CreateSRQ(depth int, id uint64) (srq verbs.SRQ, err error) {
	err = q.setup(func() (err error) {
		srq, err = q.engine.CreateSRQ(depth, id)
		return err
	})
	return srq, err
}

type cardRegion struct {
	verbs.Region
	queue *cardQueue
	size  int64
}

func (q *cardQueue) Alloc(size int) (verbs.Region, error) {
	r := cardRegion{queue: q, size: int64(size)}
	err := q.setup(func() (err error) {
		if q.card.mayAlloc != nil {
			err = q.card.mayAlloc()
		}
		if err == nil {
			r.Region = must(q.engine.Alloc(size))
			q.card.bytes.Add(r.size)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (r cardRegion) Free() error {
	r.queue.card.bytes.Add(-r.size)
	return r.queue.setup(r.Region.Free)
}

type cardRC struct {
	verbs.RC
	queue             *cardQueue
	qpn               verbs.QPN
	params            verbs.RCParams
	dialled, loopback bool
	closed            bool
}

func (q *cardQueue) CreateRC(config verbs.RCConfig) (verbs.RC, error) {
	if q.card.exhausted {
		return nil, errors.New("out of QPs")
	}
	inner, err := q.engine.CreateRC(config)
	if err != nil {
		return nil, err
	}
	qp := &cardRC{RC: inner, queue: q, qpn: inner.QPN(), dialled: config.SendDepth == worker.SendDepth}
	const loopbackDepth = 32
	qp.loopback = config.SendDepth == loopbackDepth
	q.card.rcs = append(q.card.rcs, qp)
	if source, ok := inner.(advice.Source); ok {
		return struct {
			*cardRC
			advice.Source
		}{qp, source}, nil
	}
	return qp, nil
}

func (qp *cardRC) Connect(p verbs.RCParams) error {
	qp.params = p
	return qp.RC.Connect(p)
}

func (qp *cardRC) Close() {
	qp.closed = true
	qp.RC.Close()
}

// fail raises the event of a QP in the error state.
func (qp *cardRC) fail() {
	qp.queue.held = append(qp.queue.held, verbs.Completion{Kind: verbs.Failed, QPN: qp.qpn})
}

// qps counts the RC QPs of connections.
func (c *card) qps() (n int) {
	for _, qp := range c.rcs {
		if !qp.loopback {
			n++
		}
	}
	return n
}

type cardUD struct {
	verbs.UD
	card     *card
	posted   map[uint64][]byte
	attached map[verbs.GID]bool
	refuses  bool // to be made ready
	binds    int
}

func (c *card) addUD(qp verbs.UD, err error) (*cardUD, error) {
	if err != nil {
		return nil, err
	}
	c.uds = append(c.uds, &cardUD{UD: qp, card: c, posted: map[uint64][]byte{}, attached: map[verbs.GID]bool{}})
	return c.uds[len(c.uds)-1], nil
}

func (c *card) ud(qpn verbs.QPN) *cardUD {
	for _, qp := range slices.Backward(c.uds) {
		if qp.QPN() == qpn {
			return qp
		}
	}
	return nil
}

func (qp *cardUD) PostRecv(id uint64, b verbs.Buffer) error {
	qp.posted[id] = b.Data
	return qp.UD.PostRecv(id, b)
}

func (qp *cardUD) PostSend(id uint64, b verbs.Buffer, to verbs.Destination) error {
	if qp.card.classless {
		dropClasses(b.Data)
	}
	return qp.UD.PostSend(id, b, to)
}

func (qp *cardUD) Attach(mgid verbs.GID, mlid verbs.LID) error {
	qp.attached[mgid] = true
	return qp.UD.Attach(mgid, mlid)
}

func (qp *cardUD) Detach(mgid verbs.GID, mlid verbs.LID) error {
	delete(qp.attached, mgid)
	return qp.UD.Detach(mgid, mlid)
}

func (qp *cardUD) Bind(pkey verbs.PKey, key verbs.QKey) error {
	qp.binds++
	if qp.refuses {
		return errors.New("the link is down")
	}
	return qp.UD.(verbs.ReservedUD).Bind(pkey, key)
}

func (qp *cardUD) Unbind() error              { return qp.UD.(verbs.ReservedUD).Unbind() }
func (qp *cardUD) SetGate(g verbs.Gate)       { qp.UD.(verbs.GatedUD).SetGate(g) }
func (qp *cardUD) SetPeers(peers []verbs.GID) { qp.UD.(verbs.GatedUD).SetPeers(peers) }

func (qp *cardUD) SetQoS(qos verbs.QoS) {
	if engine, ok := qp.UD.(verbs.GatedUD); ok { // not on InfiniBand
		engine.SetQoS(qos)
	}
}
