package conn

import (
	"cmp"
	"errors"
	"log/slog"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// A request is repeated every 134 ms, so a peer that comes back is found at once. That doubles, up
	// to 537 ms, for a peer that is far, overloaded or gone. It is never less than the ACK timeout.
	minResponseTimeout = verbs.Timeout(15)
	maxResponseTimeout = verbs.Timeout(17)
	requestRetries     = 6
	// A peer that has a working connection is there, and its answer may be queued behind that one's packets.
	patientRetries = 15
	// ProbeWait is how long large packets wait for the answer to an in-band request. An ipoibd
	// gives it within milliseconds and a kernel never, so after that they leave as datagrams.
	ProbeWait = 100 * time.Millisecond
)

// Dial starts the connection of a class, if it has none and may ask for one.
func (s *Service) Dial(now time.Time, known *neigh.Peer, class int) {
	if p := s.peer(known); class < len(p.classes) {
		p.classes[class].dial(now)
	}
}

// patience returns how long to wait for the answer to a request, and how often to repeat it.
func (k *class) patience() (timeout verbs.Timeout, retries uint8) {
	p, s := k.peer, k.peer.service
	timeout, retries = minResponseTimeout, requestRetries
	for n := 0; timeout < maxResponseTimeout && (n < k.timeouts || timeout.Duration() < p.handshake); n++ {
		timeout++
	}
	if p.connected() {
		retries = patientRetries
	}
	return max(timeout, cmp.Or(s.tuning.AckTimeout, s.manager.port.AckTimeout)), retries
}

func (k *class) dial(now time.Time) {
	p, s := k.peer, k.peer.service
	if k.out != nil || !p.Resolved() || now.Before(k.dialAt) {
		return
	}
	defer p.publish()
	path, err := s.config.Member.Route(now, p.Peer, 0)
	k.awaitsPath = errors.Is(err, sa.ErrPending)
	if err != nil && !k.awaitsPath {
		p.LastError, p.LastErrorAt, k.dialAt = err.Error(), now, now.Add(maxRedial)
	}
	if err != nil {
		return
	}
	c := p.newConn(k.number, k)
	k.probedAt = cmp.Or(k.probedAt, now)
	k.out, c.path, p.roundTrip = c, path.Path, path.RoundTrip
	c.prepare(nil, c.request)
}

// request sends the REQ, once there is a QP.
func (c *conn) request(now time.Time, qpn verbs.QPN, err error) {
	p, s := c.peer, c.peer.service
	route := cm.Route{QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Via: verbs.GSIQPN}
	if s.manager.gsi == nil || !p.Address.RC() {
		route = cm.Route{QPN: p.Address.QPN, QKey: s.keys.QKey, Via: s.config.QPN}
	}
	route.Path = s.classify(c.limitedPath())
	c.probing, c.askedAt = route.Via != verbs.GSIQPN && !p.marked, now
	d := cm.Dial{
		Route: route, PeerQPN: p.Address.QPN, Interface: s.terms(), QPN: qpn,
		AckTimeout: p.ackTimeout(now), Retry: s.tuning.Retry, RNRRetry: s.tuning.RNRRetry,
	}
	d.ResponseTimeout, d.MaxRetries = c.class.patience()
	d.Interface.Credits, d.Interface.Class = true, c.number
	if err == nil {
		c.cm, err = s.manager.cm.Dial(now, d)
	}
	if err != nil {
		c.giveUp(now, err.Error())
		return
	}
	s.manager.conns[c.cm] = c
	p.publish()
}

// giveUp closes a dialled connection, and has its class use datagrams for a time.
func (c *conn) giveUp(now time.Time, why string) {
	c.class.refused(now, why)
	c.close(now)
}

func (c *conn) replied(now time.Time, e cm.Event) {
	p, s, k := c.peer, c.peer.service, c.class
	p.setGUID(now, e.Peer.GUID)
	p.setWorkers(now, e.Peer.Marked, e.Peer.Workers)
	if c.closed {
		return // the peer has fewer classes than it had
	}
	c.agree(e)
	p.ackTimer.Reconnected(now, c.endpoint())
	c.terms.Params.AckTimeout = p.ackTimeout(now)
	p.handshake, k.timeouts = e.Params.Handshake, 0
	c.connect(now, func(now time.Time, _ verbs.QPN, err error) {
		if err != nil {
			s.manager.cm.Reject(now, c.cm, cm.NoResources)
			c.giveUp(now, err.Error())
			return
		}
		s.manager.cm.Confirm(now, c.cm)
		s.manager.sendMADs()
		if k.failures > 0 {
			s.config.Returned(now, p.Peer)
		}
		if !k.brokenAt.IsZero() {
			s.Counters.Reconnects++
			s.Counters.Reconnecting += now.Sub(k.brokenAt)
		} else if !p.connected() {
			p.log(slog.LevelInfo, "connected", slog.Int("mtu", c.terms.MTU), slog.Int("path_mtu", c.terms.Params.Path.MTU.Bytes()))
		}
		c.ready, k.fallback, k.brokenAt = true, fallback{}, time.Time{}
		c.qp.Start()
		p.Heard(now)
		p.publish()
	})
}

// disconnected acts on the connection manager's word that c is over.
func (c *conn) disconnected(now time.Time, cause cm.Cause) {
	p, s, k := c.peer, c.peer.service, c.class
	defer c.close(now)
	if k != nil && cause.Ending == cm.TimedOut {
		k.timeouts++
		s.config.Member.Stale(now, p.Peer)
	}
	switch {
	case k == nil, c.ready && (cause.Ending == cm.Disconnected || cause.Ending == cm.Idle):
		return
	case c.ready:
		c.fail(now, cause.String())
	case cause.Ending == cm.Stale, cause.Ending == cm.Disconnected, cause.Ending == cm.TimedOut && !c.probing:
		k.retryLater(now, cause.String())
	case cause.Ending == cm.NoService && p.Address.RC():
		// The address promised a listener, so it is out of date. Falling back would
		// tell the host "too big", which it would still believe of the new one.
		k.retryLater(now, cause.String())
	case cause.Ending == cm.TimedOut:
		k.unanswered(now, cause.String())
		return
	case cause.Ending == cm.NoService:
		k.declined(now, cause.String(), false) // it is in datagram mode
		return
	default:
		k.refused(now, cause.String())
	}
	s.config.Solicit(now, p.Peer) // it may have come back with another QPN
}
