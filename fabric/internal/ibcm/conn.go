package ibcm

import (
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// state is a connection's place in the protocol.
//
//	dialled:  reqSent, repReceived, established
//	accepted: reqReceived, repSent, established
//	then:     dreqSent if we disconnect, timeWait, gone
type state uint8

const (
	reqSent     state = iota + 1
	repReceived       // the caller is connecting its QP
	reqReceived       // the caller is making its QP
	repSent
	established
	dreqSent
	timeWait
	gone
)

// Conn is one connection. What its methods return is final from its Requested or
// Replied event on.
type Conn struct {
	state    state
	disowned bool      // the caller has ended it, and wants no more events
	seen     time.Time // last sign of use

	dial      *dial // nil if the peer dialled
	alternate bool  // the peer's REQ had an alternate path
	route     Route
	ids       commIDs
	tid       uint64
	qpn       verbs.QPN
	private   []byte // ours, for REQ, REP, RTU and REJ

	service     ServiceID
	params      verbs.RCParams
	peerGUID    verbs.GUID
	peerPrivate []byte
	peerAck     verbs.Timeout

	timer   timer.Timer[*Conn]
	last    mad.MAD       // what a timeout or a duplicate makes us repeat
	wait    time.Duration // for an answer
	retries uint8         // for each message
	left    uint8         // of those, for last
	giveUp  time.Time     // no timer of a half-open connection runs past this
}

func newConn() *Conn {
	c := new(Conn)
	c.timer.Owner = c
	return c
}

// Route returns how MADs reach the peer.
func (c *Conn) Route() Route { return c.route }

// Service returns the service ID of the REQ.
func (c *Conn) Service() ServiceID { return c.service }

// Params returns what the QP is to be connected with. It lacks RNRTimer and
// Burst, which the protocol does not carry.
func (c *Conn) Params() verbs.RCParams { return c.params }

// PeerGUID returns the GUID of the peer's channel adapter.
func (c *Conn) PeerGUID() verbs.GUID { return c.peerGUID }

// PeerAckTimeout returns the ACK timeout in the peer's REQ, or 0 if we dialled.
func (c *Conn) PeerAckTimeout() verbs.Timeout { return c.peerAck }

// PeerPrivate returns the whole private area of the peer's REQ or REP.
func (c *Conn) PeerPrivate() []byte { return c.peerPrivate }

func (c *Conn) live() bool { return c.state <= established }

func (c *Conn) remoteID() remoteID { return remoteID{c.peerGUID, c.ids.remote} }

func (c *Conn) remoteQP() remoteQP {
	return remoteQP{c.params.Path.DGID, c.peerGUID, c.params.RemoteQPN}
}

func (c *Conn) peerKey() peerKey { return peerKey{c.params.Path.DGID, c.params.Path.PKey.Full()} }

// isPeer reports whether a MAD that came by from can be from c's peer.
func (c *Conn) isPeer(from Route) bool {
	switch {
	case from.Via != c.route.Via:
		return false
	case from.Via == verbs.GSIQPN && from.Path.PKey.Full() != c.route.Path.PKey.Full():
		return false // any other QP hears one partition only
	case from.Path.DGID != verbs.GID{}:
		return from.Path.DGID == c.params.Path.DGID
	default:
		return from.Path.DLID != 0 && from.Path.DLID == c.route.Path.DLID
	}
}

// tell sends msg to c's peer and keeps it for repeating.
func (m *Manager) tell(c *Conn, msg message) {
	c.last = encode(c.tid, msg)
	m.send(c.route, c.last)
}

// ask sends msg, and repeats it until it is answered or the retries run out.
func (m *Manager) ask(now time.Time, c *Conn, msg message) {
	m.tell(c, msg)
	c.left = c.retries
	m.await(now, c, c.wait)
}

func (m *Manager) await(now time.Time, c *Conn, d time.Duration) {
	m.timers.Set(&c.timer, timer.Earliest(now.Add(d), c.giveUp))
}

// sendMRA answers a repeated REQ or REP while the caller is busy with its QP.
func (m *Manager) sendMRA(c *Conn, to Route, about subject) {
	timeout := mraTimeout
	if about == aboutREP {
		timeout = replyMRATimeout
	}
	m.send(to, encode(c.tid, &mra{commIDs: c.ids, about: about, timeout: timeout}))
}

func (m *Manager) onMRA(now time.Time, from Route, msg *mra) error {
	c := m.find(from, msg.commIDs)
	if c == nil {
		return ErrStray
	}
	if c.state == reqSent && msg.about == aboutREQ || c.state == repSent && msg.about == aboutREP {
		m.await(now, c, peerWait(msg.timeout)+c.wait)
	}
	return nil
}

func (m *Manager) establish(now time.Time, c *Conn) {
	if c.state == repSent {
		m.halfOpen--
		m.events.Push(Event{Kind: Established, Conn: c})
	}
	c.state, c.seen, c.giveUp = established, now, time.Time{}
	m.timers.Set(&c.timer, m.idleAt(c))
}

// Seen notes that c has carried data, which on an accepted connection stands in
// for the RTU. It is cheap enough to call for every message: the idle timer looks when it expires.
func (m *Manager) Seen(now time.Time, c *Conn) {
	c.seen = now
	if c.state == repSent {
		m.establish(now, c)
	}
}

func (m *Manager) idleAt(c *Conn) time.Time {
	if c.dial != nil {
		return c.seen.Add(m.cfg.IdleTimeout)
	}
	return c.seen.Add(2 * m.cfg.IdleTimeout)
}

// expire handles the end of c's timer.
func (m *Manager) expire(now time.Time, c *Conn) {
	switch {
	case c.state == timeWait:
		m.forget(c)
	case c.state == established && now.Before(m.idleAt(c)):
		m.timers.Set(&c.timer, m.idleAt(c))
	case c.state == established:
		m.evict(now, c, Idle)
	case c.left > 0 && (c.giveUp.IsZero() || now.Before(c.giveUp)):
		c.left--
		m.repeat(now, c)
		m.await(now, c, c.wait)
	case c.state == dreqSent:
		m.enterTimeWait(now, c)
	default:
		m.tell(c, c.rejection(m.timeoutInfo()))
		m.close(now, c, Cause{Ending: TimedOut})
	}
}
