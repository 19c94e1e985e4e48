package srq

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// fataler is a *testing.T, *testing.B or *rapid.T.
type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

// order is which posted buffer a device consumes next.
type order string

const (
	oldestFirst order = "fifo"
	newestFirst order = "lifo"
	anyOrder    order = "random"
	likeSoft    order = "soft" // the newest, but the oldest for an empty message
)

var (
	orders    = []order{oldestFirst, newestFirst, anyOrder, likeSoft}
	epoch     = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	errDevice = errors.New("the device says no")
	// arena backs every region, so that tests of large limits need no memory.
	arena = make([]byte, chunkSlots*SlotSize)
)

const peerQPN verbs.QPN = 7

// fakeDevice is as much of a card as a Queue uses. It fails the test when the
// provider's contract is broken.
type fakeDevice struct {
	verbs.Device
	t     fataler
	order order
	slow  bool
	rand  *rand.Rand

	failAlloc, failCreate, failConnect, failSend, failPost bool

	jobs    []func()
	inSetup bool

	regions        map[uint32]*fakeRegion
	memory         int64
	allocs, frees  int
	attempts       int // calls of Alloc and CreateRC
	depth, limit   int
	srqID          uint64
	buffers        []fakeBuffer
	qps            []*fakeRC
	emptySends     int
	rnr            int
	completions    []verbs.Completion
	fewestAfterUse int
}

type fakeBuffer struct {
	id     uint64
	region *fakeRegion
}

func newFakeDevice(t fataler, o order, slow bool) *fakeDevice {
	return &fakeDevice{t: t, order: o, slow: slow, rand: rand.New(rand.NewPCG(1, 2)), regions: map[uint32]*fakeRegion{}, inSetup: true}
}

func (d *fakeDevice) Port() verbs.Port {
	return verbs.Port{Name: "fake0", GID: verbs.GID{0: 0xfe, 0x80, 15: 1}, LID: 9, MTU: verbs.MTU4096, MaxSRQDepth: 16383, SlowSetup: d.slow}
}

func (d *fakeDevice) setup(work, done func()) {
	job := func() {
		d.inSetup = true
		work()
		d.inSetup = false
		done()
	}
	if d.slow {
		d.jobs = append(d.jobs, job)
	} else {
		job()
	}
}

func (d *fakeDevice) finishJob(i int) {
	job := d.jobs[i]
	d.jobs = slices.Delete(d.jobs, i, i+1)
	job()
}

func (d *fakeDevice) finishJobs() {
	for len(d.jobs) > 0 {
		d.finishJob(0)
	}
}

func (d *fakeDevice) setupCall(name string) {
	if !d.inSetup {
		d.t.Fatalf("%s was called on the loop", name)
	}
}

type fakeRegion struct {
	dev    *fakeDevice
	key    uint32
	size   int
	posted int
}

func (d *fakeDevice) Alloc(size int) (verbs.Region, error) {
	d.setupCall("Alloc")
	d.attempts++
	if d.failAlloc {
		return nil, errDevice
	}
	d.allocs++
	r := &fakeRegion{dev: d, key: uint32(d.allocs), size: size}
	d.regions[r.key] = r
	d.memory += int64(size)
	return r, nil
}

func (r *fakeRegion) Buffer() verbs.Buffer { return verbs.Buffer{Data: arena[:r.size], Key: r.key} }

func (r *fakeRegion) Free() error {
	r.dev.setupCall("Free")
	if r.posted > 0 || r.dev.regions[r.key] == nil {
		r.dev.t.Fatalf("region %d is freed twice, or with %d buffers posted", r.key, r.posted)
	}
	delete(r.dev.regions, r.key)
	r.dev.memory -= int64(r.size)
	r.dev.frees++
	return nil
}

func (d *fakeDevice) CreateSRQ(depth int, id uint64) (verbs.SRQ, error) {
	d.depth, d.srqID = depth, id
	return d, nil
}

