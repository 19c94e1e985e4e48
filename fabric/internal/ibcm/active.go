package ibcm

import (
	"errors"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// Dial describes a connection to ask for.
type Dial struct {
	// Route leads to the peer's CM. Its path is the one proposed for the
	// connection, with the MTU lowered to the port's if need be.
	Route Route
	// Services are tried in turn while the peer answers that nobody listens.
	Services []ServiceID
	// Private goes into the REQ, which takes 92 bytes, and the RTU or REJ.
	Private []byte

	QPN        verbs.QPN
	AckTimeout verbs.Timeout
	Retry      verbs.Retries
	RNRRetry   verbs.Retries // for the peer's QP

	// ResponseTimeout is how long either side waits for a MAD's answer, and
	// MaxRetries how often it then repeats the MAD.
	ResponseTimeout verbs.Timeout
	MaxRetries      uint8
}

func (d *Dial) validate() error {
	switch {
	case len(d.Services) == 0:
		return errors.New("no service ID to dial")
	case len(d.Private) > len(req{}.private):
		return errors.New("private data does not fit in a REQ")
	case !d.Route.Path.MTU.Valid():
		return errors.New("path MTU is not set")
	case !isOrdinary(d.QPN):
		return errors.New("RC QPN is not set")
	case d.AckTimeout == 0 || d.AckTimeout > verbs.MaxTimeout:
		return errors.New("ACK timeout is not a code from 1 to 31")
	case d.ResponseTimeout == 0 || d.ResponseTimeout > verbs.MaxTimeout:
		return errors.New("CM response timeout is not a code from 1 to 31")
	case d.Retry > verbs.RetryForever || d.RNRRetry > verbs.RetryForever:
		return errors.New("retry count is above 7")
	case d.MaxRetries > 15:
		return errors.New("CM retry count is above 15")
	}
	return nil
}

// dial is the progress of a Dial through the peer's REJs.
type dial struct {
	Dial
	service int // index in Services
	unknown int // how many of Services the peer has turned down
	rounds  int // how many of its suggestions have been followed

	req    *req        // of this round
	sentAt []time.Time // of it, and of each repeat
}

// Dial sends a REQ. A Replied or a Closed event follows.
func (m *Manager) Dial(now time.Time, d Dial) (*Conn, error) {
	if err := d.validate(); err != nil {
		return nil, err
	}
	if m.dialled >= m.cfg.MaxConns || m.events.Len() >= maxBacklog {
		return nil, ErrLimit
	}
	m.dialled++

	c := newConn()
	c.state, c.dial = reqSent, &dial{Dial: d}
	c.route, c.qpn, c.private = d.Route, d.QPN, d.Private
	c.wait, c.retries = d.ResponseTimeout.Duration(), d.MaxRetries
	c.params = verbs.RCParams{
		Path:       m.completePath(d.Route.Path),
		RecvPSN:    m.randomPSN(),
		Retry:      d.Retry,
		AckTimeout: d.AckTimeout,
	}
	c.params.Path.MTU = min(c.params.Path.MTU, m.cfg.Port.MTU)
	m.applyNegotiated(now, c)
	m.request(now, c)
	return c, nil
}

// request starts a round. Each has its own communication ID, so that a late
// answer to one round cannot be taken for an answer to the next.
func (m *Manager) request(now time.Time, c *Conn) {
	d, path := c.dial, c.params.Path
	m.assignID(c)
	c.tid = m.cfg.Rand.Uint64()
	c.service = d.Services[d.service]
	c.giveUp = now.Add(time.Duration(c.retries+1)*c.wait + halfOpenLimit)

	msg := &req{
		localID:       c.ids.local,
		service:       c.service,
		guid:          m.cfg.Port.GUID,
		qpn:           c.qpn,
		remoteTimeout: d.ResponseTimeout,
		transport:     transportRC,
		psn:           c.params.RecvPSN,
		localTimeout:  d.ResponseTimeout,
		retry:         d.Retry,
		pkey:          path.PKey,
		mtu:           path.MTU,
		rnrRetry:      d.RNRRetry,
		maxRetries:    d.MaxRetries,
		srq:           true,
		primary: reqPath{
			localLID:     verbs.PermissiveLID,
			remoteLID:    verbs.PermissiveLID,
			localGID:     m.cfg.Port.GID,
			remoteGID:    path.DGID,
			flowLabel:    path.FlowLabel,
			rate:         path.Rate,
			trafficClass: path.TrafficClass,
			hopLimit:     path.HopLimit,
			sl:           path.SL,
			ackTimeout:   d.AckTimeout,
		},
	}
	// LIDs mean nothing on RoCE, or beyond a router.
	if p := &msg.primary; !m.onRoCE() && !isRouted(path) {
		p.localLID, p.remoteLID, p.subnetLocal = path.SLID, path.DLID, true
	}
	copy(msg.private[:], c.private)
	d.req, d.sentAt = msg, append(d.sentAt[:0], now)
	m.ask(now, c, msg)
}

// repeat sends the last MAD again. The embedded engine needs the round trip, which a REP does not show once
// there have been repeats. So there each has the next transaction ID, and the REP has that of the one that it answers.
func (m *Manager) repeat(now time.Time, c *Conn) {
	if d := c.dial; c.state == reqSent && m.cfg.Port.Provider == verbs.Soft {
		c.last = encode(c.tid+uint64(len(d.sentAt)), d.req)
		d.sentAt = append(d.sentAt, now)
	}
	m.send(c.route, c.last)
}

// timeReply takes the transaction ID of a REP.
func (c *Conn) timeReply(now time.Time, tid uint64) {
	sentAt := c.dial.sentAt[0]
	if n := tid - c.tid; n < uint64(len(c.dial.sentAt)) {
		c.tid, sentAt = tid, c.dial.sentAt[n]
	}
	c.params.Handshake = now.Sub(sentAt)
}

func isRouted(p verbs.Path) bool { return p.HopLimit > 1 }

func (m *Manager) onREP(now time.Time, from Route, tid uint64, msg *rep) error {
	if !isOrdinary(msg.qpn) {
		return ErrMalformed
	}
	c := m.find(from, msg.commIDs)
	if c == nil || c.dial == nil {
		return ErrStray
	}
	switch c.state {
	case reqSent:
		c.timeReply(now, tid)
		m.replied(now, c, from, msg)
	case repReceived:
		m.sendMRA(c, from, aboutREP)
	case established:
		m.send(from, c.last) // the RTU was lost
	default:
		return ErrStray
	}
	return nil
}

func (m *Manager) replied(now time.Time, c *Conn, from Route, msg *rep) {
	c.state, c.route, c.ids.remote = repReceived, from, msg.local
	c.peerGUID, c.peerPrivate = msg.guid, msg.private[:]
	c.params.RemoteQPN, c.params.SendPSN, c.params.RNRRetry = msg.qpn, msg.psn, msg.rnrRetry
	if !m.onRoCE() && isRouted(c.params.Path) {
		c.params.Path.DLID = from.Path.DLID // the router's choice
	}

	if old := m.byQP[c.remoteQP()]; old != nil {
		m.tell(c, c.rejection(newRejectInfo(ReasonStale)))
		m.close(now, c, Cause{Ending: Stale})
		m.evict(now, old, Stale)
		return
	}
	if m.cfg.UsableReply != nil && !m.cfg.UsableReply(c.peerPrivate) {
		m.tell(c, c.rejection(newRejectInfo(ReasonConsumer)))
		m.close(now, c, Cause{Ending: BadReply})
		return
	}
	m.byQP[c.remoteQP()] = c
	c.left, c.giveUp = 0, now.Add(halfOpenLimit)
	m.timers.Set(&c.timer, c.giveUp)
	m.events.Push(Event{Kind: Replied, Conn: c})
}

// Confirm answers a Replied event with an RTU, which establishes c. Its QP may send at once.
func (m *Manager) Confirm(now time.Time, c *Conn) {
	if c.state != repReceived {
		return
	}
	msg := &rtu{commIDs: c.ids}
	copy(msg.private[:], c.private)
	m.tell(c, msg)
	m.establish(now, c)
}
