// Package demo runs two hosts on this machine, and shows the SRQ following their TCP windows.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sync/errgroup"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/station"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
	"github.com/ipoibd/ipoibd/srq"
)

const (
	underlayMTU = 9000
	interval    = 500 * time.Millisecond
	// settling bounds the wait for the SRQ to fall back once the connections have closed.
	settling = 15 * time.Second
	// The bar has a mark for each barUnit buffers that are posted.
	barUnit, barWidth = 8, 24
)

// Config describes a demo.
type Config struct {
	// One connection sends for Duration. After a third of it, the rest of Flows join.
	Flows      int
	Duration   time.Duration
	Congestion string
	// Stall is how long the receiver stands still, once a second.
	Stall     time.Duration
	Interface datapath.Config
}

type demo struct {
	Config
	out              io.Writer
	sender, receiver *station.Station

	streams []*traffic.Stream
	open    atomic.Int32
	ended   errgroup.Group
}

// Run runs the demo to its end, or until ctx ends, and removes the hosts.
func Run(ctx context.Context, out io.Writer, c Config) (err error) {
	prefix := func(s string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(s)} }
	hosts, err := host.NewPair(underlayMTU, prefix("192.0.2.1/24"), prefix("192.0.2.2/24"))
	if err != nil {
		return fmt.Errorf("%w: the demo needs root, or user namespaces that may make networks", err)
	}
	defer hosts.Close()

	d, config := &demo{Config: c, out: out}, daemon.Config{Interface: c.Interface}
	d.sender, err = station.Start(hosts.A, netip.MustParsePrefix("198.51.100.1/24"), config, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.sender.Stop()) }()
	d.receiver, err = station.Start(hosts.B, netip.MustParsePrefix("198.51.100.2/24"), config, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.receiver.Stop()) }()

	flows, cut := context.WithCancel(ctx)
	err = d.watch(flows)
	cut()
	delivered := d.ended.Wait()
	switch {
	case ctx.Err() != nil:
		d.print("\nInterrupted. Both hosts are removed.\n")
		return nil
	case err != nil:
		return err
	case delivered != nil:
		return fmt.Errorf("a TCP connection was lost: %w", delivered)
	}
	return d.summarise()
}

// addFlow opens a connection that sends until the given time, or is cut when ctx ends.
func (d *demo) addFlow(ctx context.Context, until time.Time) error {
	s, err := traffic.TCP{Congestion: d.Congestion}.Open(ctx, d.sender.Host, d.receiver.Host, d.receiver.Addr)
	if err != nil {
		return err
	}
	d.streams = append(d.streams, s)
	d.open.Add(1)
	d.ended.Go(func() error {
		defer d.open.Add(-1)
		sending, cancel := context.WithDeadline(ctx, until)
		defer cancel()
		s.Send(sending, traffic.Bulk)
		return s.Finish(ctx)
	})
	return nil
}

func (d *demo) received() (bytes int64) {
	for _, s := range d.streams {
		bytes += s.Received()
	}
	return bytes
}

func (d *demo) print(text string) { _, _ = io.WriteString(d.out, text) } // a closed pipe ends the process anyway

// watch starts the connections, and prints a row at each interval until the SRQ has fallen back.
func (d *demo) watch(ctx context.Context) error {
	idle, err := d.receiver.Status()
	if err != nil {
		return err
	}
	start := time.Now()
	end := start.Add(d.Duration)
	if err := d.addFlow(ctx, end); err != nil {
		return err
	}
	d.print(fmt.Sprintf("Two hosts on a virtual Ethernet, each with the embedded RoCEv2 engine and an interface of MTU %d.\n"+
		"TCP runs from %v to %v. The receiver's SRQ (policy %s) is on the right.\n\n"+
		"  TIME  FLOWS   Gb/s   WINDOWS  RNR NAKS    MEMORY  TARGET  POSTED\n", idle.MTU, d.sender.Addr, d.receiver.Addr, idle.SRQ.Policy))

	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	flows, lastAt, lastBytes := 1, start, int64(0)
	for row := 1; ; row++ {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		}
		s, err := d.receiver.Status()
		if err != nil {
			return err
		}
		now, bytes, open := time.Now(), d.received(), d.open.Load()
		d.printRow(now.Sub(start), open, float64(bytes-lastBytes)*8/float64(now.Sub(lastAt)), s)
		lastAt, lastBytes = now, bytes
		if open == 0 && (atRest(s.SRQ, idle.SRQ) || now.Sub(end) > settling) {
			return nil
		}
		for ; flows < d.Flows && now.Sub(start) >= d.Duration/3; flows++ {
			if err := d.addFlow(ctx, end); err != nil {
				return err
			}
		}
		if row%int(time.Second/interval) == 1 && now.Before(end) {
			d.receiver.Stall.Hold(d.Stall)
		}
	}
}

func atRest(q, idle srq.Stats) bool {
	return q.Granted == 0 && q.Posted-q.Floor <= idle.Posted-idle.Floor && q.MemoryBytes <= 2*idle.MemoryBytes
}

func (d *demo) printRow(at time.Duration, flows int32, gbps float64, s datapath.Status) {
	const mib = float64(units.MiB)
	q := s.SRQ
	bar := strings.Repeat("#", min((q.Posted+barUnit-1)/barUnit, barWidth))
	d.print(fmt.Sprintf("%5.1fs %6d %6.2f %6.1fMiB %9d %6.0fMiB %7d %7d %s\n",
		at.Seconds(), flows, gbps, float64(q.OpenWindowBytes)/mib, *s.Counters.RNRNaksSent, float64(q.MemoryBytes)/mib, q.Target, q.Posted, bar))
}

func (d *demo) summarise() error {
	tx, err := d.sender.Status()
	if err != nil {
		return err
	}
	rx, err := d.receiver.Status()
	if err != nil {
		return err
	}
	bytes := float64(d.received())
	d.print(fmt.Sprintf("\n%s delivered, %.2f Gb/s on average, and no TCP connection lost. RNR NAKs: %d. QPs replaced: %d.\n",
		units.BytesSize(bytes), bytes*8/float64(d.Duration), *rx.Counters.RNRNaksSent, tx.Counters.Reconnects))
	return nil
}
