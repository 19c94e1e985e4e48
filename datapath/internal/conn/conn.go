package conn

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/acktimer"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/pathmtu"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/advice"
)

// conn is the control loop's side of a connection.
type conn struct {
	peer   *peer
	class  *class // nil if the peer dialled
	number int    // of its class
	qp     *worker.Conn
	cm     *cm.Conn
	terms  worker.Terms
	guid   verbs.GUID

	path           verbs.Path                        // the peer's, when it was dialled
	askedAt        time.Time                         // when its request or its reply first left
	routed         func(time.Time, verbs.QPN, error) // what waits for its path by a router
	peerAckTimeout verbs.Timeout                     // of the peer's QP, if the peer dialled
	blackHole      string                            // what its QP has found, if that is why it fails

	limit verbs.MTU // what its path was known to carry when it was dialled, if less than all

	probing bool // dialled in-band, to a peer that may not understand
	ready   bool // dialled, and able to send
	closed  bool
}

func (p *peer) newConn(number int, k *class) *conn {
	c, team := &conn{peer: p, class: k, number: number}, p.service.config.Team
	p.Conns++
	p.Subscribe(team.WorkerOf(number))
	c.qp = team.NewConn(p.MAC, number, k != nil, c)
	return c
}

func (c *conn) dialled() bool { return c.class != nil }

// prepare is that of the worker's side. It does not call done if c has been closed meanwhile.
func (c *conn) prepare(terms *worker.Terms, done func(time.Time, verbs.QPN, error)) {
	c.qp.Prepare(terms, func(now time.Time, qpn verbs.QPN, err error) {
		if !c.closed {
			done(now, qpn, err)
		}
	})
}

// agree takes the terms that the peer's REQ or REP gave.
func (c *conn) agree(e cm.Event) {
	s := c.peer.service
	c.guid = e.Peer.GUID
	c.terms.Params, c.terms.MTU, c.terms.Offloads = e.Params, min(e.Peer.ReceiveMTU-tx.HeaderLen, tx.MaxMTU), e.Peer.Offloads&s.config.Offloads
	c.terms.Params.RNRTimer, c.terms.Params.RNRRetry = s.tuning.RNRTimer, min(e.Params.RNRRetry, s.tuning.RNRRetry)
	c.terms.Credits = e.Peer.Credits && (c.dialled() || s.config.Grants)
	c.terms.Params.ECN = e.Peer.ECN && s.manager.port.ECN
	if !e.Peer.Marked {
		c.terms.Params.RNRRetry = 0 // Linux would have us wait 655 ms each time
	}
}

// connect readies the QP on the terms that were agreed, and then is as prepare. Beyond a router, the LID that the
// router sent from is the one that its RC packets will pass the card's check with, so the path must be to that.
func (c *conn) connect(now time.Time, done func(time.Time, verbs.QPN, error)) {
	s, path := c.peer.service, &c.terms.Params.Path
	c.routed = nil
	if !s.config.Peers.Gate.Admits(path.DGID) { // it came by way of a partition that does admit its sender
		s.config.Drops[drop.NotAllowed]++
		done(now, 0, errors.New("the host is not allowed in this partition"))
		return
	}
	if s.manager.port.LinkLayer == verbs.InfiniBand && path.Global && path.DLID != c.path.DLID {
		found, err := s.config.Member.Route(now, c.peer.Peer, path.DLID)
		switch {
		case errors.Is(err, sa.ErrPending):
			c.routed = done
			return
		case err != nil:
			done(now, 0, fmt.Errorf("by the router at LID %d: %w", path.DLID, err))
			return
		case found.MTU < path.MTU:
			done(now, 0, fmt.Errorf("the path by the router at LID %d has MTU %v, not %v: set --path-mtu on both hosts", path.DLID, found.MTU, path.MTU))
			return
		}
		found.MTU, found.PKey = path.MTU, path.PKey
		*path = s.classify(found.Path)
	}
	c.prepare(new(c.terms), done)
}

