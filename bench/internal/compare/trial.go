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
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

// trialMargin is how much longer than its estimate a trial may take.
const trialMargin = time.Minute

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
	timed     []*flow // those of them that rates measures
	// taps are the descriptors of the path "two TAPs", and copying its goroutines.
	taps    []int
	copying sync.WaitGroup
	// settings say how the path was set up, and handicap why it is not at its best.
	settings, handicap string
}

// addr returns where the path reaches a host.
func (t *trial) addr(i int) netip.Addr {
	return t.prefix(i).Addr()
}

func (t *trial) prefix(i int) netip.Prefix {
	switch t.path.name {
	case record.Underlay:
		return testbed.Underlay(i)
	case record.VXLANInside:
		return testbed.Inner(i)
	default:
		return testbed.Overlay(i)
	}
}

// run sets the trial up, measures, and removes all that it made.
func (t *trial) run(ctx context.Context) (figures, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, t.measure.cost(t.load)+trialMargin, errors.New("the trial ran out of time"))
	defer t.close()
	defer cancel()
	if err := t.buildWire(ctx); err != nil {
		return nil, err
	}
	for i := range t.hosts {
		if err := t.path.start(ctx, t, i); err != nil {
			return nil, err
		}
	}
	var found figures
	err := t.serve(ctx)
	if err == nil {
		found, err = t.measure.run(ctx, t)
	}
	var exited error
	for _, p := range t.processes {
		exited = errors.Join(exited, p.exitError())
	}
	if exited != nil && ctx.Err() == nil {
		return nil, exited // which is the cause of whatever else went wrong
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

// serve starts the servers of the measure's tools on the second host, once the path to it is warm.
func (t *trial) serve(ctx context.Context) error {
	for _, tool := range t.measure.tools {
		if tool.server == "" {
			continue
		}
		if err := t.warm(ctx, receiver); err != nil {
			return err
		}
		p, err := t.start(t.hosts[receiver], command(ctx, words("%s %s", tool.name(), tool.server)...))
		if err == nil {
			err = p.awaitText(ctx, tool.ready)
		}
		if err != nil {
			return err
		}
	}
	return nil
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
