package worker

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// TAP is one queue of an interface's TAP: a [tuntap.Queue], except in tests.
type TAP interface {
	FD() int
	Read(h *tuntap.Header, payload []byte) (int, error)
	Write(h *tuntap.Header, payload []byte) error
}

// Settings are what the control loop last told the workers of an interface.
type Settings struct {
	MAC         packet.MAC // the TAP's
	MTU         int        // the TAP's
	DatagramMTU int
	// BaseMTU, unless 0, says that paths differ, and is the datagram that one is taken to carry until more is known.
	BaseMTU int
	PKey    verbs.PKey
	QKey    verbs.QKey
	// QoS is what goes into the path of each datagram.
	QoS verbs.QoS
	// LoopbackKey is a full member's P_Key of the port, or 0 if it has none.
	LoopbackKey verbs.PKey
	// Backpressure says that the TAP slows its senders when it is not read, and does not drop.
	Backpressure bool
}

// Link is one worker's part of an interface.
type Link struct {
	worker *Worker
	index  int
	team   []*Link // all of the interface's, by worker
	handle Handler
	failed func(error) // is called on the control loop

	settings   Settings
	account    *tx.Account
	host       host
	peers      peers
	pressure   pressure
	sequences  sequences
	srq        *receiveQueue // nil in datagram mode
	datagrams  *datagrams    // nil but on the first worker
	rc         tx.Traffic
	handedOver uint64
	admits     func(verbs.GID) bool // the gate, on the embedded engine
	loops      sample
	leftovers  []Leftover

	paused  bool // while steering changes, its frames wait in the TAP
	stopped bool // they do so for good
	closing bool
}

func (l *Link) reading() bool { return l.host.tap != nil && !l.paused && !l.stopped && !l.closing }

// pushingBack reports whether frames are to wait in the TAP for a moment, which slows their senders. A TAP that
// cannot do that drops anybody's when it is full, so there datagrams do not hold up connections.
func (l *Link) pushingBack() bool {
	return l.pressure.by != nil || l.datagrams.backlogged() && (l.settings.Backpressure || l.srq == nil || len(l.srq.users) == 0)
}

// report sends the control loop an event of the interface, and reports whether there was room.
func (l *Link) report(e Event, packet []byte) bool { return l.worker.report(l.handle, e, packet) }

// punt is report for a packet, which is lost if there is none.
func (l *Link) punt(e Event, packet []byte) {
	if !l.report(e, packet) {
		l.account.Drops[drop.QueueFull]++
	}
}

func (l *Link) turn(now time.Time, readable bool) {
	l.host.flush()
	l.peers.pump(now) // for the completions, which may end the pressure
	l.pressure.turn(now)
	// The host often answers a frame while it is being written, so look without being told.
	if l.reading() && !l.worker.behind && (readable || l.host.written) {
		l.host.written = false
		l.readFrames(now, false)
	}
	l.peers.pump(now)
	if l.srq != nil {
		l.srq.turn(now)
	}
	if l.datagrams != nil {
		l.datagrams.turn(now)
	}
}

func (l *Link) deadline() time.Time {
	if len(l.peers.ready) > 0 {
		return poll.Now
	}
	next := l.pressure.deadline()
	if l.srq != nil && !l.closing {
		next = timer.Earliest(next, l.srq.Deadline())
	}
	if l.datagrams != nil {
		next = timer.Earliest(next, l.datagrams.deadline())
	}
	return next
}

// complete takes a completion if it is the link's own, and reports whether it was.
func (l *Link) complete(now time.Time, c *verbs.Completion) bool {
	if d := l.datagrams; d != nil && c.QPN == d.address.QPN && !d.closed {
		d.complete(now, c)
		return true
	}
	return l.srq != nil && l.srq.Handle(now, *c)
}

// close gives back all that the link has of the worker, and then calls done on it.
func (l *Link) close(done func()) {
	w := l.worker
	l.closing = true
	for mac := range l.peers.byMAC {
		l.forgetPeer(mac, drop.LinkDown)
	}
	leave := func() {
		// The worker may be in the middle of its links.
		w.Post(func() {
			at := slices.Index(w.links, l)
			w.links, w.fds = slices.Delete(w.links, at, at+1), slices.Delete(w.fds, 1+at, 2+at)
			l.account.Close()
			done()
		})
	}
	// The datagram QP is last, because it may have to carry the connections' DREQs.
	closeDatagrams := leave
	if l.datagrams != nil {
		closeDatagrams = func() { l.datagrams.close(w.Now(), leave) }
	}
	if l.srq != nil {
		l.srq.vacate(w.Now(), func() { l.srq.Close(closeDatagrams) })
	} else {
		closeDatagrams()
	}
}

// LinkStats is what a worker knows of an interface.
type LinkStats struct {
	RC, UD     tx.Traffic
	HandedOver uint64
	Drops      drop.Counts
	SRQ        srq.Stats
	SRQError   error
	// Connections counts the RC QPs.
	Connections int
	Peers       []PeerCounts
}

// PeerCounts is what a worker has counted of one peer.
type PeerCounts struct {
	MAC packet.MAC
	tx.Traffic
	// Dropped counts the packets for it that found its queue full, or waited in vain. Queued are those that wait now.
	Dropped uint64
	Queued  int
}

// Stats belongs on the worker.
func (l *Link) Stats() LinkStats {
	s := LinkStats{RC: l.rc, HandedOver: l.handedOver, Drops: l.account.Drops, Peers: make([]PeerCounts, 0, len(l.peers.byMAC))}
	if l.srq != nil {
		s.SRQ, s.SRQError, s.Connections = l.srq.Stats(), l.srq.Err(), len(l.srq.users)
	}
	if d := l.datagrams; d != nil {
		s.UD = tx.Traffic{Sent: d.qp.Sent, Received: d.received}
	}
	for mac, p := range l.peers.byMAC {
		counts := p.counts
		counts.MAC = mac
		for _, q := range p.queues {
			counts.Queued += q.len()
		}
		s.Peers = append(s.Peers, counts)
	}
	return s
}
