package compare

import (
	"context"
	"errors"
	"slices"

	"github.com/prometheus/procfs"
	"gonum.org/v1/gonum/floats"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
)

const (
	// The hosts of a bulk flow.
	sender, receiver = 0, 1
	// manyFlows is enough for a hash to give each of four workers some.
	manyFlows = 32
)

// perCPU names the rate of each host's daemon.
var perCPU = [...]record.Figure{sender: record.SentPerCPU, receiver: record.ReceivedPerCPU}

// usage is the seconds that a daemon has worked: its process on a CPU, and each worker by its own account.
type usage struct {
	cpu     float64
	workers []float64
}

// usage returns that of each daemon, if the path is ipoibd.
func (t *trial) usage(ctx context.Context) (all []usage, _ error) {
	if !t.path.name.IsIpoibd() {
		return nil, nil
	}
	for i, daemon := range t.daemons {
		proc, err := procfs.NewProc(daemon.cmd.Process.Pid)
		if err != nil {
			return nil, err
		}
		stat, statErr := proc.Stat()
		s, err := t.status(ctx, i)
		if err := errors.Join(statErr, err); err != nil {
			return nil, err
		}
		all = append(all, usage{stat.CPUTime(), s.busy})
	}
	return all, nil
}

// usageFigures returns what the daemons spent on a transfer. One that reports no workers has no share.
func usageFigures(got transfer, before, after []usage) figures {
	found := figures{record.Goodput: got.bitsPerSecond()}
	for i, u := range after {
		found[perCPU[i]] = 8 * got.Bytes / (u.cpu - before[i].cpu)
		if n := len(u.workers); n > 0 && n == len(before[i].workers) {
			busy := floats.SubTo(make([]float64, n), u.workers, before[i].workers)
			found[record.BusiestWorker] = max(found[record.BusiestWorker], slices.Max(busy)/floats.Sum(busy))
		}
	}
	return found
}

func acrossWorkers(ctx context.Context, t *trial) (figures, error) {
	before, err := t.usage(ctx)
	if err != nil {
		return nil, err
	}
	got, err := t.iperf3TCP(ctx, manyFlows)
	if err != nil {
		return nil, err
	}
	after, err := t.usage(ctx)
	return usageFigures(got, before, after), err
}

// pinned gives one host's daemon a CPU to itself. iperf3's client inherits the other CPUs from this process.
func pinned(host int) func(context.Context, *trial) (figures, error) {
	return func(ctx context.Context, t *trial) (_ figures, err error) {
		cpus, err := testbed.ReserveCPU()
		if err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, cpus.Release()) }()
		for _, p := range t.processes {
			err = errors.Join(err, cpus.Exclude(p.cmd.Process.Pid))
		}
		err = errors.Join(err, cpus.Pin(t.daemons[host].cmd.Process.Pid))
		if err != nil {
			return nil, err
		}
		found, err := acrossWorkers(ctx, t)
		delete(found, perCPU[1-host])
		delete(found, record.BusiestWorker)
		return found, err
	}
}
