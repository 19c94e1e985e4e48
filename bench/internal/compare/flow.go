package compare

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
)

// flow is a TCP connection that sends all it can. Unlike one of iperf3's, its progress can be read at any moment.
type flow struct {
	*traffic.Stream
	stop    context.CancelFunc
	stopped chan struct{}
}

// route is the two hosts of a flow, and the address that it goes to.
type route struct {
	from, to int
	addr     netip.Addr
}

// along returns a route along the path.
func (t *trial) along(from, to int) route { return route{from, to, t.addr(to)} }

func (t *trial) open(ctx context.Context, r route) (*flow, error) {
	s, err := traffic.TCP{Congestion: t.Congestion}.Open(ctx, t.hosts[r.from], t.hosts[r.to], r.addr)
	if err != nil {
		return nil, fmt.Errorf("nothing crosses: %w", err)
	}
	sending, stop := context.WithCancel(ctx)
	f := &flow{s, stop, make(chan struct{})}
	t.flows = append(t.flows, f)
	go func() {
		defer close(f.stopped)
		s.Send(sending, traffic.Bulk)
	}()
	return f, nil
}

// finish waits until all that was sent has arrived.
func (f *flow) finish(ctx context.Context) error {
	f.stop()
	<-f.stopped
	return f.Finish(ctx)
}

// warm has the first host find a peer, connect to it and grow its buffers, before anything is timed.
func (t *trial) warm(ctx context.Context, to int) error {
	f, err := t.open(ctx, t.along(0, to))
	if err == nil {
		err = testbed.Sleep(ctx, 100*time.Millisecond)
	}
	if err != nil {
		return err
	}
	return f.finish(ctx)
}

// rates adds flows to those that are timed, lets all settle, and returns the bits a second that each then delivers.
func (t *trial) rates(ctx context.Context, settle time.Duration, more ...route) ([]float64, error) {
	for _, r := range more {
		f, err := t.open(ctx, r)
		if err != nil {
			return nil, err
		}
		t.timed = append(t.timed, f)
	}
	if err := testbed.Sleep(ctx, settle); err != nil {
		return nil, err
	}
	start, rates := time.Now(), make([]float64, len(t.timed))
	for i, f := range t.timed {
		rates[i] = float64(f.Received())
	}
	if err := testbed.Sleep(ctx, t.load); err != nil {
		return nil, err
	}
	took := time.Since(start).Seconds()
	for i, f := range t.timed {
		if err := f.Err(); err != nil {
			return nil, fmt.Errorf("a TCP connection was lost: %w", err)
		}
		rates[i] = 8 * (float64(f.Received()) - rates[i]) / took
	}
	return rates, nil
}
