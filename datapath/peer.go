package datapath

import (
	"context"
	"log/slog"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/recall"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// A peer holds at most peerQueue packets, waiting or in flight, and never more
	// than the pool has left, so slow peers cannot take it all between them. The
	// newest is dropped.
	peerQueue = 768
	// unresolvedQueue is that bound while the peer's address is being asked for.
	unresolvedQueue = 8
	// freshFor is how long a packet is worth sending.
	freshFor = time.Second
	// peerLife is how long an idle peer is remembered.
	peerLife = 10 * time.Minute
)

// peer is another interface on the link, with all that waits to go there.
type peer struct {
	ifc     *Interface
	id      srq.Peer
	mac     packet.MAC
	address arp.Address // zero while only the host knows the MAC
	path    verbs.Path
	whereabouts
	ips    peerIPs
	pairs  []recall.Pair // for the interface's record
	timer  timer.Timer[*peer]
	usedAt time.Time

	familiar bool // and not a stranger

	// Packets leave from urgent first: those back from a failed QP, fragments, and those that may pass.
	urgent, queue ring.Ring[message]
	backlog       backlog
	gated         bool // is in Interface.gated

	out   *conn   // the connection that we dialled, in any state
	in    []*conn // those that it dialled
	conns int     // all that hold a QP or a job, closing ones too
	recovery
	doublings int // of the flight that we declare to it

	silentSince time.Time // the first packet since it was last heard from
	asking      bool
	askAt       time.Time // no new request for its address before this
}

func (p *peer) resolved() bool { return p.address.QPN != 0 }
func (p *peer) queued() int    { return p.urgent.Len() + p.queue.Len() }
func (p *peer) idle() bool {
	return p.conns == 0 && p.queued() == 0 && len(p.unrouted) == 0 && !p.asking && !p.gated
}

// mayUseSRQ reports whether the peer's TCP segments can be expected over RC.
func (p *peer) mayUseSRQ() bool { return p.ifc.srq != nil && (!p.datagramOnly || len(p.in) > 0) }

func (p *peer) heard(now time.Time) { p.usedAt, p.silentSince = now, time.Time{} }

// send takes a packet from the host.
func (p *peer) send(now time.Time, m message) {
	i := p.ifc
	p.usedAt = now
	p.checkSilence(now)
	if m.control && p.resolved() {
		if i.port.mayAnswer(now, p.address.GID) {
			p.sendDatagram(now, m)
		} else {
			i.discard(m, drop.PeerLimit)
		}
		return
	}
	p.befriend()
	held, limit := p.queued(), min(peerQueue, sendSlots-i.port.pool.InUse())
	if p.out != nil {
		held += p.out.sending.Len()
	}
	if !p.resolved() {
		limit = min(limit, unresolvedQueue)
	}
	passes := p.mayPass(m)
	if held >= limit {
		if !passes {
			i.discard(m, drop.QueueFull)
			return
		}
		i.discard(p.queue.Pop(), drop.QueueFull)
	}
	if !m.control && p.mayUseSRQ() {
		ready, flight := i.srq.OutboundUnfinished(now, p.id, i.port.body(m.slot)[:m.size], p.arrivesAs(&m))
		m.gated, m.flight = !ready, flight
	} else if !m.control && i.srq != nil {
		i.srq.ForgetPeer(p.id) // a ledger that has missed a window must not clamp the next
	}
	if passes {
		p.urgent.Push(m)
		p.pump(now)
		return
	}
	p.queue.Push(m)
	if p.pump(now); p.queue.Len() > 0 {
		p.noteWaiting(*p.queue.At(p.queue.Len() - 1)) // m, or all that is left of it: its last segment
	}
}

// pump sends as much of the queue as can go, in order, and sees that the rest will.
func (p *peer) pump(now time.Time) {
	for q := p.front(); q != nil && p.dispatch(now, q); {
		q = p.front()
	}
	if p.out == nil || !p.out.ready {
		p.dial(now)
		p.schedule(now)
	}
}

