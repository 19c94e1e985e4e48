package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// The wait before a failed UD QP is reset doubles between these, until one has lasted for soundAfter.
const (
	leastRepair = 10 * time.Millisecond
	mostRepair  = 2 * time.Second
	soundAfter  = 10 * time.Second
)

// repair takes an interface's UD QP from an error state through Reset back to
// ready, so that its number, which is the interface's address, stays. A card stops
// the QP's sends when one fails, and rxe fails every QP as its link goes down.
type repair struct {
	at       time.Time // nothing is done before this; zero once that has passed
	failures int
	failedAt time.Time

	// On RoCE. On InfiniBand the member does the same as for new keys.
	unbound, busy bool
}

// datagramsBroke follows a failure of the UD QP, or of its repair.
func (i *Interface) datagramsBroke(now time.Time, err error) {
	r := &i.repair
	if now.Sub(r.failedAt) >= soundAfter {
		r.failures = 0
		i.port.config.Log.Warn("the datagram QP has failed, and will be reset", "interface", i.link.Name, "reason", err)
	}
	r.at, r.failedAt = now.Add(backoff(r.failures, leastRepair, mostRepair)), now
	r.failures++
}

// waiting reports whether it is too soon for the next step.
func (r *repair) waiting(now time.Time) bool {
	if due(r.at, now) {
		r.at = time.Time{}
	}
	return !r.at.IsZero()
}

// mend takes the next step of a repair on RoCE, and reports whether there was one.
func (i *Interface) mend(now time.Time) bool {
	r := &i.repair
	if r.waiting(now) || r.busy || i.stage != serving || !i.ud.stopped() || r.unbound && !i.ud.drained() {
		return false
	}
	qp, ok := i.ud.provided().(verbs.ReservedUD)
	if !ok {
		i.ud.die(errQPFailed)
		return false
	}
	step, pkey := qp.Unbind, i.pkey
	if r.unbound {
		step = func() error { return qp.Bind(pkey, qkey) }
	}
	var err error
	r.busy = true
	i.port.setup(func() { err = step() }, func() {
		if r.busy = false; err != nil {
			i.datagramsBroke(i.port.config.clock(), err)
		} else if r.unbound = !r.unbound; !r.unbound {
			i.ud.resume()
		}
	})
	return true
}
