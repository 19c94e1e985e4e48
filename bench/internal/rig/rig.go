package rig

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
	"github.com/ipoibd/ipoibd/verbs"
)

// answerWithin is how long the receiver has to answer a probe once the load is off.
const answerWithin = 3 * time.Second

const maxGarbage = 4 << 30

// Rig runs cases, one at a time.
type Rig struct {
	// Capture, if set, gets the packets of every run.
	Capture *Capture
}

// Machines says where the runs take place.
func (Rig) Machines() (sender, receiver record.Machine) {
	m := record.ThisMachine(verbs.Soft, "veth", true)
	return m, m
}

// Check reports whether the kernel has what a case needs.
func (Rig) Check(c record.Case) error {
	h, err := host.New()
	if err != nil {
		return err
	}
	defer h.Close()
	return tcpOptions(c).Check(h)
}

// run is one run of a case.
type run struct {
	record.Case
	*network
	prober *traffic.Prober
	watch  *watch
	load   *load // nil while the connections are closed

	trial record.Trial
	// The bytes that came while there was load, and how long that was.
	bySender []float64
	byKind   map[record.Traffic]float64
	loaded   time.Duration
	// earlyOverflows is what the TAPs dropped as they came up.
	earlyOverflows uint64
}

// Run runs a case once, on hosts of its own.
func (r Rig) Run(ctx context.Context, c record.Case) (_ record.Trial, err error) {
	// A collection would stop all the hosts at once. The packet path makes no garbage, so it can wait.
	runtime.GC()
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(maxGarbage))
	// Each daemon gets a thread, as it would in a process of its own.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(runtime.NumCPU() + c.Senders + 2))
	// A real receiver has a CPU of its own. Among dozens of busy threads it would get a sliver of one, and never catch up after a stall.
	cpus, err := testbed.ReserveCPU()
	if err != nil {
		return record.Trial{}, err
	}
	defer func() { err = errors.Join(err, cpus.Release()) }()

	n, err := newNetwork(c, r.Capture == nil, cpus)
	if err != nil {
		return record.Trial{}, err
	}
	defer func() { err = errors.Join(err, n.close()) }()
	if r.Capture != nil {
		finish, failure := r.Capture.start(n.receiver.Host)
		if failure != nil {
			return record.Trial{}, failure
		}
		defer func() { err = errors.Join(err, n.stop(), finish()) }()
	}

	u := &run{
		Case: c, network: n, trial: record.Trial{Figures: map[record.Figure]float64{}},
		bySender: make([]float64, c.Senders), byKind: map[record.Traffic]float64{},
	}
	if r.Capture != nil {
		u.trial.Note = "captured, so without UDP offloads"
	}
	if err := u.measure(ctx); err != nil {
		return record.Trial{}, err
	}
	// Up to the daemons' very end, as a capture is.
	err = n.stop()
	u.countRNR()
	return u.trial, err
}

func (u *run) measure(ctx context.Context) (err error) {
	if u.prober, err = u.openProber(ctx, u.Case); err != nil {
		return err
	}
	defer u.prober.Abort()
	defer func() {
		if u.load != nil {
			u.load.abort()
		}
	}()
	u.awaitAnswer(ctx)
	if u.earlyOverflows, err = u.tapOverflows(); err != nil {
		return err
	}
	u.watch = startWatch(u.receiver)
	defer u.watch.stop()

	for range u.Bursts {
		if u.load == nil {
			if u.load, err = u.openLoad(ctx, u.Case); err != nil {
				return err
			}
		}
		u.burst(ctx)
		if u.Pause > 0 {
			u.pause(ctx)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	u.watch.stop()
	u.awaitAnswer(ctx)
	return errors.Join(ctx.Err(), u.collect())
}

func (u *run) awaitAnswer(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	if !u.prober.CatchUp(ctx) {
		u.trial.Note = "the receiver answered no probe for " + answerWithin.String()
	}
}

// burst runs the load, the probes and the stalls for the case's duration.
func (u *run) burst(ctx context.Context) {
	start, before := time.Now(), u.load.received()
	ctx, cancel := context.WithDeadline(ctx, start.Add(u.Duration.Duration()))
	defer cancel()
	var running sync.WaitGroup
	u.load.send(ctx, &running)
	running.Go(func() { u.prober.Send(ctx) })
	running.Go(func() { u.stall(ctx, start) })

	for len(u.load.streams) > 0 && testbed.Sleep(ctx, sampleEvery+time.Duration(len(u.load.streams))*50*time.Microsecond) == nil {
		u.keepMax(record.PeakWindows, float64(u.load.windows()))
	}
	<-ctx.Done()
	for i, bytes := range u.load.received() {
		s := u.load.sources[i]
		u.bySender[s.sender] += bytes - before[i]
		u.byKind[s.kind] += bytes - before[i]
	}
	u.loaded += time.Since(start)
	running.Wait()
}

func (u *run) stall(ctx context.Context, start time.Time) {
	for at := u.StallGap; u.Stall > 0 && (at+u.Stall).Duration() <= u.Duration.Duration(); at += u.Stall + u.StallGap {
		if testbed.Sleep(ctx, time.Until(start.Add(at.Duration()))) != nil {
			return
		}
		u.receiver.Stall.Hold(u.Stall.Duration())
	}
}

func (u *run) pause(ctx context.Context) {
	end := time.Now().Add(u.Pause.Duration())
	if u.Between == record.Close {
		u.trial.Figures[record.TCPLost] += float64(u.load.finish(ctx, end))
		u.load = nil
	}
	_ = testbed.Sleep(ctx, time.Until(end)) // the caller looks at ctx
	if s, err := u.receiver.Status(); err == nil {
		u.keepMax(record.RestPosted, float64(s.SRQ.Posted))
	}
}

func (u *run) keepMax(f record.Figure, value float64) {
	u.trial.Figures[f] = max(u.trial.Figures[f], value)
}
