package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// These are the ways out for a unicast packet that no connection takes as it is.

// goesAsDatagram reports whether m leaves over UD when no connection takes it. Among several
// classes it would go by way of other workers, and be overtaken once the connection is there.
func (q *sendQueue) goesAsDatagram(now time.Time, m *tx.Message) bool {
	class, _ := q.state()
	return q.peer.link.srq == nil || class.DatagramOnly || m.Control || loop.Due(class.FragmentAt, now) ||
		m.Size <= q.peer.link.settings.DatagramMTU && (len(q.peer.Classes) <= 1 || class.Failing())
}

// mustSegment reports whether a message with work left on it can leave now, but not as it is.
func (q *sendQueue) mustSegment(now time.Time, m *tx.Message) bool {
	if c := q.conn; c != nil {
		return !m.CanOffload(c.terms.Offloads) || m.Largest() > c.terms.MTU
	}
	// Datagrams have no window, and a backlog cut into them would overrun every queue
	// on its way. So what is more than one datagram's worth waits for the next connection,
	// unless that has failed too.
	class, _ := q.state()
	return q.goesAsDatagram(now, m) || class.Failing() && m.Largest() <= q.peer.link.settings.DatagramMTU
}

// segmentsAsDatagrams reports whether m stands for several segments, all of which can now leave over UD.
func (q *sendQueue) segmentsAsDatagrams(now time.Time, m *tx.Message) bool {
	return q.conn == nil && m.Segments() > 1 && m.Largest() <= q.peer.link.settings.DatagramMTU && q.mustSegment(now, m)
}

// sendDatagram leaves it to the datagram QP to make m's segments or fragments. The host hears only of
// the link's MTU. What a narrower path cannot carry is split whatever it says, since paths change.
func (q *sendQueue) sendDatagram(now time.Time, m tx.Message) {
	p, l := q.peer, q.peer.link
	mtu := l.settings.DatagramMTU
	class, _ := q.state()
	if class.Failing() {
		q.holdCopy(now, &m)
	}
	m.MTU = uint16(mtu)
	if l.dependsOnPath(&m) {
		sure, _ := p.pathMTU(now)
		m.MTU = uint16(sure)
		l.noteLarge(now, &p.large, p.MAC)
	}
	// While the peer may yet take a connection, the host must not hear "too big".
	switch {
	case m.Largest() > mtu && class.FragmentAt.IsZero() && !m.IP().MayFragment():
		p.refuse(now, m, mtu)
	case l.datagrams != nil:
		l.datagrams.unicast(now, p, m)
	default:
		l.forward(0, toDatagram, p.MAC, m)
	}
}

// oversize deals with a unicast packet that is longer than the peer takes: it
// passes its fragments to send, or tells its sender the limit.
func (p *peer) oversize(now time.Time, m tx.Message, mtu int, send func(tx.Message)) {
	if m.IP().MayFragment() {
		m.Split(now, mtu, send)
	} else {
		p.refuse(now, m, mtu)
	}
}

// refuse answers m with "too big". The control loop hears of that first, so that it can undo it.
func (p *peer) refuse(now time.Time, m tx.Message, mtu int) {
	l, ip := p.link, m.IP()
	defer m.Drop(drop.TooBig)
	if p.tooBig.due(now, SampleEvery) && !l.report(Event{Kind: TooBig, Header: toPeer(p.MAC), MTU: uint16(mtu)}, nil) {
		p.tooBig = sample{}
		return
	}
	if scratch, ok := l.account.New(now); ok {
		if answer := ip.TooBig(scratch.Body(), mtu); answer != nil {
			l.host.write(packet.Ethernet{Dst: m.From, Src: p.MAC, Type: ip.Type()}, arrival{IP: answer})
		}
		scratch.Free()
	}
}
