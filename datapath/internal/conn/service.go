package conn

import (
	"cmp"
	"log/slog"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/acktimer"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/pathmtu"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// Tuning is the terms that an interface proposes, and can change.
type Tuning struct {
	// PathMTU is the largest path MTU for connections, or 0 for the port's.
	PathMTU verbs.MTU
	// RNRTimer is how long peers wait when this host has no buffer.
	RNRTimer verbs.RNRTimer
	// RNRRetry is how often a sender tries again after such a wait. Between two
	// ipoibd hosts the lower of their counts holds.
	RNRRetry verbs.Retries
	// AckTimeout is the least wait for an ACK, or 0 for what suits the port and the path.
	AckTimeout verbs.Timeout
	Retry      verbs.Retries
	QoS        verbs.QoS
}

// ServiceConfig is an interface, as its connections see it.
type ServiceConfig struct {
	QPN    verbs.QPN
	Team   *worker.Team
	Peers  *neigh.Table
	Member subnet.Member
	Paths  *pathmtu.Paths
	// Solicit asks for a peer that may have moved, and Returned is told of one that answers after a failure.
	Solicit, Returned func(time.Time, *neigh.Peer)
	Log               *slog.Logger
	Drops             *drop.Counts

	// Connected is false in datagram mode, which makes and takes no connection.
	Connected bool
	// Grants says that it gives credits to the peers that take them.
	Grants bool
	// Offloads are those of its [cm.Interface].
	Offloads packet.Offloads
}

// Service is the connections of one interface.
type Service struct {
	manager *Manager
	config  ServiceConfig
	tuning  Tuning
	keys    ud.Keys
	mtu     int // the TAP's
	peers   map[*neigh.Peer]*peer
	// Counters count since the start.
	Counters Counters
}

// Counters count the trouble of an interface's connections.
type Counters struct {
	RNRRetryExceeded, RetryExceeded, Reconnects uint64
	// Reconnecting is the time that all reconnects took, each from the failure until the new QP could send.
	Reconnecting time.Duration
}

// Add starts an interface's service. It takes requests from its first Set.
func (m *Manager) Add(c ServiceConfig) *Service {
	s := &Service{manager: m, config: c, peers: map[*neigh.Peer]*peer{}}
	m.services = append(m.services, s)
	c.Peers.Observe(s)
	return s
}

// Set gives the terms for connections. They keep those that they were made on, so a change replaces them.
// A peer learns the MTU only as it connects, and a QP names its partition by its place in the port's table.
func (s *Service) Set(now time.Time, tuning Tuning, keys ud.Keys, mtu int) {
	retuned, rekeyed, resized := tuning != s.tuning, keys.Index != s.keys.Index || keys.PKey != s.keys.PKey, mtu != s.mtu
	s.tuning, s.keys, s.mtu = tuning, keys, mtu
	if s.config.Connected {
		s.manager.cm.Listen(s.terms())
	}
	if !retuned && !rekeyed && !resized {
		return
	}
	for _, p := range s.peers {
		for _, c := range p.conns() {
			switch {
			case rekeyed:
				c.fail(now, "the partition table has changed")
			case retuned || !c.dialled():
				c.close(now)
			}
		}
	}
}

func (s *Service) terms() cm.Interface {
	return cm.Interface{
		QPN: s.config.QPN, PKey: s.keys.PKey, ReceiveMTU: min(s.mtu, tx.MaxMTU) + tx.HeaderLen, PathMTU: s.tuning.PathMTU,
		Credits: s.config.Grants, ECN: s.manager.port.ECN, Offloads: s.config.Offloads, Workers: len(s.config.Team.Links()),
	}
}

// classify puts a path in the interface's class.
func (s *Service) classify(p verbs.Path) verbs.Path {
	return s.tuning.QoS.On(s.manager.port.LinkLayer).Apply(p)
}

// AckTimeout returns the one that the interface's connections start with.
func (s *Service) AckTimeout() verbs.Timeout {
	return cmp.Or(s.tuning.AckTimeout, min(s.manager.port.AckTimeout, acktimer.Initial))
}

// Receive takes a MAD that came in-band. Its sender is nil unless it is a known peer.
func (s *Service) Receive(now time.Time, sender *neigh.Peer, from verbs.Source, mad []byte) {
	s.spokeInBand(now, sender)
	s.manager.receive(now, from, s.keys, s.config.QPN, mad)
}

// Learned implements [neigh.Observer]. A peer that has changed its mode makes void all that was tried before.
func (s *Service) Learned(known *neigh.Peer, _ bool) {
	if p := s.peers[known]; p != nil {
		for _, c := range p.classes {
			c.fallback, c.failures, c.dialAt = fallback{}, 0, time.Time{}
		}
		p.publish()
	}
}

// Forgotten implements [neigh.Observer].
func (s *Service) Forgotten(p *neigh.Peer) { delete(s.peers, p) }

// HangUp ends the connections of these peers, and tells them.
func (s *Service) HangUp(now time.Time, peers ...*neigh.Peer) {
	for _, known := range peers {
		for _, c := range s.peers[known].conns() {
			c.close(now)
		}
	}
	s.manager.sendMADs()
}

// Close ends the service, and tells all peers.
func (s *Service) Close(now time.Time) {
	m := s.manager
	m.cm.Unlisten(s.config.QPN)
	s.HangUp(now, s.config.Peers.All()...)
	m.services = slices.DeleteFunc(m.services, func(other *Service) bool { return other == s })
}