func (d *fakeDevice) PostRecv(id uint64, b verbs.Buffer) error {
	r := d.regions[b.Key]
	if r == nil || len(b.Data) != SlotSize || len(d.buffers) == d.depth {
		d.t.Fatalf("bad post: key %d, %d bytes, %d of %d posted", b.Key, len(b.Data), len(d.buffers), d.depth)
		return errDevice
	}
	if d.failPost {
		return errDevice
	}
	r.posted++
	d.buffers = append(d.buffers, fakeBuffer{id, r})
	return nil
}

func (d *fakeDevice) Destroy() {
	for _, b := range d.buffers {
		b.region.posted--
	}
	d.buffers = nil
}

func (d *fakeDevice) Arm(limit int) error {
	if limit < 1 || limit >= d.depth {
		d.t.Fatalf("limit %d on an SRQ of %d", limit, d.depth)
	}
	d.limit = limit
	return nil
}

// arrive consumes a buffer for a message, if there is one.
func (d *fakeDevice) arrive(qpn verbs.QPN, size int) bool {
	if len(d.buffers) == 0 {
		d.rnr++
		return false
	}
	i := len(d.buffers) - 1
	switch {
	case d.order == oldestFirst, d.order == likeSoft && size == 0:
		i = 0
	case d.order == anyOrder:
		i = d.rand.IntN(len(d.buffers))
	}
	b := d.buffers[i]
	d.buffers = slices.Delete(d.buffers, i, i+1)
	b.region.posted--
	d.fewestAfterUse = min(d.fewestAfterUse, len(d.buffers))
	d.completions = append(d.completions, verbs.Completion{Kind: verbs.Received, QPN: qpn, ID: b.id, Len: size})
	if len(d.buffers) < d.limit {
		d.limit = 0
		d.completions = append(d.completions, verbs.Completion{Kind: verbs.SRQLimit, ID: d.srqID})
	}
	return true
}

type fakeRC struct {
	dev               *fakeDevice
	qpn               verbs.QPN
	depth, sends      int
	connected, closed bool
}

func (d *fakeDevice) CreateRC(c verbs.RCConfig) (verbs.RC, error) {
	d.setupCall("CreateRC")
	d.attempts++
	if d.failCreate {
		return nil, errDevice
	}
	if n := len(d.qps); n > 0 && !d.qps[n-1].closed {
		d.t.Fatalf("a second loopback QP while the first is open")
	}
	qp := &fakeRC{dev: d, qpn: verbs.QPN(100 + len(d.qps)), depth: c.SendDepth}
	d.qps = append(d.qps, qp)
	return qp, nil
}

func (qp *fakeRC) QPN() verbs.QPN { return qp.qpn }

func (qp *fakeRC) Connect(p verbs.RCParams) error {
	d := qp.dev
	d.setupCall("Connect")
	if port := d.Port(); p.Validate() != nil || p.RemoteQPN != qp.qpn || p.Path.DGID != port.GID || p.Path.DLID != port.LID {
		d.t.Fatalf("not a loopback connection: %+v", p)
	}
	if d.failConnect {
		return errDevice
	}
	qp.connected = true
	return nil
}

func (qp *fakeRC) PostSend(_ uint64, b verbs.Buffer) error {
	if !qp.connected || qp.closed || qp.sends == qp.depth || len(b.Data) > 0 {
		qp.dev.t.Fatalf("bad send on %+v", qp)
	}
	qp.sends++
	qp.dev.emptySends++
	return nil
}

func (qp *fakeRC) Close() {
	if !qp.closed {
		qp.closed = true
		qp.flush()
		qp.dev.completions = append(qp.dev.completions, verbs.Completion{Kind: verbs.Closed, QPN: qp.qpn})
	}
}

func (qp *fakeRC) flush() {
	d := qp.dev
	for ; qp.sends > 0; qp.sends-- {
		c := verbs.Completion{Kind: verbs.Sent, QPN: qp.qpn}
		if qp.closed {
			c.Status = verbs.Flushed
		} else if d.failSend || !d.arrive(qp.qpn, 0) {
			c.Status = verbs.RetryExceeded
		}
		d.completions = append(d.completions, c)
	}
}

func (d *fakeDevice) Flush(time.Time) {
	if n := len(d.qps); n > 0 {
		d.qps[n-1].flush()
	}
}