func (p *peer) front() *ring.Ring[message] {
	switch {
	case p.urgent.Len() > 0:
		return &p.urgent
	case p.queue.Len() > 0:
		return &p.queue
	}
	return nil
}

// dispatch disposes of the first packet of q, or reports that it has to wait.
func (p *peer) dispatch(now time.Time, q *ring.Ring[message]) bool {
	i, m, c := p.ifc, q.At(0), p.out
	stale, connected := now.Sub(m.born) >= freshFor, c != nil && c.ready && !m.control
	switch {
	case stale && !p.resolved():
		i.discard(q.Pop(), drop.UnknownNeighbor)
	case stale:
		i.discard(q.Pop(), drop.Expired)
	case !p.resolved():
		return false
	case m.gated && i.srq.Growing():
		if !p.gated {
			p.gated, i.gated = true, append(i.gated, p)
		}
		return false
	case connected && c.flight != 0 && m.flight > c.flight:
		c.outgrown(now, m.flight)
		return false
	case connected && c.outdated(now) && c.sending.Len() > 0:
		return false
	case m.segments > 0 && p.mustFinish(now, m):
		i.finishFront(now, q)
	case connected && m.largestPacket() > c.mtu:
		i.oversize(now, q.Pop(), c.mtu, p.mac, p.urgent.Push)
	case connected:
		if !c.post(now, *m) {
			return false
		}
		if sent := q.Pop(); q == &p.queue && p.backlog.standing(now, now.Sub(sent.born)) && q.Len() > 0 {
			i.discard(q.Pop(), drop.Expired)
		}
	case p.goesAsDatagram(now, m):
		p.sendDatagram(now, q.Pop())
	default:
		// A large packet waits for the connection: told "too big", the host
		// would keep to small ones for ten minutes.
		return false
	}
	return true
}

// goesAsDatagram reports whether m leaves over UD when no connection takes it.
func (p *peer) goesAsDatagram(now time.Time, m *message) bool {
	return p.datagramOnly || m.control || m.size <= p.datagramMTU(now) || due(p.probeOverdueAt(), now)
}

func (p *peer) sendDatagram(now time.Time, m message) {
	i := p.ifc
	send := func(m message) { i.port.subnet.unicast(now, p, m) }
	switch mtu := p.datagramMTU(now); {
	case m.size <= mtu:
		send(m)
	case !p.probeOverdueAt().IsZero():
		// The peer may yet take a connection, and the host would believe "too big" for ten minutes.
		i.split(now, m, mtu, packet.IP.ForceFragment, send)
	default:
		i.oversize(now, m, mtu, p.mac, send)
	}
}

// schedule sets the timer for the next thing that only time brings about. While a
// connection works, its completions drive the queue and the timer is left alone.
func (p *peer) schedule(now time.Time) {
	next := p.usedAt.Add(peerLife)
	if !p.resolved() {
		next = p.usedAt.Add(2 * freshFor)
	}
	if !next.After(now) {
		next = now.Add(freshFor) // overdue, but busy
	}
	if q := p.front(); q != nil {
		next = timer.Earliest(next, q.At(0).born.Add(freshFor))
		if p.out == nil && p.dialAt.After(now) {
			next = timer.Earliest(next, p.dialAt)
		}
		if at := p.probeOverdueAt(); at.After(now) {
			next = timer.Earliest(next, at)
		}
	}
	p.ifc.port.timers.Set(&p.timer, next)
}

func (p *peer) review(now time.Time) {
	if p.queued() > 0 {
		p.pump(now)
	}
	if p.idle() && (!p.resolved() || now.Sub(p.usedAt) >= peerLife) {
		p.forget()
		return
	}
	p.schedule(now)
}

func (p *peer) log(_ time.Time, level slog.Level, text string, attrs ...slog.Attr) {
	attrs = append([]slog.Attr{slog.String("interface", p.ifc.link.Name), slog.String("peer", p.address.GID.Addr().String())}, attrs...)
	p.ifc.port.config.Log.LogAttrs(context.Background(), level, text, attrs...)
}
