package datapath

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// Run is the loop. It returns nil when ctx ends, or the reason why it cannot go
// on. By then nothing uses the TAPs any more. It outlasts its interfaces.
func (p *Port) Run(ctx context.Context) error {
	p.setLooping(true)
	defer close(p.looped)
	defer p.setLooping(false)
	defer p.jobs.stop()
	defer func() {
		for _, i := range p.interfaces {
			i.stopLanes()
		}
	}()
	stopped := false
	defer context.AfterFunc(ctx, func() { p.jobs.post(func() { stopped = true }) })()
	for {
		p.turn()
		if stopped || p.fatal != nil {
			return p.fatal
		}
		// With no buffer to read into, frames wait in the TAP's own queue.
		for n, i := range p.interfaces {
			p.fds[1+n].Events = 0
			if p.hasSpare || i.lanes != nil {
				p.fds[1+n].Events = unix.POLLIN
			}
		}
		if p.fatal = p.device.Wait(p.fds, p.deadline()); p.fatal != nil {
			return p.fatal
		}
	}
}

// turn does a bounded amount of each kind of work.
func (p *Port) turn() {
	if p.fds[0].Revents != 0 {
		p.jobs.finish()
	}
	now := p.config.clock()
	for i := range p.device.Poll(now, p.completions[:]) {
		p.complete(now, &p.completions[i])
	}
	for n, i := range p.interfaces {
		if i.stage != serving {
			continue
		}
		// The host often answers a frame while it is being written, so look without being told.
		if ready := p.fds[1+n].Revents != 0; ready || i.delivered || i.lanes != nil {
			i.delivered = false
			p.readFrom(now, i, ready)
		}
		i.tick(now)
	}
	for peer, ok := p.timers.Expired(now); ok; peer, ok = p.timers.Expired(now) {
		peer.review(now)
	}
	if due(p.pool.Deadline(), now) {
		p.pool.Tick(now)
	}
	if due(p.handles.sweepAt, now) {
		p.handles.sweep(now)
	}
	p.manage(now)
	for _, i := range p.interfaces {
		if i.stage == draining {
			i.drain(now)
		}
	}
	p.subnet.turn(now)
	p.takeSpare(now)
	// ACK timers start here, so they get the true time.
	p.device.Flush(p.config.clock())
}

// readFrom reads an interface's frames on its account. A TAP that fails ends that interface alone.
func (p *Port) readFrom(now time.Time, i *Interface, ready bool) {
	fatal := p.fatal
	p.pool.serve(i, p.interfaces)
	if i.lanes != nil {
		i.collect(now, ready)
	} else {
		i.readFrames(now)
	}
	p.pool.serve(nil, nil)
	if err := p.fatal; fatal == nil && err != nil {
		p.fatal = nil
		i.end(err)
	}
}

func due(deadline, now time.Time) bool { return !deadline.IsZero() && !deadline.After(now) }

func (p *Port) deadline() time.Time {
	next := timer.Earliest(p.timers.Deadline(), p.cm.Deadline())
	next = timer.Earliest(next, timer.Earliest(p.pool.Deadline(), p.handles.sweepAt))
	next = timer.Earliest(next, p.subnet.deadline())
	for _, i := range p.interfaces {
		next = timer.Earliest(next, i.farewellUntil)
		if i.stage != serving {
			continue
		}
		next = timer.Earliest(next, i.record.deadline())
		if i.srq != nil {
			next = timer.Earliest(next, i.srq.Deadline())
		}
	}
	return next
}

func (p *Port) takeSpare(now time.Time) bool {
	if !p.hasSpare {
		p.spare, p.hasSpare = p.pool.Get(now)
	} else {
		p.pool.charge(p.spare)
	}
	return p.hasSpare
}

// complete hands a completion to its owner.
func (p *Port) complete(now time.Time, c *verbs.Completion) {
	switch c.Kind {
	case verbs.DeviceLost:
		p.fatal = fmt.Errorf("%s is gone: start again when it is back", p.info.Name)
		return
	case verbs.PortChanged, verbs.Reregister:
		p.subnet.complete(now, c)
		return
	default:
	}
	if conn := p.byQPN[c.QPN]; conn != nil {
		conn.complete(now, c)
		return
	}
	if p.gsi != nil && c.QPN == verbs.GSIQPN {
		p.gsi.complete(now, c)
		return
	}
	for _, i := range p.interfaces {
		switch own := c.QPN == i.address.QPN; {
		case own && c.Kind == verbs.Closed:
			i.release()
			return
		case own:
			i.ud.complete(now, c)
			return
		case c.Kind == verbs.Closed:
			i.share.closed(c.QPN)
		}
		if i.srq != nil && i.srq.Handle(now, *c) {
			return
		}
	}
	p.subnet.complete(now, c)
}
