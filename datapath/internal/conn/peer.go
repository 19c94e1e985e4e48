package conn

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/acktimer"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// After a failure the first dial is at once, and later ones wait from
	// minRedial, doubling, to maxRedial. That is short because packets wait too.
	minRedial = 8 * time.Millisecond
	maxRedial = 250 * time.Millisecond
)

// peer is what is known of a peer's connections from one to the next.
type peer struct {
	*neigh.Peer
	service *Service
	classes []*class
	in      []*conn // that it has dialled

	told    bool // it has sent a REQ or a REP
	marked  bool // that showed it to be an ipoibd
	workers int  // that it has, or 0 if it takes one connection

	ackTimer  acktimer.Path
	roundTrip verbs.Timeout // of its path
	handshake time.Duration // that its last answer to a request took
	advised   string        // the last finding about the path that cost no connection
}

// class is the way out for some of a peer's flows.
type class struct {
	peer   *peer
	number int
	out    *conn // in any state

	failures   int // since a message last got through
	timeouts   int // of dials, since one was answered
	dialAt     time.Time
	awaitsPath bool      // to dial
	brokenAt   time.Time // when the last connection failed, until it is replaced
	fallback
}

func (s *Service) peer(known *neigh.Peer) *peer {
	p := s.peers[known]
	if p == nil {
		p = &peer{Peer: known, service: s}
		p.classes = []*class{{peer: p}}
		s.peers[known] = p
	}
	return p
}

// conns returns all of a peer's connections, in a new slice. A nil peer has none.
func (p *peer) conns() []*conn {
	if p == nil {
		return nil
	}
	all := slices.Clone(p.in)
	for _, k := range p.classes {
		if k.out != nil {
			all = append(all, k.out)
		}
	}
	return all
}

// connected reports whether any class has a connection that can send.
func (p *peer) connected() bool {
	return slices.ContainsFunc(p.classes, func(k *class) bool { return k.out != nil && k.out.ready })
}

// setGUID takes that of a REQ or a REP. A new one means that the peer has restarted, and knows nothing of our connections.
func (p *peer) setGUID(now time.Time, guid verbs.GUID) {
	for _, k := range p.classes {
		if old := k.out; old != nil && old.ready && old.guid != guid {
			old.fail(now, "the peer has restarted")
		}
	}
}

// setWorkers takes what the peer has said of itself, and so how many classes there are.
func (p *peer) setWorkers(now time.Time, marked bool, workers int) {
	count := 1
	if workers > 0 {
		count = max(workers, len(p.service.config.Team.Links()))
	}
	for _, c := range p.conns() {
		if c.class != nil && c.class.number >= count {
			c.close(now)
		}
	}
	p.told, p.marked, p.workers, p.classes = true, marked, workers, p.classes[:min(count, len(p.classes))]
	for len(p.classes) < count {
		p.classes = append(p.classes, &class{peer: p, number: len(p.classes)})
	}
	p.publish()
}

// publish tells the workers what has changed.
func (p *peer) publish() {
	classes := make([]worker.Class, len(p.classes))
	for n, k := range p.classes {
		classes[n] = worker.Class{Dialled: k.out != nil, DialAt: k.dialAt, DatagramOnly: k.datagramOnly, Failures: k.failures}
		if c := k.out; c != nil && c.probing && c.cm != nil && !p.marked && !k.datagramOnly {
			classes[n].FragmentAt = c.askedAt.Add(ProbeWait)
		} else if k.unsure {
			classes[n].FragmentAt = k.probedAt
		}
	}
	pinned := p.workers == 0 && (p.told || p.classes[0].datagramOnly)
	if pinned != p.Pinned || !slices.Equal(classes, p.Classes) {
		p.Classes, p.Pinned = classes, pinned
		p.Publish()
	}
}

// ackTimeout is the one that the path to the peer has shown that it needs. One that
// was asked for stands, and the embedded engine follows the round trip by itself.
func (p *peer) ackTimeout(now time.Time) verbs.Timeout {
	s := p.service
	if s.tuning.AckTimeout != 0 || s.manager.port.Provider == verbs.Soft {
		return s.AckTimeout()
	}
	return max(s.AckTimeout(), p.ackTimer.Needs(now, p.roundTrip))
}

// retryLater follows a failure that a new connection may well cure.
func (k *class) retryLater(now time.Time, why string) {
	k.dialAt = now
	if k.failures > 0 {
		k.dialAt = now.Add(loop.Backoff(k.failures-1, minRedial, maxRedial))
	}
	k.failed(now, "connection failed", why)
}

func (k *class) failed(now time.Time, text, why string) {
	p := k.peer
	if k.failures == 0 || why != p.LastError {
		p.log(slog.LevelWarn, text, slog.String("reason", why))
	}
	k.failures++
	p.LastError, p.LastErrorAt = why, now
	p.publish()
}

func (p *peer) log(level slog.Level, text string, attrs ...slog.Attr) {
	attrs = append([]slog.Attr{slog.String("peer", p.Address.GID.Addr().String())}, attrs...)
	p.service.config.Log.LogAttrs(context.Background(), level, text, attrs...)
}
