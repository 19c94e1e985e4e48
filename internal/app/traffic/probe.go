package traffic

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
)

const (
	probeEvery = 2 * time.Millisecond
	// A probe is the time at which it left, and whether it counts.
	probeLen = 9
)

// Prober measures round trips over TCP or UDP. Probes leave at a steady rate,
// answered or not, so that a pause counts for all the probes that it delays.
type Prober struct {
	near, far net.Conn
	epoch     time.Time
	caughtUp  chan struct{}

	mu        sync.Mutex
	sent      int
	latencies []time.Duration
}

// NewProber takes the two ends of a connection, and has the far one answer.
func NewProber(near, far net.Conn) *Prober {
	p := &Prober{near: near, far: far, epoch: time.Now(), caughtUp: make(chan struct{}, 1)}
	go eachProbe(far, func(probe []byte) { _, _ = far.Write(probe) })
	go eachProbe(near, p.answered)
	return p
}

func eachProbe(c net.Conn, f func([]byte)) {
	for probe := make([]byte, probeLen); ; {
		switch _, err := io.ReadFull(c, probe); {
		case err == nil:
			f(probe)
		case !errors.Is(err, syscall.EHOSTUNREACH): // which is ICMP about an earlier datagram
			return
		}
	}
}

func (p *Prober) answered(probe []byte) {
	if probe[8] == 0 {
		select {
		case p.caughtUp <- struct{}{}:
		default:
		}
		return
	}
	took := time.Since(p.epoch) - time.Duration(binary.BigEndian.Uint64(probe))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latencies = append(p.latencies, took)
}

func (p *Prober) send(counts byte) {
	probe := binary.BigEndian.AppendUint64(make([]byte, 0, probeLen), uint64(time.Since(p.epoch)))
	_, _ = p.near.Write(append(probe, counts)) // one that cannot leave is lost
}

// Send probes until ctx ends.
func (p *Prober) Send(ctx context.Context) {
	tick := time.NewTicker(probeEvery)
	defer tick.Stop()
	for ; ctx.Err() == nil; <-tick.C {
		p.mu.Lock()
		p.sent++
		p.mu.Unlock()
		p.send(1)
	}
}

// CatchUp reports whether a probe that does not count is answered before ctx
// ends. By then the earlier ones have been answered too, or never will be.
func (p *Prober) CatchUp(ctx context.Context) bool {
	select {
	case <-p.caughtUp: // from the last call
	default:
	}
	for {
		p.send(0)
		select {
		case <-p.caughtUp:
			return true
		case <-ctx.Done():
			return false
		case <-time.After(10 * probeEvery):
		}
	}
}

// Result returns how many probes were sent, and the round trips of those that were answered.
func (p *Prober) Result() (sent int, latencies []time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sent, p.latencies
}

// Abort closes the connection.
func (p *Prober) Abort() {
	for _, c := range []net.Conn{p.near, p.far} {
		if tcp, ok := c.(*net.TCPConn); ok {
			reset(tcp)
		} else {
			_ = c.Close()
		}
	}
}
