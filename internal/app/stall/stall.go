// Package stall makes a receiver slow on purpose.
package stall

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/verbs"
)

// Device is a device whose owners can be made to stand still while its transport
// keeps answering, as a card's does when its host is busy elsewhere.
type Device struct {
	verbs.Device
	next  atomic.Int64              // the length of the stall that is asked for
	end   atomic.Pointer[time.Time] // of the last that began
	first *queue

	mu     sync.Mutex
	queues []*queue
}

type queue struct {
	verbs.Queue
	device  *Device
	held    ring.Ring[verbs.Completion]
	backlog Backlog
	peak    Backlog // under the device's lock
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
	d.Device, d.first = inner, d.add(inner)
	d.end.Store(&poll.Now)
	return d
}

// OpenQueue implements [verbs.Device].
func (d *Device) OpenQueue() (verbs.Queue, error) {
	inner, err := d.Device.OpenQueue()
	if err != nil {
		return nil, err
	}
	return d.add(inner), nil
}

func (d *Device) add(inner verbs.Queue) *queue {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queues = append(d.queues, &queue{Queue: inner, device: d})
	return d.queues[len(d.queues)-1]
}

// Hold keeps all owners in Poll for length from the next call, so that nothing is
// delivered or reposted. It is for any goroutine.
func (d *Device) Hold(length time.Duration) { d.next.Store(int64(length)) }

// Peak returns the most that stalls have piled up since the last call, summed over the queues. It is for any goroutine.
func (d *Device) Peak() (peak Backlog) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, q := range d.queues {
		peak, q.peak = Backlog{peak.Messages + q.peak.Messages, peak.Bytes + q.peak.Bytes}, Backlog{}
	}
	return peak
}

// Wait implements [verbs.Queue].
func (d *Device) Wait(fds []unix.PollFd, deadline time.Time) error {
	return d.first.Wait(fds, deadline)
}

// Poll implements [verbs.Queue].
func (d *Device) Poll(now time.Time, out []verbs.Completion) int { return d.first.Poll(now, out) }

func (q *queue) Wait(fds []unix.PollFd, deadline time.Time) error {
	if q.held.Len() > 0 {
		deadline = poll.Now
	}
	return q.Queue.Wait(fds, deadline)
}

func (q *queue) Poll(now time.Time, out []verbs.Completion) int {
	d := q.device
	if d.next.Load() != 0 {
		if length := d.next.Swap(0); length != 0 { // or another queue was first
			d.end.Store(new(now.Add(time.Duration(length))))
		}
	}
	end := *d.end.Load()
	if !now.Before(end) && q.held.Len() == 0 {
		return q.Queue.Poll(now, out)
	}
	for ; now.Before(end); now = time.Now() {
		q.gather(now, out)
		q.Flush(now)
		if q.Queue.Wait(nil, end) != nil {
			break // the owner's own Wait will say so
		}
	}
	// The transport goes on while the owner catches up. A card's would take none of its time, so it gets little.
	q.gather(now, out[:(len(out)+3)/4])
	d.mu.Lock()
	q.peak = Backlog{max(q.peak.Messages, q.backlog.Messages), max(q.peak.Bytes, q.backlog.Bytes)}
	d.mu.Unlock()

	n := min(len(out), q.held.Len())
	for i := range n {
		out[i] = q.held.Pop()
		q.backlog.add(out[i], -1)
	}
	return n
}

func (q *queue) gather(now time.Time, scratch []verbs.Completion) {
	for _, c := range scratch[:q.Queue.Poll(now, scratch)] {
		q.held.Push(c)
		q.backlog.add(c, 1)
	}
}
