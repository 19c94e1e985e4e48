package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// A host that comes back with another GID or QPN is a new peer, with a new MAC. The packets that wait for the old one
// follow their addresses there, or TCP would wait for its timeout. A peer that can be reached keeps all that is sent to its MAC.

// abandoned reports whether the queue's peer has lost addresses to others, and is out of reach.
func (q *sendQueue) abandoned() bool {
	if len(q.peer.Moved) == 0 || q.conn != nil {
		return false
	}
	class, _ := q.state()
	return class.Failures > 0 && !class.DatagramOnly
}

// heir returns the peer that has taken over the address that m is for, if any.
func (p *peer) heir(m *tx.Message) (mac packet.MAC, moved bool) {
	if !m.Control {
		mac, moved = p.Moved[m.IP().Dst()]
	}
	return mac, moved
}

// forwardMoved passes on what an abandoned queue has for those addresses, in its order.
func (q *sendQueue) forwardMoved(now time.Time) {
	p := q.peer
	var all []tx.Message
	for _, h := range q.takeHeld(nil, func(h *held) bool { _, moved := p.heir(&h.Message); return moved }) {
		all = append(all, h.revive(now))
	}
	for q.len() > 0 {
		all = append(all, q.take())
	}
	for _, m := range all {
		if mac, moved := p.heir(&m); moved {
			p.link.steer(now, mac, m)
		} else {
			q.flows.Push(m)
		}
	}
}

// steer is enqueue for a unicast packet that may belong to another worker.
func (l *Link) steer(now time.Time, dst packet.MAC, m tx.Message) {
	if p := l.needPeer(dst); p != nil && p.home(m.Hash) != l.index {
		l.forward(p.home(m.Hash), toQueue, dst, m)
	} else {
		l.enqueue(now, dst, m)
	}
}