// rig drives a Queue on a fake device and a stepped clock, as the datapath would.
type rig struct {
	*Queue
	t        fataler
	dev      *fakeDevice
	now      time.Time
	arrived  [][]byte // the packets of the Received completions that wait
	censuses int      // that the Queue has asked for
}

func newRig(t fataler, o order, slow bool, cfg Config) *rig {
	t.Helper()
	r := &rig{t: t, dev: newFakeDevice(t, o, slow), now: epoch}
	cfg.Setup, cfg.ID, cfg.Policy = r.dev.setup, 42, cmp.Or(cfg.Policy, Windows)
	var err error
	if r.Queue, err = New(r.now, r.dev, cfg); err != nil {
		t.Fatalf("%v", err)
	}
	r.dev.inSetup = false
	if err := r.Start(r.now); err != nil {
		t.Fatalf("%v", err)
	}
	return r
}

func plainRig(t fataler) *rig { return newRig(t, oldestFirst, false, Config{}) }

func (r *rig) wantCensuses() *rig {
	r.cfg.Census = func() { r.censuses++ }
	return r
}

func (r *rig) out(packet []byte) bool { return r.Outbound(r.now, 1, packet) }

// arrive lets a packet take a buffer, and leaves it undelivered.
func (r *rig) arrive(packet []byte) bool {
	if !r.dev.arrive(peerQPN, len(packet)) {
		return false
	}
	r.arrived = append(r.arrived, packet)
	return true
}

func (r *rig) in(packet []byte) {
	r.t.Helper()
	if !r.arrive(packet) {
		r.t.Fatalf("RNR")
	}
	r.poll()
}

func (r *rig) poll() {
	for len(r.dev.completions) > 0 {
		c := r.dev.completions[0]
		r.dev.completions = r.dev.completions[1:]
		if c.QPN != peerQPN {
			if !r.Handle(r.now, c) {
				r.t.Fatalf("the Queue disowns %+v", c)
			}
			continue
		}
		slot, data := r.Take(c)
		if len(data) != len(r.arrived[0]) {
			r.t.Fatalf("took %d bytes of %d", len(data), len(r.arrived[0]))
		}
		r.Inbound(r.now, 1, r.arrived[0])
		r.arrived = r.arrived[1:]
		r.Release(r.now, slot)
	}
}

// settle runs turns until nothing more can happen at this instant.
func (r *rig) settle() {
	for r.dev.Flush(r.now); len(r.dev.jobs)+len(r.dev.completions) > 0; r.dev.Flush(r.now) {
		r.dev.finishJobs()
		r.poll()
	}
}

// wait lets time pass, calling Tick only when the Queue asks for it.
func (r *rig) wait(d time.Duration) {
	r.t.Helper()
	end := r.now.Add(d)
	for spins := 0; ; spins++ {
		r.settle()
		at := r.Deadline()
		if at.IsZero() || at.After(end) {
			break
		}
		if at.After(r.now) {
			r.now, spins = at, 0
		} else if spins > 2 {
			r.t.Fatalf("Tick does not move the deadline: %+v", r.Stats())
		}
		r.Tick(r.now)
	}
	r.now = end
}

// expect checks the open windows, and the target less the floor.
func (r *rig) expect(open int64, slots int) {
	r.t.Helper()
	if s := r.Stats(); s.OpenWindowBytes != open || s.Target-s.Floor != slots {
		r.t.Fatalf("got %+v, want %d bytes open and %d slots above the floor", s, open, slots)
	}
}

// expectRest checks that all is as it was at the start.
func (r *rig) expectRest() {
	r.t.Helper()
	s, size := r.Stats(), r.cfg.Size
	if s.Target != size || s.Posted != size || len(r.dev.buffers) != size || r.pool.InUse() != size ||
		r.dev.memory >= int64(size+r.pool.ahead+chunkSlots)*SlotSize {
		r.t.Fatalf("not at rest: %+v, with %d slots out and %d bytes on the device", s, r.pool.InUse(), r.dev.memory)
	}
}
