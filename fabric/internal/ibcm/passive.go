package ibcm

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// Request is what a listener is shown of a REQ.
type Request struct {
	From    Route
	Service ServiceID
	PKey    verbs.PKey
	Private []byte
}

// Terms are a listener's side of a connection.
type Terms struct {
	// PKey is the listener's own membership of the partition.
	PKey verbs.PKey
	// MaxMTU, if set, draws a veto from a path MTU above it. The port's always does.
	MaxMTU verbs.MTU
	// Private goes into the REP, or the REJ, which takes 148 bytes.
	Private []byte
}

func (m *Manager) onREQ(now time.Time, from Route, tid uint64, msg *req) error {
	if !isOrdinary(msg.qpn) {
		return ErrMalformed
	}
	// Otherwise one host could aim a connection at another.
	if source := from.Path.DGID; (m.onRoCE() || source != verbs.GID{}) && source != msg.primary.localGID {
		return ErrStray
	}
	if c := m.byRemote[remoteID{msg.guid, msg.localID}]; c != nil {
		return m.onRepeatedREQ(c, from, tid)
	}

	terms, refusal, err := m.admit(now, from, msg)
	if refusal.reason != 0 {
		answer := &rej{commIDs: commIDs{remote: msg.localID}, about: aboutREQ, rejectInfo: refusal}
		copy(answer.private[:], terms.Private)
		m.send(from, encode(tid, answer))
		return err
	}

	c := newConn()
	c.state, c.route, c.tid, c.private = reqReceived, from, tid, terms.Private
	c.ids.remote, c.alternate = msg.localID, msg.alternate != reqPath{}
	c.wait, c.retries, c.giveUp = peerWait(msg.localTimeout), msg.maxRetries, now.Add(halfOpenLimit)
	c.service, c.peerGUID, c.peerPrivate, c.peerAck = msg.service, msg.guid, msg.private[:], msg.primary.ackTimeout
	c.params = verbs.RCParams{
		Path:       m.returnPath(from, msg, terms.PKey),
		RemoteQPN:  msg.qpn,
		SendPSN:    msg.psn,
		RecvPSN:    m.randomPSN(),
		RNRRetry:   msg.rnrRetry,
		Retry:      msg.retry,
		AckTimeout: max(msg.primary.ackTimeout, m.cfg.Port.AckTimeout, 1), // 0 would turn the timer off
	}
	m.assignID(c)
	m.byRemote[c.remoteID()] = c
	m.byQP[c.remoteQP()] = c
	m.byPeer[c.peerKey()] = append(m.byPeer[c.peerKey()], c)
	m.accepted++
	m.halfOpen++
	m.timers.Set(&c.timer, c.giveUp)
	m.events.Push(Event{Kind: Requested, Conn: c})
	return nil
}

// admit returns the listener's terms for a new REQ, and any reason to reject it,
// with an error if the caller should count that.
//
// The checks that depend on the REQ alone come first. A dialler keeps its QP
// from round to round, so a late copy of a vetoed REQ would otherwise make the
// connection that followed it look stale.
func (m *Manager) admit(now time.Time, from Route, msg *req) (Terms, rejectInfo, error) {
	var terms Terms
	var listening bool
	if m.cfg.Listener != nil {
		terms, listening = m.cfg.Listener(Request{from, msg.service, msg.pkey, msg.private[:]})
	}
	mtu := m.cfg.Port.MTU
	if terms.MaxMTU.Valid() {
		mtu = min(mtu, terms.MaxMTU)
	}
	switch {
	case !listening:
		return Terms{}, newRejectInfo(ReasonServiceID), ErrStray
	case msg.transport != transportRC || msg.extendedTransport != 0:
		return terms, newRejectInfo(ReasonTransport), ErrStray
	case msg.primary.remoteGID != m.cfg.Port.GID:
		return terms, newRejectInfo(ReasonGID, m.cfg.Port.GID[:]...), ErrStray
	case !msg.mtu.Valid() || msg.mtu > mtu:
		return terms, newRejectInfo(ReasonMTU, byte(mtu)<<4), nil
	}

	// A QP serves one connection, so the peer has lost the old one. As Linux
	// does, end that and refuse this: packets of the old one may still be about.
	if old := m.byQP[remoteQP{msg.primary.localGID, msg.guid, msg.qpn}]; old != nil {
		if old.isPeer(from) {
			m.evict(now, old, Stale)
		}
		return terms, newRejectInfo(ReasonStale), nil
	}
	peer := peerKey{msg.primary.localGID, terms.PKey.Full()}
	kept := len(m.byPeer[peer]) < reservedConns && m.cfg.Confirmed != nil && m.cfg.Confirmed(peer.gid)
	full := m.events.Len() >= maxBacklog || !kept && m.halfOpen >= maxHalfOpen
	if !full && !kept {
		m.makeRoom(now, peer)
		full = len(m.byPeer[peer]) >= maxPerPeer || m.accepted >= m.cfg.MaxConns
	}
	if full {
		return terms, newRejectInfo(ReasonNoResources), ErrLimit
	}
	return terms, rejectInfo{}, nil
}

