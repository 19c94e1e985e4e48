package rig

import (
	"context"
	"fmt"
	"net"
	"slices"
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

// source is a flow of one of the senders.
type source struct {
	flow
	sender int
	kind   record.Traffic
}

var writeSizes = map[record.Traffic]int{record.Bulk: traffic.Bulk, record.Small: smallWrite, record.UDP: datagramSize}

// load is the senders' flows to the receiver.
type load struct {
	sources []source
	streams []*traffic.Stream // those of them that are TCP
}

func tcpOptions(c record.Case) traffic.TCP { return traffic.TCP{Congestion: c.Congestion, MSS: c.MSS} }

func (n *network) openLoad(ctx context.Context, c record.Case) (*load, error) {
	l := &load{}
	for i, s := range n.senders {
		for _, kind := range slices.Repeat(c.Traffic.Kinds(), c.Flows) {
			f, err := l.open(ctx, kind, tcpOptions(c), s, n.receiver)
			if err != nil {
				l.abort()
				return nil, fmt.Errorf("connect sender %d to the receiver: %w", i+1, err)
			}
			l.sources = append(l.sources, source{f, i, kind})
		}
	}
	return l, nil
}

func (l *load) open(ctx context.Context, kind record.Traffic, tcp traffic.TCP, from, to *station.Station) (flow, error) {
	if kind == record.UDP {
		return traffic.OpenFlood(from.Host, to.Host, from.Addr, to.Addr)
	}
	s, err := tcp.Open(ctx, from.Host, to.Host, to.Addr)
	if err == nil {
		l.streams = append(l.streams, s)
	}
	return s, err
}

// send has all flows send until ctx ends.
func (l *load) send(ctx context.Context, running *sync.WaitGroup) {
	for _, s := range l.sources {
		running.Go(func() { s.Send(ctx, writeSizes[s.kind]) })
	}
}

// received returns the bytes that the receiving programs have read from each source.
func (l *load) received() []float64 {
	bytes := make([]float64, len(l.sources))
	for i, s := range l.sources {
		bytes[i] = float64(s.Received())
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
	for _, s := range l.sources {
		s.Abort()
	}
}

// openProber probes from the bystander or, for requests and replies, from behind a sender's own bulk.
func (n *network) openProber(ctx context.Context, c record.Case) (*traffic.Prober, error) {
	var near, far net.Conn
	var err error
	if c.Traffic == record.Request || c.Traffic == record.Mixed {
		near, far, err = tcpOptions(c).Connect(ctx, n.senders[0].Host, n.receiver.Host, n.receiver.Addr)
	} else {
		near, far, err = traffic.ConnectUDP(n.bystander.Host, n.receiver.Host, n.bystander.Addr, n.receiver.Addr)
	}
	if err != nil {
		return nil, fmt.Errorf("connect the probes to the receiver: %w", err)
	}
	return traffic.NewProber(near, far), nil
}
