// Package stall makes a receiver slow on purpose.
package stall

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/poll"
	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/verbs"
)

// Device is a device whose owner can be made to stand still while its transport
// keeps answering, as a card's does when its host is busy elsewhere.
type Device struct {
	verbs.Device
	next    atomic.Int64 // the length of the stall that is asked for
	held    ring.Ring[verbs.Completion]
	backlog Backlog

	mu   sync.Mutex
	peak Backlog
}

// Backlog is RC messages that have arrived and wait for the owner.
type Backlog struct{ Messages, Bytes int }

func (b *Backlog) add(c verbs.Completion, sign int) {
	if c.Kind == verbs.Received && c.From.QPN == 0 { // a datagram has a source
		b.Messages, b.Bytes = b.Messages+sign, b.Bytes+sign*c.Len
	}
}

// Wrap puts d around inner, and returns d.
func (d *Device) Wrap(inner verbs.Device) verbs.Device {
	d.Device = inner
	return d
}

// Hold keeps the owner in its next Poll for length, so that nothing is delivered
// or reposted. It is for any goroutine.
func (d *Device) Hold(length time.Duration) { d.next.Store(int64(length)) }

// Peak returns the most that stalls have piled up since the last call. It is for any goroutine.
func (d *Device) Peak() (peak Backlog) {
	d.mu.Lock()
	defer d.mu.Unlock()
	peak, d.peak = d.peak, Backlog{}
	return peak
}

// Wait implements [verbs.Device].
func (d *Device) Wait(fds []unix.PollFd, deadline time.Time) error {
	if d.held.Len() > 0 {
		deadline = poll.Now
	}
	return d.Device.Wait(fds, deadline)
}

// Poll implements [verbs.Device].
func (d *Device) Poll(now time.Time, out []verbs.Completion) int {
	if d.next.Load() == 0 && d.held.Len() == 0 {
		return d.Device.Poll(now, out)
	}
	for end := now.Add(time.Duration(d.next.Swap(0))); now.Before(end); now = time.Now() {
		d.gather(now, out)
		d.Flush(now)
		if d.Device.Wait(nil, end) != nil {
			break // the owner's own Wait will say so
		}
	}
	// The transport goes on while the owner catches up. A card's would take none of its time, so it gets little.
	d.gather(now, out[:(len(out)+3)/4])
	d.mu.Lock()
	d.peak = Backlog{max(d.peak.Messages, d.backlog.Messages), max(d.peak.Bytes, d.backlog.Bytes)}
	d.mu.Unlock()

	n := min(len(out), d.held.Len())
	for i := range n {
		out[i] = d.held.Pop()
		d.backlog.add(out[i], -1)
	}
	return n
}

func (d *Device) gather(now time.Time, scratch []verbs.Completion) {
	for _, c := range scratch[:d.Device.Poll(now, scratch)] {
		d.held.Push(c)
		d.backlog.add(c, 1)
	}
}
