package rig

import (
	"context"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/station"
)

const sampleEvery = 20 * time.Millisecond

// watch samples the receiver. Its fields may be read after stop.
type watch struct {
	stop func()

	timeline                []record.Sample
	peakTarget, peakWaiting int
}

func startWatch(receiver *station.Station) *watch {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	w := &watch{stop: func() { cancel(); <-ended }}
	go func() {
		defer close(ended)
		start := time.Now()
		for w.sample(receiver, start); testbed.Sleep(ctx, sampleEvery) == nil; {
			w.sample(receiver, start)
		}
		w.sample(receiver, start)
	}()
	return w
}

func (w *watch) sample(receiver *station.Station, start time.Time) {
	s, err := receiver.Status()
	if err != nil {
		return // the run ends with the daemon's own error
	}
	backlog := receiver.Stall.Peak()
	w.peakTarget, w.peakWaiting = max(w.peakTarget, s.SRQ.Target), max(w.peakWaiting, backlog.Bytes)
	w.timeline = append(w.timeline, record.Sample{
		Seconds: time.Since(start).Round(100 * time.Microsecond).Seconds(), OpenWindowBytes: s.SRQ.OpenWindowBytes,
		Posted: s.SRQ.Posted, MemoryBytes: s.SRQ.MemoryBytes, Backlog: backlog.Messages, RNRNaks: s.Counters.RNRNaksSent,
	})
}