// makeRoom ends an idle connection of a peer that is at maxPerPeer. One that crashes
// leaves its connections behind, and those must not lock it out.
func (m *Manager) makeRoom(now time.Time, peer peerKey) {
	conns := m.byPeer[peer]
	idle := slices.IndexFunc(conns, func(c *Conn) bool { return c.state == established && now.Sub(c.seen) >= displaceAfter })
	if len(conns) >= maxPerPeer && idle >= 0 {
		m.evict(now, conns[idle], Idle)
	}
}

// returnPath turns a REQ's path around.
func (m *Manager) returnPath(from Route, msg *req, pkey verbs.PKey) verbs.Path {
	p := &msg.primary
	path := verbs.Path{
		DGID:         p.localGID,
		PKey:         pkey,
		SL:           p.sl,
		MTU:          msg.mtu,
		Rate:         p.rate,
		HopLimit:     p.hopLimit,
		TrafficClass: p.trafficClass,
		FlowLabel:    p.flowLabel,
	}
	if m.onRoCE() {
		return m.completePath(path)
	}
	// A sender beyond a router cannot know the LIDs on this side of it.
	path.DLID, path.SLID, path.Global = p.localLID, p.remoteLID, isRouted(path)
	if path.DLID == verbs.PermissiveLID {
		path.DLID, path.SL = from.Path.DLID, from.Path.SL
	}
	if path.SLID == verbs.PermissiveLID {
		path.SLID = from.Path.SLID
	}
	return path
}

func (m *Manager) onRepeatedREQ(c *Conn, from Route, tid uint64) error {
	switch {
	case !c.isPeer(from):
		return ErrStray
	case c.state == reqReceived:
		c.tid = tid // the REP answers the latest, since the others may have waited for a host that stood still
		m.sendMRA(c, from, aboutREQ)
	case c.state == repSent, c.state == timeWait && c.last.Header().Attribute == attrREJ:
		m.send(from, c.last)
	case c.state == timeWait:
		answer := c.rejection(newRejectInfo(ReasonStale))
		answer.about = aboutREQ
		m.send(from, encode(c.tid, answer))
	}
	return nil
}

// Accept answers a Requested event with a REP. The QP must be able to receive
// already, since data can overtake the RTU. rnrRetry is for the peer's QP.
func (m *Manager) Accept(now time.Time, c *Conn, qpn verbs.QPN, rnrRetry verbs.Retries) {
	if c.state != reqReceived {
		return
	}
	c.state, c.qpn = repSent, qpn
	msg := &rep{
		commIDs:  c.ids,
		qpn:      qpn,
		psn:      c.params.RecvPSN,
		ackDelay: m.cfg.Port.AckTimeout,
		rnrRetry: rnrRetry,
		srq:      true,
		guid:     m.cfg.Port.GUID,
	}
	if c.alternate {
		msg.failover = failoverUnsupported
	}
	copy(msg.private[:], c.private)
	m.ask(now, c, msg)
}

func (m *Manager) onRTU(now time.Time, from Route, msg *rtu) error {
	c := m.find(from, msg.commIDs)
	if c == nil || c.dial != nil {
		return ErrStray
	}
	if c.state == repSent {
		m.establish(now, c)
	}
	return nil
}
