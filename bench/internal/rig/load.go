package rig

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/station"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
)

const (
	smallWrite = 200
	// datagramSize is what fits an Ethernet frame, as most UDP programs choose.
	datagramSize = 1400
)

// flow is a TCP stream or a UDP flood.
type flow interface {
	Send(ctx context.Context, size int)
	Received() int64
	Abort()
}

// load is the senders' flows to the receiver.
type load struct {
	bySender [][]flow
	streams  []*traffic.Stream // those of them that are TCP
	size     int
}

func tcpOptions(c record.Case) traffic.TCP { return traffic.TCP{Congestion: c.Congestion, MSS: c.MSS} }

func (n *network) openLoad(ctx context.Context, c record.Case) (*load, error) {
	l := &load{bySender: make([][]flow, len(n.senders)), size: traffic.Bulk}
	switch c.Traffic {
	case record.Small:
		l.size = smallWrite
	case record.UDP:
		l.size = datagramSize
	default:
	}
	for i, s := range n.senders {
		for range c.Flows {
			f, err := l.open(ctx, c, s, n.receiver)
			if err != nil {
				l.abort()
				return nil, fmt.Errorf("connect sender %d to the receiver: %w", i+1, err)
			}
			l.bySender[i] = append(l.bySender[i], f)
		}
	}
	return l, nil
}

func (l *load) open(ctx context.Context, c record.Case, from, to *station.Station) (flow, error) {
	if c.Traffic == record.UDP {
		return traffic.OpenFlood(from.Host, to.Host, from.Addr, to.Addr)
	}
	s, err := tcpOptions(c).Open(ctx, from.Host, to.Host, to.Addr)
	if err == nil {
		l.streams = append(l.streams, s)
	}
	return s, err
}

// send has all flows send until ctx ends.
func (l *load) send(ctx context.Context, running *sync.WaitGroup) {
	for _, flows := range l.bySender {
		for _, f := range flows {
			running.Go(func() { f.Send(ctx, l.size) })
		}
	}
}

// received returns the bytes that have come from each sender.
func (l *load) received() []float64 {
	bytes := make([]float64, len(l.bySender))
	for i, flows := range l.bySender {
		for _, f := range flows {
			bytes[i] += float64(f.Received())
		}
	}
	return bytes
}

// windows returns the sum of the windows that the senders' sockets see.
func (l *load) windows() (sum int64) {
	for _, s := range l.streams {
		sum += s.Window()
	}
	return sum
}

// finish closes the connections in good order, as far as that goes before the deadline.
func (l *load) finish(ctx context.Context, deadline time.Time) (lost int) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	lost = l.lost()
	var closing sync.WaitGroup
	for _, s := range l.streams {
		closing.Go(func() { _ = s.Finish(ctx) }) // one that is cut short was slow, not lost
	}
	closing.Wait()
	l.abort()
	return lost
}

func (l *load) lost() (count int) {
	for _, s := range l.streams {
		if s.Err() != nil {
			count++
		}
	}
	return count
}

func (l *load) abort() {
	for _, flows := range l.bySender {
		for _, f := range flows {
			f.Abort()
		}
	}
}

// openProber probes from the bystander or, for requests and replies, from behind a sender's own bulk.
func (n *network) openProber(ctx context.Context, c record.Case) (*traffic.Prober, error) {
	var near, far net.Conn
	var err error
	if c.Traffic == record.Request {
		near, far, err = tcpOptions(c).Connect(ctx, n.senders[0].Host, n.receiver.Host, n.receiver.Addr)
	} else {
		near, far, err = traffic.ConnectUDP(n.bystander.Host, n.receiver.Host, n.bystander.Addr, n.receiver.Addr)
	}
	if err != nil {
		return nil, fmt.Errorf("connect the probes to the receiver: %w", err)
	}
	return traffic.NewProber(near, far), nil
}
