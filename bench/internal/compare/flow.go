package compare

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/traffic"
)

// flow is a TCP connection that sends all it can. Unlike one of iperf3's, its progress can be read at any moment.
type flow struct {
	*traffic.Stream
	stop    context.CancelFunc
	stopped chan struct{}
}

// open starts a flow along the path.
func (t *trial) open(ctx context.Context, from, to int) (*flow, error) {
	return t.openTo(ctx, from, to, t.addr(to))
}

func (t *trial) openTo(ctx context.Context, from, to int, addr netip.Addr) (*flow, error) {
	s, err := traffic.TCP{Congestion: t.Congestion}.Open(ctx, t.hosts[from], t.hosts[to], addr)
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
	f, err := t.open(ctx, 0, to)
	if err == nil {
		err = sleep(ctx, 100*time.Millisecond)
	}
	if err != nil {
		return err
	}
	return f.finish(ctx)
}

// rates lets flows settle, and returns the bits a second that each then delivers.
func (t *trial) rates(ctx context.Context, settle time.Duration, flows ...*flow) ([]float64, error) {
	if err := sleep(ctx, settle); err != nil {
		return nil, err
	}
	start, rates := time.Now(), make([]float64, len(flows))
	for i, f := range flows {
		rates[i] = float64(f.Received())
	}
	if err := sleep(ctx, t.load); err != nil {
		return nil, err
	}
	took := time.Since(start).Seconds()
	for i, f := range flows {
		if err := f.Err(); err != nil {
			return nil, fmt.Errorf("a TCP connection was lost: %w", err)
		}
		rates[i] = 8 * (float64(f.Received()) - rates[i]) / took
	}
	return rates, nil
}
