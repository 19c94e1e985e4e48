package worker

import (
	"cmp"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

// These are the sends of a connection, from their posting to their completion.

// hasRoom reports whether the QP may be given another message, and has use for it.
func (c *Conn) hasRoom(now time.Time, sparse bool) bool {
	switch {
	case c.posted == c.depth(), c.terms.Credits && !c.sender.May(sparse):
		return false
	case c.adviser != nil:
		return !c.adviser.Backlogged()
	}
	return c.bytes < leastPosted+int(c.carried.Ample(now))
}

// post hands the QP a message, whose packets are the last in sending.
func (c *Conn) post(now time.Time, pack tx.Pack) {
	if c.sending.Len() == pack.Packets {
		c.timedAt = now
	}
	for n := range pack.Packets {
		c.bytes += c.sending.At(c.sending.Len() - 1 - n).Size
	}
	c.spendCredit(now)
	c.postSend(now, pack.Packets, pack.Wire)
}

// postSend ends a connection whose QP refuses what it has room for.
func (c *Conn) postSend(now time.Time, packets int, wire verbs.Buffer) {
	if c.qp.PostSend(uint64(packets), wire) == nil {
		c.posted++
		return
	}
	for range packets {
		c.peer.counts.Dropped++
		c.sending.PopBack().Drop(drop.ConnectionLost)
	}
	c.end(now, Ending{Failed: true})
}

func (c *Conn) sent(now time.Time, packets int, status verbs.Status) {
	q, bytes := c.queue, 0
	if c.closed {
		q.draining -= packets
	}
	for range packets {
		m := c.sending.Pop()
		bytes += m.Size
		if status == verbs.Success {
			c.link.rc.Sent.Count(m.Size)
			c.peer.counts.Sent.Count(m.Size)
			m.Free()
		} else {
			c.returned = append(c.returned, m)
		}
	}
	c.bytes -= bytes
	if status == verbs.Success {
		var took time.Duration
		if !c.timedAt.IsZero() {
			took, c.timedAt = max(now.Sub(c.timedAt), 1), time.Time{}
			c.took = [2]time.Duration{took, cmp.Or(c.took[0], min(took, tx.Lifetime))}
			c.carried.Trip(now, took)
		}
		c.carried.Add(now, float64(bytes))
		c.awaitGrant(now)
		c.noteUse(now, took)
		c.peer.noteHeard(now)
		if c.retiring != nil && c.sending.Len() == 0 {
			c.end(now, *c.retiring)
		}
	} else {
		c.end(now, Ending{Failed: true, Status: status})
	}
	if c.sending.Len() == 0 {
		for _, m := range slices.Backward(c.returned) {
			c.resend(now, m)
		}
		c.returned = nil
	}
	if q.len()+len(q.held) > 0 || q.backlogged || c.link.pressure.by == q {
		q.schedule()
	}
}

// resend puts a message that failed before all that wait. It may have arrived, but IP allows duplicates. Once more is
// enough, since a packet that kills QPs must not do so for ever. But TCP takes no harm from duplicates, and may pause for
// seconds over a loss, so its segments are sent for as long as they live, unless the peer has refused one.
func (c *Conn) resend(now time.Time, m tx.Message) {
	if c.tooWide {
		m.Resent, m.Born = false, now // on a long path, finding that out takes all of its life
	}
	m.Reseal()
	_, tcp := segmentOf(&m)
	if persists := tcp && !c.refused && !m.Stale(now); m.Resent && !persists || c.queue.closed {
		c.queue.giveUp(m, drop.ConnectionLost)
		return
	}
	m.Resent = true
	c.queue.urgent.PushFront(m)
}
