package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
)

// Leftover is a copy of a segment that was [held] as its interface was stopped. The next interface of the same TAP sends it, since
// to TCP that is an outage like any other.
type Leftover struct {
	To    arp.Address
	state tx.State
	wire  []byte
}

// stop reads no more frames, and drops those that wait. It keeps as many leftovers, for all peers, as one queue may hold.
func (l *Link) stop(now time.Time) {
	l.stopped = true
	for _, p := range l.peers.byMAC {
		for _, q := range p.queues {
			q.holdAll(now)
			for _, h := range q.held[:min(len(q.held), maxHeld-len(l.leftovers))] {
				l.leftovers = append(l.leftovers, Leftover{p.Address, h.State, tx.Append(nil, h.Type(), h.IP())})
			}
		}
	}
}

// holdAll treats all that is in flight or waiting as undelivered.
func (q *sendQueue) holdAll(now time.Time) {
	if c := q.conn; c != nil {
		for n := range c.sending.Len() {
			q.holdCopy(now, c.sending.At(n))
		}
	}
	for q.len() > 0 {
		m := q.take()
		q.holdCopy(now, &m)
		m.Drop(drop.LinkDown)
	}
}

// Leftovers returns those of a team that has been closed.
func (t *Team) Leftovers() (all []Leftover) {
	for _, l := range t.links {
		all = append(all, l.leftovers...)
	}
	return all
}

// Resend sends a leftover that has not been held for too long. The first worker must have been given its peer.
func (t *Team) Resend(left Leftover) {
	l := t.links[0]
	l.order(func(now time.Time) {
		if now.Sub(left.state.Born) >= holdFor {
			return
		}
		if m, ok := l.account.Copy(now, left.wire); ok {
			m.State = left.state
			m.Gated = false // by a receive queue that is gone
			l.steer(now, left.To.MAC(), held{Message: m}.revive(now))
		}
	})
}
