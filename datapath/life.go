package datapath

import (
	"cmp"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

// farewellTime is how long an interface that is ending waits for its last datagrams to be sent.
const farewellTime = 2 * time.Second

// stage is how far an interface has come in its life.
type stage uint8

const (
	waiting  stage = iota // for its TAP
	serving               // frames pass
	draining              // its connections, sends and jobs are ending
	closing               // its UD QP is
)

// life is what lets an interface come and go while its port runs.
type life struct {
	stage         stage
	jobs          int   // of its receive queue
	cause         error // of its end
	ended         chan struct{}
	farewellUntil time.Time // zero once that has passed
}

// Remove tells the interface's peers that their connections are over, and returns
// when it has given back all that it had of the port. The TAP stays open. Remove
// is for any goroutine but the loop's, and needs the loop to have been started.
func (i *Interface) Remove() {
	_ = i.port.Do(func() { i.end(nil) })
	_ = i.Wait()
}

// Wait waits until the interface or its port has ended, and nothing uses the TAP.
// It returns the failure, if it was one, which wraps [tuntap.ErrGone] for a TAP that was deleted.
func (i *Interface) Wait() error {
	select {
	case <-i.ended:
		return i.cause
	case <-i.port.jobs.ended:
		defer i.port.borrow()() // which waits for Run to return
		return cmp.Or(i.cause, i.port.fatal)
	}
}

// setup is the port's, for the receive queue, which starts nothing once the interface is ending.
func (i *Interface) setup(work, done func()) {
	if i.stage >= draining {
		return
	}
	i.jobs++
	start := func() { i.port.setup(work, func() { i.jobs--; done() }) }
	if i.share.giveBack != nil {
		i.port.jobs.post(start) // so that no job meets a borrowed port
	} else {
		start()
	}
}

// end begins the interface's end, which drain continues.
func (i *Interface) end(cause error) {
	if i.stage >= draining {
		return
	}
	i.stage, i.cause, i.farewellUntil = draining, cause, i.port.config.clock().Add(farewellTime)
	i.pollFD().Fd = -1
	i.stopLanes()
	i.port.cm.Unlisten(i.address.QPN)
	i.ud.receive = func(time.Time, verbs.Source, []byte) {}
}

// drain is called in each turn until nothing is under way, and then closes the UD
// QP. That is last because it may have to carry the connections' DREQs.
func (i *Interface) drain(now time.Time) {
	quiet := i.port.subnet.shut(now, i)
	i.gated, i.unanswered = nil, nil
	for _, p := range i.peers.byID {
		if p != nil {
			p.gated = false
			p.expel(now, drop.LinkDown)
		}
	}
	i.port.sendMADs(now)
	if due(i.farewellUntil, now) {
		i.farewellUntil = time.Time{}
	}
	sent := i.ud.waiting == 0 && (i.ud.sending.Len()+i.port.finalMADs.Len() == 0 || i.farewellUntil.IsZero())
	if i.jobs == 0 && !i.record.saving && i.share.quiet() && quiet && sent && len(i.peers.byMAC) == 0 {
		i.stage, i.farewellUntil = closing, time.Time{}
		i.ud.stop()
		i.ud.qp.Close()
	}
}

// release follows the UD QP's Closed event.
func (i *Interface) release() {
	p := i.port
	at := slices.Index(p.interfaces, i)
	p.interfaces, p.fds = slices.Delete(p.interfaces, at, at+1), slices.Delete(p.fds, 1+at, 2+at)
	i.share.release(func() { close(i.ended) })
}

// hangUp closes the peer's connections.
func (p *peer) hangUp(now time.Time) {
	for _, c := range append(slices.Clone(p.in), p.out) {
		if c != nil {
			c.close(now)
		}
	}
}

// expel closes the peer's connections, drops what waits for it, and forgets it if no QP or job is left.
func (p *peer) expel(now time.Time, why drop.Reason) {
	p.hangUp(now)
	for q := p.front(); q != nil; q = p.front() {
		p.ifc.discard(q.Pop(), why)
	}
	if p.idle() {
		p.forget()
	}
}
