package compare

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/host"
)

// patience is how much longer than its estimate a trial may take.
const patience = time.Minute

// figures is what one trial found.
type figures = map[record.Figure]float64

// trial is one measure of one path. It has hosts and processes of its own, so
// that nothing else runs beside it, and nothing of an earlier trial weighs on it.
type trial struct {
	*Plan
	measure *measure
	path    *path
	// load is how long each rate is measured.
	load time.Duration

	network *host.Network // nil if two hosts share a cable
	hosts   []*host.Host
	// daemons has the path's process on each host, if it has one.
	daemons   []*process
	processes []*process
	flows     []*flow
	// taps are the descriptors of the path "two TAPs", and copying its goroutines.
	taps    []int
	copying sync.WaitGroup
	// settings say how the path was set up, and handicap why it is not at its best.
	settings, handicap string
}

func underlayAddr(i int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}) }
func overlayAddr(i int) netip.Addr  { return netip.AddrFrom4([4]byte{198, 51, 100, byte(i + 1)}) }

func subnet(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, 24) }

// addr returns where the path reaches a host.
func (t *trial) addr(i int) netip.Addr {
	if t.path.name == record.Underlay {
		return underlayAddr(i)
	}
	return overlayAddr(i)
}

// run sets the trial up, measures, and removes all that it made.
func (t *trial) run(ctx context.Context) (figures, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, t.measure.cost(t.load)+patience, errors.New("the trial ran out of time"))
	defer t.close()
	defer cancel()
	if err := t.lay(ctx); err != nil {
		return nil, err
	}
	for i := range t.hosts {
		if err := t.path.start(ctx, t, i); err != nil {
			return nil, err
		}
	}
	found, err := t.measure.run(ctx, t)
	var gone error
	for _, p := range t.processes {
		gone = errors.Join(gone, p.gone())
	}
	if gone != nil && ctx.Err() == nil {
		return nil, gone // which is the cause of whatever else went wrong
	}
	if err == nil && t.measure.countsErrors && t.path.name.IsIpoibd() {
		found[record.QPErrors], err = t.qpErrors(ctx)
	}
	return found, err
}

// close follows the end of the context, which has ended the processes.
func (t *trial) close() {
	for _, f := range t.flows {
		f.Abort()
	}
	for _, p := range t.processes {
		<-p.ended
	}
	t.copying.Wait()
	for _, fd := range t.taps {
		_ = unix.Close(fd)
	}
	if t.network != nil {
		t.network.Close()
	}
	for _, h := range t.hosts {
		h.Close()
	}
}

// start starts a program that is to last as long as the trial.
func (t *trial) start(h *host.Host, cmd *exec.Cmd) (*process, error) {
	p, err := startProcess(h, cmd)
	if err == nil {
		t.processes = append(t.processes, p)
	}
	return p, err
}

// serve starts a server on the second host, and waits until it has written ready.
func (t *trial) serve(ctx context.Context, ready string, words ...string) error {
	p, err := t.start(t.hosts[1], command(ctx, words...))
	if err != nil {
		return err
	}
	return p.awaitText(ctx, ready)
}

func (t *trial) status(ctx context.Context, i int) (status, error) {
	out, err := run(ctx, t.hosts[i], t.daemons[i].cmd.Path, "status", "--json")
	if err != nil {
		return status{}, fmt.Errorf("ask for the status: %w", err)
	}
	return parseStatus(out)
}

func (t *trial) qpErrors(ctx context.Context) (lost float64, err error) {
	all := make([]status, len(t.hosts))
	var asking errgroup.Group
	for i := range all {
		asking.Go(func() (err error) {
			all[i], err = t.status(ctx, i)
			return err
		})
	}
	err = asking.Wait()
	for _, s := range all {
		lost += float64(s.qpErrors)
	}
	return lost, err
}
