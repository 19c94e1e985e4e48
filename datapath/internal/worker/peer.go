package worker

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// Peer is a snapshot of another interface on the link. Once a worker has been given it, nobody changes it.
type Peer struct {
	MAC     packet.MAC
	Address arp.Address // zero while only the host knows the MAC
	// LID is the one that it sends from, which is all that a datagram without a GRH tells.
	LID      verbs.LID
	Stations bridge.Stations
	// PathMTU, unless 0, is what the way to it was last found to carry. Datagrams rely on it until PathMTUUntil.
	PathMTU      verbs.MTU
	PathMTUUntil time.Time
	// PassesMarks says that it gives the congestion marks of datagrams to their packets. That holds for as long.
	PassesMarks bool
	// Moved has the peers that have taken over IP addresses from it.
	Moved map[netip.Addr]packet.MAC

	// Classes are those into which its flows are hashed, each with a connection. There is one, on the
	// first worker, until it has told its own number of workers, and otherwise the larger of the two numbers.
	Classes []Class
	// Pinned says that it takes no more than one connection, so all its flows belong to the first worker.
	Pinned bool
}

// Class is how the packets of some of a peer's flows are to leave while they have no connection.
type Class struct {
	// Dialled says that one is being made, or has been. None is to be asked for before DialAt.
	Dialled bool
	DialAt  time.Time
	// DatagramOnly says that none is to be had for now.
	DatagramOnly bool
	// Failures counts those that have failed since a message last got through.
	Failures int
	// FragmentAt, unless zero, is when large packets stop waiting for the answer of a peer that may be a kernel.
	FragmentAt time.Time
}

// Failing reports whether the last two connections have failed.
func (c Class) Failing() bool { return c.Failures > 1 }

// Resolved reports whether the peer's address is known.
func (p *Peer) Resolved() bool { return p.Address.QPN != 0 }

// peer is a worker's record of one that it has had packets for. It lasts until the control loop says.
type peer struct {
	*Peer
	link   *Link
	id     srq.Peer
	queues []*sendQueue // for the classes that are this worker's; nil until needed
	in     []*Conn      // that it has dialled

	counts PeerCounts

	sent, heard, large, tooBig sample
	// probeDue is when its datagrams stop waiting for a probe. It is zero until they have begun to, since the last one that arrived.
	probeDue time.Time
}

// peers is a link's records.
type peers struct {
	byMAC  map[packet.MAC]*peer
	last   *peer // the last one found
	lastID srq.Peer
	ready  []*sendQueue // those to be pumped at the end of the turn
	held   int          // segments, in all of them
}

func (ps *peers) pump(now time.Time) {
	for n := 0; n < len(ps.ready); n++ { // it may grow meanwhile
		q := ps.ready[n]
		ps.ready[n], q.ready = nil, false
		q.pump(now)
	}
	ps.ready = ps.ready[:0]
}

func (ps *peers) find(mac packet.MAC) *peer {
	if ps.last == nil || ps.last.MAC != mac {
		ps.last = ps.byMAC[mac]
	}
	return ps.last
}

func (l *Link) addPeer(mac packet.MAC) *peer {
	l.peers.lastID++
	p := &peer{Peer: &Peer{MAC: mac}, link: l, id: l.peers.lastID}
	l.peers.byMAC[mac] = p
	return p
}

// needPeer returns the record of a peer. It makes one, and asks for the snapshot, if the control loop has room for that.
func (l *Link) needPeer(mac packet.MAC) *peer {
	p := l.peers.find(mac)
	if p == nil && l.report(Event{Kind: Wanted, Header: toPeer(mac)}, nil) {
		p = l.addPeer(mac)
	}
	return p
}

// home returns the worker of a flow.
func (p *peer) home(hash uint32) int {
	if p.Pinned {
		return 0
	}
	return int(hash) & (len(p.link.team) - 1)
}

// queue returns that of a class. Class c belongs to worker c modulo their number.
func (p *peer) queue(class int) *sendQueue {
	l := p.link
	at := class / len(l.team)
	for len(p.queues) <= at {
		q := &sendQueue{peer: p, class: len(p.queues)*len(l.team) + l.index, flows: l.worker.store.NewQueue()}
		q.timer.Owner = q
		p.queues = append(p.queues, q)
	}
	return p.queues[at]
}

func (p *peer) queueOf(m *tx.Message) *sendQueue {
	return p.queue(int(m.Hash) & (max(len(p.Classes), 1) - 1))
}

// mayUseSRQ reports whether the peer's TCP segments can be expected over RC.
func (p *peer) mayUseSRQ() bool {
	return p.link.srq != nil && (len(p.in) > 0 || !p.Pinned || !p.Classes[0].DatagramOnly)
}

func (p *peer) noteHeard(now time.Time) {
	if p.heard.due(now, SampleEvery) {
		p.link.report(Event{Kind: Heard, Header: fromPeer(p.MAC)}, nil)
	}
}

// setPeer takes a snapshot.
func (l *Link) setPeer(now time.Time, to *Peer) {
	p := l.peers.find(to.MAC)
	if p == nil {
		p = l.addPeer(to.MAC)
	}
	was := p.Peer
	p.Peer = to
	if to.PathMTUUntil != was.PathMTUUntil {
		p.probeDue = time.Time{}
	}
	if l.datagrams != nil {
		l.datagrams.locate(p, was, to)
	}
	if l.srq != nil && !p.mayUseSRQ() {
		l.srq.ForgetPeer(p.id)
	}
	if to.Pinned != was.Pinned {
		p.moveFlows()
	}
	if to.Pinned != was.Pinned || max(len(to.Classes), 1) != max(len(was.Classes), 1) {
		p.requeue(now)
	}
	for _, q := range p.queues {
		if q.len()+len(q.held) > 0 {
			if q.abandoned() {
				q.forwardMoved(now)
			}
			q.pump(now)
		}
	}
}

// moveFlows gives the ledger's entries for the peer to the workers that their flows now belong to.
func (p *peer) moveFlows() {
	l, mac := p.link, p.MAC
	for index, to := range l.team {
		if to == l || l.srq == nil {
			continue
		}
		flows := l.srq.Export(p.id, func(local, remote netip.AddrPort) bool { return p.home(packet.FlowHash(local, remote)) == index })
		if len(flows) == 0 {
			continue
		}
		to.worker.Post(func() {
			if to.closing {
				return
			}
			if p := to.needPeer(mac); p != nil {
				to.srq.Import(to.worker.Now(), p.id, flows)
			}
		})
	}
}

// requeue sorts the packets that wait anew, in their order.
func (p *peer) requeue(now time.Time) {
	var all []tx.Message
	for _, q := range p.queues {
		q.release(now)
		for q.len() > 0 {
			all = append(all, q.take())
		}
		q.rest()
	}
	for _, m := range all {
		if home := p.home(m.Hash); home != p.link.index {
			p.link.forward(home, toQueue, p.MAC, m)
		} else {
			p.queueOf(&m).push(now, m)
		}
	}
}

// forgetPeer drops a peer's record, with all that waits for it.
func (l *Link) forgetPeer(mac packet.MAC, why drop.Reason) {
	p := l.peers.find(mac)
	if p == nil {
		return
	}
	for _, q := range p.queues {
		q.close(why)
	}
	if l.srq != nil {
		l.srq.ForgetPeer(p.id)
	}
	if l.datagrams != nil {
		l.datagrams.locate(p, p.Peer, &Peer{})
	}
	delete(l.peers.byMAC, mac)
	l.peers.last = nil
	if l.pressure.last == p {
		l.pressure.last = nil
	}
}
