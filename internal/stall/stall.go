// Package stall makes a receiver slow on purpose.
package stall

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/poll"
	"github.com/ipoibd/ipoibd/verbs"
)

// Device is a device whose owner can be made to stand still while its transport
// keeps answering, as a card's does when its host is busy elsewhere.
type Device struct {
	verbs.Device
	next atomic.Int64 // the length of the stall that is asked for
	held []verbs.Completion
}

// Wrap puts d around inner, and returns d.
func (d *Device) Wrap(inner verbs.Device) verbs.Device {
	d.Device = inner
	return d
}

// Hold keeps the owner in its next Poll for length, so that nothing is delivered
// or reposted. It is for any goroutine.
func (d *Device) Hold(length time.Duration) { d.next.Store(int64(length)) }

// Wait implements [verbs.Device].
func (d *Device) Wait(fds []unix.PollFd, deadline time.Time) error {
	if len(d.held) > 0 {
		deadline = poll.Now
	}
	return d.Device.Wait(fds, deadline)
}

// Poll implements [verbs.Device].
func (d *Device) Poll(now time.Time, out []verbs.Completion) int {
	if d.next.Load() != 0 {
		for end := now.Add(time.Duration(d.next.Swap(0))); now.Before(end); now = time.Now() {
			d.held = append(d.held, out[:d.Device.Poll(now, out)]...)
			d.Flush(now)
			if d.Device.Wait(nil, end) != nil {
				break // the owner's own Wait will say so
			}
		}
	}
	if len(d.held) == 0 {
		return d.Device.Poll(now, out)
	}
	// The transport goes on while the owner catches up.
	d.held = append(d.held, out[:d.Device.Poll(now, out)]...)
	n := copy(out, d.held)
	d.held = d.held[n:]
	return n
}
