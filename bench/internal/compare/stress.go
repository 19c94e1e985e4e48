package compare

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	"gonum.org/v1/gonum/floats"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
)

const (
	lossOneIn = 100
	// A rate is taken once its flows have run for settling, or through a bottleneck or a delay for slowStart.
	settling  = 500 * time.Millisecond
	slowStart = 2 * time.Second
	// pingEvery is just past the 10 ms below which ping spins while it waits.
	pingEvery = 12 * time.Millisecond
	// resting is the time in which a daemon should have given back what a load took.
	resting = 15 * time.Second
)

func underLoss(ctx context.Context, t *trial) (figures, error) {
	clean, err := t.rates(ctx, settling, t.along(0, 1))
	if err == nil {
		err = t.lose(ctx, lossOneIn)
	}
	if err != nil {
		return nil, err
	}
	lossy, err := t.rates(ctx, settling)
	if err != nil {
		return nil, err
	}
	return figures{record.Before: clean[0], record.Goodput: lossy[0], record.Kept: lossy[0] / clean[0]}, nil
}

func throughWire(ctx context.Context, t *trial) (figures, error) {
	rates, err := t.rates(ctx, slowStart, t.along(0, 1))
	if err != nil {
		return nil, err
	}
	found := figures{record.Goodput: rates[0]}
	if limit := t.measure.wire.rate; limit > 0 {
		found[record.Filled] = rates[0] / float64(limit)
	}
	return found, nil
}

func besideTCP(ctx context.Context, t *trial) (figures, error) {
	rates, err := t.rates(ctx, slowStart, t.along(0, 1), route{2, 1, testbed.Underlay(1).Addr()})
	if err != nil {
		return nil, err
	}
	both := floats.Sum(rates)
	return figures{record.Goodput: rates[0], record.Share: rates[0] / both, record.Filled: both / float64(t.measure.wire.rate)}, nil
}

func incast(ctx context.Context, t *trial) (figures, error) {
	var routes []route
	for from := 1; from < len(t.hosts); from++ {
		routes = append(routes, t.along(from, 0))
	}
	rates, err := t.rates(ctx, settling, routes...)
	if err != nil {
		return nil, err
	}
	all := floats.Sum(rates)
	return figures{record.Goodput: all, record.LeastShare: slices.Min(rates) / (all / float64(len(rates)))}, nil
}

func pingBesideBulk(ctx context.Context, t *trial) (figures, error) {
	if err := t.warm(ctx, 2); err != nil {
		return nil, err
	}
	near, far, err := traffic.ConnectUDP(t.hosts[0], t.hosts[2], t.addr(0), t.addr(2))
	if err != nil {
		return nil, err
	}
	echo := traffic.NewProber(near, far)
	defer echo.Abort()

	var (
		got   transfer
		found figures
	)
	all, ctx := errgroup.WithContext(ctx)
	all.Go(func() (err error) {
		got, err = t.iperf3TCP(ctx, 1)
		return err
	})
	// The probes begin after the flow, and end before it.
	const margin = 200 * time.Millisecond
	_ = testbed.Sleep(ctx, margin) // the others find out
	all.Go(func() error {
		out, err := run(ctx, t.hosts[0], words("env LC_ALL=C ping -n -i %v -c %d %v", pingEvery.Seconds(), (t.load-2*margin)/pingEvery, t.addr(2))...)
		if err == nil {
			found, err = parsePing(out)
		}
		return err
	})
	probing, stop := context.WithTimeout(ctx, t.load-2*margin)
	defer stop()
	echo.Send(probing)
	if err := all.Wait(); err != nil {
		return nil, err
	}
	_, echoes := echo.Result()
	found[record.Goodput], found[record.EchoP99] = got.bitsPerSecond(), record.Percentile(0.99, echoes)
	return found, nil
}

func withPeerFrozen(ctx context.Context, t *trial) (figures, error) {
	alone, err := t.rates(ctx, settling, t.along(0, 1))
	if err != nil {
		return nil, err
	}
	before, err := t.rates(ctx, settling, t.along(0, 2))
	if err != nil {
		return nil, err
	}
	frozen, daemon := t.timed[1], t.daemons[2].cmd.Process
	t.timed = t.timed[:1] // its loss is a figure, and no failure
	if err := daemon.Signal(syscall.SIGSTOP); err != nil {
		return nil, err
	}
	during, err := t.rates(ctx, 0)
	if err := errors.Join(err, daemon.Signal(syscall.SIGCONT)); err != nil {
		return nil, err
	}
	found := figures{
		record.Before: before[0], record.Goodput: during[0], record.TCPLost: 1,
		record.Kept: during[0] / before[0], record.KeptOfAlone: during[0] / alone[0],
	}
	// The sender is still blocked in mid-write, so what finish waits for has to cross after the thaw.
	if thawed := time.Now(); frozen.finish(ctx) == nil {
		found[record.TCPLost], found[record.CatchUp] = 0, time.Since(thawed).Seconds()
	}
	return found, nil
}

func atRest(ctx context.Context, t *trial) (figures, error) {
	peers := len(t.hosts) - 1
	// A few peers at a time, for so many flows would keep the next from even connecting.
	for first := 1; first <= peers; first += restingBatch {
		before := len(t.flows)
		for peer := first; peer < min(first+restingBatch, peers+1); peer++ {
			for _, r := range []route{t.along(0, peer), t.along(peer, 0)} {
				if _, err := t.open(ctx, r); err != nil {
					return nil, err
				}
			}
		}
		if err := testbed.Sleep(ctx, t.load); err != nil {
			return nil, err
		}
		var finishing errgroup.Group
		for _, f := range t.flows[before:] {
			finishing.Go(func() error { return f.finish(ctx) })
		}
		if err := finishing.Wait(); err != nil {
			return nil, fmt.Errorf("a TCP connection was lost: %w", err)
		}
	}
	if err := testbed.Sleep(ctx, resting); err != nil {
		return nil, err
	}
	proc, err := procfs.NewProc(t.daemons[0].cmd.Process.Pid)
	if err != nil {
		return nil, err
	}
	memory, err := proc.NewStatus()
	if err != nil {
		return nil, err
	}
	if t.path.name == record.Connected {
		if s, err := t.status(ctx, 0); err != nil || s.connected != peers {
			return nil, errors.Join(err, fmt.Errorf("%d of %d peers are connected", s.connected, peers))
		}
	}
	return figures{record.Resident: float64(memory.VmRSS), record.Anonymous: float64(memory.RssAnon), record.PeakResident: float64(memory.VmHWM)}, nil
}
