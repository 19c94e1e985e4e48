package pathd

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/internal/rmpp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// ServerConfig describes a [Server].
type ServerConfig struct {
	// Key is needed to subscribe, and to have a path forgotten.
	Key Key
	// Rand supplies transaction IDs and tokens, which must differ from run to run.
	Rand rand.Source
	// Notices says that the SA's Reports reach this server. Without them it learns
	// of ports that come and go from its sweeps.
	Notices bool
}

// ServerStats describe a [Server].
type ServerStats struct {
	// Watching says that the SA answers, and that the subnet has been read.
	Watching                  bool
	Ports, Paths, Subscribers int

	Requests, Hits, Denied uint64 // from clients; a hit is answered from the cache
	Queries                uint64 // to the SA
	Changes                uint64 // after coalescing
	Reports                uint64 // UnPath notices sent, repeats included
}

// Server is the path service of one subnet. It takes MADs of the SA's class and of [Class].
type Server struct {
	cfg   ServerConfig
	self  verbs.PortState
	stats ServerStats

	calls  calls
	out    outbox
	tables *rmpp.Endpoint[verbs.Path] // to clients

	cache
	upstream
	watch
	notifier
}

// NewServer returns a server that waits for SetPort.
func NewServer(cfg ServerConfig) *Server {
	return &Server{
		cfg:      cfg,
		calls:    newCalls(cfg.Rand.Uint64()),
		tables:   rmpp.New[verbs.Path](rmpp.Limits{Message: mad.Len, Transfers: 4096, Bytes: 32 << 20}),
		cache:    cache{ports: map[verbs.GID]*port{}, maxPaths: maxPaths},
		upstream: newUpstream(),
		watch:    watch{suspects: map[verbs.GID]bool{}},
	}
}

// SetPort gives the state of the server's port: at the start, and whenever it may have changed.
func (s *Server) SetPort(now time.Time, p verbs.PortState) {
	old := s.self
	s.self, s.self.PKeys = p, slices.Clone(p.PKeys)
	if p.Active != old.Active || p.GID != old.GID || p.LID != old.LID || p.SMLID != old.SMLID || !slices.Equal(p.PKeys, old.PKeys) {
		s.restartWatch(now)
	}
}

// Receive handles one MAD, and keeps no reference to it. An error is for counting.
func (s *Server) Receive(now time.Time, from verbs.Source, b []byte) error {
	h := pathmad.Header(b)
	if h.Class == mad.ClassSA {
		return s.receiveSA(now, from, b)
	}
	if len(b) != mad.Len || !pathmad.Is(b) || !from.LID.IsUnicast() {
		return ErrMalformed
	}
	back := verbs.Path{DLID: from.LID, PKey: from.PKey, SL: from.SL}
	if rmpp.Active(b) {
		var err error
		b, err = s.tables.Receive(now, back, b)
		if b == nil {
			return err
		}
	}
	m, err := pathmad.Parse(b)
	if err != nil {
		return err
	}
	if !m.Method.IsResponse() {
		s.serve(now, back, m.Message)
		return nil
	}
	c := s.calls.find(from.LID, h)
	if c == nil || c.method != mad.MethodReport {
		return ErrStray
	}
	s.calls.finish(now, c, m)
	return nil
}

// Tick runs the timers that are due.
func (s *Server) Tick(now time.Time) {
	s.calls.tick(now)
	s.tables.Tick(now)
	s.fromSA.Tick(now)
	s.tickWatch(now)
	if due(now, s.publishDeadline()) {
		s.publish(now)
	}
}

// Deadline returns when Tick next has work, or the zero time for never.
func (s *Server) Deadline() time.Time {
	return timer.Earliest(s.calls.timers.Deadline(), s.tables.Deadline(), s.fromSA.Deadline(), s.beatAt, s.lookDeadline(), s.publishDeadline())
}

// NextMAD takes a MAD that waits to be sent to QP 1. One that cannot be sent may be dropped.
func (s *Server) NextMAD() (sa.Outgoing, bool) {
	if out, ok := s.out.TryPop(); ok {
		return out, true
	}
	if _, m, ok := s.fromSA.NextMAD(); ok {
		return sa.Outgoing{To: s.toSA(), MAD: m}, true
	}
	to, m, ok := s.tables.NextMAD()
	return sa.Outgoing{To: to, MAD: m}, ok
}

// Stats returns the state, and the counts so far.
func (s *Server) Stats() ServerStats {
	stats := s.stats
	stats.Watching = s.saAnswers && s.swept
	return stats
}

// Close ends the server's subscriptions at the SA. Drain NextMAD once more after it.
func (s *Server) Close(now time.Time) {
	if s.saAnswers {
		s.subscribeToSA(now, false)
	}
}
