package underlay

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/timer"
)

const (
	// The link is congested while datagrams take datagramQueue of socket memory. With the run that passes
	// that mark, they then have about as much of a qdisc as Linux allows any UDP socket by default.
	datagramQueue = 96 << 10
	// The socket's memory is read each time that so many bytes of datagrams have been sent.
	checkEvery = 32 << 10
	// runOverhead is about what Linux charges for a send beyond its bytes.
	runOverhead = 1 << 10

	// A queue that has not moved at stuckChecks checks, stuckEvery apart, is not a slow link's. It
	// may be waiting for ARP, for a host that was resolved a moment ago.
	stuckEvery  = 20 * time.Millisecond
	stuckChecks = 4
)

// congestion holds datagrams back for a slow link, since they have no window to do that. They leave by
// a socket of their own, whose memory says how many of them the host has yet to transmit.
type congestion struct {
	// Both are nil but on queue 0. The second takes the datagrams for hosts that may be absent.
	datagrams, unresolved *socket

	unchecked int    // bytes
	queued    uint32 // at the last check

	checkAt time.Time // zero unless the link is congested
	unmoved int       // checks in a row
	stuck   bool      // datagrams are not held, until the queue is short again
}

// Congested implements [Link].
func (c *congestion) Congested() bool { return !c.checkAt.IsZero() }

// check reads how much waits, and takes a queue that does not move for stuck.
func (c *congestion) check(now time.Time) {
	before := c.queued
	c.queued, c.unchecked, c.checkAt = c.datagrams.memory()[unix.SK_MEMINFO_WMEM_ALLOC], 0, time.Time{}
	c.unmoved++
	if c.queued != before || c.queued < datagramQueue {
		c.unmoved = 0
	}
	c.stuck = c.queued >= datagramQueue && (c.stuck || c.unmoved >= stuckChecks)
	if c.queued >= datagramQueue && !c.stuck {
		c.checkAt = now.Add(stuckEvery)
	}
}

// watch adds the end of a congestion to what a wait is for. Linux calls a socket writable when half its buffer is free.
func (c *congestion) watch(fds []unix.PollFd, deadline time.Time) ([]unix.PollFd, time.Time) {
	if !c.Congested() {
		return fds, deadline
	}
	return append(fds, unix.PollFd{Fd: int32(c.datagrams.fd), Events: unix.POLLOUT}), timer.Earliest(deadline, c.checkAt)
}

// woken takes the outcome of a wait that watch has added to.
func (c *congestion) woken(fds []unix.PollFd, n *neighbors) {
	if !c.Congested() {
		return
	}
	events := fds[len(fds)-1].Revents
	if events&unix.POLLERR != 0 {
		n.readStamps(c.datagrams)
	}
	switch now := time.Now(); {
	case events&unix.POLLOUT != 0:
		c.checkAt, c.queued = time.Time{}, 0
	case !now.Before(c.checkAt):
		c.check(now)
	}
}