// PathChanged says that the subnet may have another path to a peer, by a router's LID unless that is 0.
func (s *Service) PathChanged(now time.Time, known *neigh.Peer, router verbs.LID) {
	p := s.peers[known]
	for _, c := range p.conns() {
		if router != 0 && c.routed != nil {
			c.connect(now, c.routed)
		}
	}
	if p == nil || router != 0 {
		return
	}
	for _, k := range p.classes {
		k.pathChanged(now)
	}
}

func (k *class) pathChanged(now time.Time) {
	p, c := k.peer, k.out
	if k.awaitsPath {
		k.dial(now)
	}
	if c == nil {
		return
	}
	path, err := p.service.config.Member.Route(now, p.Peer, 0)
	if err != nil || c.path.DLID == path.DLID && c.path.SLID == path.SLID {
		return
	}
	k.failures = 0
	c.fail(now, "a LID has changed")
	if c.path.SLID != path.SLID {
		k.dial(now) // the request shows the peer our new LID, long before its retries would run out
	}
}

// close ends the connection, and tells the peer.
func (c *conn) close(now time.Time) {
	if c.closed {
		return
	}
	p, m := c.peer, c.peer.service.manager
	c.closed, c.ready = true, false
	p.Conns--
	c.qp.Close()
	if c.cm != nil {
		m.cm.Disconnect(now, c.cm)
		delete(m.conns, c.cm)
	}
	if c.dialled() {
		c.class.out = nil
		p.publish()
	}
	p.in = slices.DeleteFunc(p.in, func(other *conn) bool { return other == c })
}

// fail closes a connection that broke, and has a dialled one replaced.
func (c *conn) fail(now time.Time, why string) {
	if k := c.class; k != nil && !c.closed {
		k.brokenAt = cmp.Or(k.brokenAt, now)
		k.retryLater(now, why)
	}
	c.close(now)
}

func (c *conn) endpoint() acktimer.Endpoint {
	return acktimer.Endpoint{GUID: c.guid, DLID: c.terms.Params.Path.DLID, SLID: c.terms.Params.Path.SLID}
}

// Handle implements [worker.Owner]. A connection whose terms are out of date gives way to another.
func (c *conn) Handle(now time.Time, e *worker.Event, _ []byte) {
	p := c.peer
	if c.closed {
		return
	}
	p.service.manager.cm.Seen(now, c.cm)
	if !c.dialled() {
		return
	}
	c.class.failures = 0
	p.publish()
	if e.Took > 0 {
		p.ackTimer.Sample(now, e.Took, c.terms.Params.AckTimeout)
	}
	c.checkPath(now)
	if c.misfits() || c.terms.Params.AckTimeout != p.ackTimeout(now) {
		c.qp.Retire()
	}
}

// Advised implements [worker.Owner].
func (c *conn) Advised(now time.Time, f advice.Finding) {
	switch p := c.peer; {
	case c.closed:
	case f.PathMTU != 0:
		c.blackHole = f.Text
		p.service.config.Paths.Lower(now, p.Peer, f.PathMTU)
	case f.Text != p.advised:
		p.advised, p.LastError, p.LastErrorAt = f.Text, f.Text, now
		p.log(slog.LevelWarn, "an offload has failed", slog.String("reason", f.Text))
	}
}

// Ended implements [worker.Owner].
func (c *conn) Ended(now time.Time, how worker.Ending) {
	p, s := c.peer, c.peer.service
	switch {
	case c.closed:
		return
	case how.Status == verbs.RNRRetryExceeded:
		s.Counters.RNRRetryExceeded++
		p.Failures.RNRRetryExceeded++
	case how.Status == verbs.RetryExceeded:
		s.Counters.RetryExceeded++
		p.Failures.RetryExceeded++
		p.ackTimer.Exceeded(now, c.endpoint(), c.terms.Params.AckTimeout)
		s.config.Member.Stale(now, p.Peer)
		s.config.Paths.Check(now, p.Peer, pathmtu.ForDatagrams) // a card cannot tell a narrow hop from loss
	case how.Fault != nil:
		c.fail(now, how.Fault.Error())
		return
	}
	switch {
	case !how.Failed:
		c.close(now)
	case how.Status == verbs.Success:
		c.fail(now, "the QP entered the error state")
	default:
		c.fail(now, cmp.Or(c.blackHole, how.Status.String()))
	}
}
