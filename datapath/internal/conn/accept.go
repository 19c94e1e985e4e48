package conn

import (
	"log/slog"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

func (s *Service) accept(now time.Time, e cm.Event) {
	m := s.manager
	if e.Peer.Class >= max(e.Peer.Workers, len(s.config.Team.Links())) {
		s.config.Drops[drop.PeerLimit]++
		m.cm.Reject(now, e.Conn, cm.ConsumerReject)
		return
	}
	address := arp.Address{QPN: e.Peer.QPN, GID: e.Params.Path.DGID}
	if known := s.config.Peers.Find(address.MAC()); known != nil && known.Resolved() {
		address.Flags = known.Address.Flags
	} else if e.Route.Via == verbs.GSIQPN {
		address.Flags = arp.FlagRC
	}
	known := s.config.Peers.Learn(now, address)
	if known == nil {
		m.cm.Reject(now, e.Conn, cm.NoResources)
		return
	}
	p := s.peer(known)
	p.setGUID(now, e.Peer.GUID)
	for _, k := range p.classes {
		if k.datagramOnly && e.Peer.Marked {
			k.dialAt = now // it takes connections after all
		}
	}
	p.setWorkers(now, e.Peer.Marked, e.Peer.Workers)

	c := p.newConn(e.Peer.Class, nil)
	c.cm, m.conns[e.Conn], p.in = e.Conn, c, append(p.in, c)
	c.agree(e)
	c.terms.Params.Path = s.classify(e.Params.Path) // what is not given here follows the request
	c.peerAckTimeout = e.PeerAckTimeout
	c.terms.Params.AckTimeout = max(e.PeerAckTimeout, s.AckTimeout()) // for its grants
	if path := e.Params.Path; !path.Global {
		s.config.Member.HeardAt(now, known, path.DLID)
	}
	c.connect(now, func(now time.Time, qpn verbs.QPN, err error) {
		if err == nil {
			c.askedAt = now
			m.cm.Accept(now, c.cm, qpn, s.tuning.RNRRetry)
			return
		}
		m.cm.Reject(now, c.cm, cm.NoResources)
		c.close(now)
		p.log(slog.LevelWarn, "refused a connection", slog.String("reason", err.Error()))
	})
}

// established retires the connections that c replaces, whose DREQs may have been lost:
// the earlier ones of its class, and all of an earlier run of the peer.
func (c *conn) established(now time.Time) {
	p := c.peer
	p.Confirm()
	c.qp.Established(now.Sub(c.askedAt))
	for _, old := range slices.Clone(p.in[:slices.Index(p.in, c)]) {
		if old.number == c.number || old.number >= len(p.classes) || old.guid != c.guid {
			old.close(now)
		}
	}
}
