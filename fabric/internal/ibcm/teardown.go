package ibcm

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// Reject answers a Requested or Replied event with a REJ. In any other state it
// is Disconnect.
func (m *Manager) Reject(now time.Time, c *Conn, reason Reason) {
	c.disowned, m.ending = true, true
	m.terminate(now, c, reason)
	m.ending = false
}

// Disconnect ends c, whatever its state. No event of c is delivered afterwards, and its QP can be closed at once.
// A request is called stale, so that its sender asks again. It would take any other reason for a refusal, and fall back to datagrams.
func (m *Manager) Disconnect(now time.Time, c *Conn) {
	if c.state == reqReceived {
		m.Reject(now, c, ReasonStale)
	} else {
		m.Reject(now, c, ReasonConsumer)
	}
}

// evict ends a live connection on the manager's own account.
func (m *Manager) evict(now time.Time, c *Conn, why Ending) {
	m.events.Push(Event{Closed, c, Cause{Ending: why}})
	if why == Stale {
		m.terminate(now, c, ReasonStale)
	} else {
		m.terminate(now, c, ReasonConsumer)
	}
}

// terminate ends c and tells the peer, with the message that suits c's state.
func (m *Manager) terminate(now time.Time, c *Conn, reason Reason) {
	switch c.state {
	case reqSent:
		m.tell(c, c.rejection(m.timeoutInfo()))
		m.retire(now, c)
	case reqReceived, repReceived:
		m.tell(c, c.rejection(newRejectInfo(reason)))
		m.retire(now, c)
	case repSent, established:
		m.release(c)
		c.state, c.tid = dreqSent, m.cfg.Rand.Uint64()
		c.retries, c.giveUp = min(c.retries, maxDREQRetries), time.Time{}
		m.ask(now, c, &dreq{commIDs: c.ids, remoteQPN: c.params.RemoteQPN})
		if m.ended > maxEnded {
			m.forget(c)
		}
	case dreqSent, timeWait, gone:
	}
}

func (c *Conn) rejection(o rejectInfo) *rej {
	msg := &rej{commIDs: c.ids, about: aboutOther, rejectInfo: o}
	switch c.state {
	case reqReceived:
		msg.about = aboutREQ
	case repReceived:
		msg.about = aboutREP
	default:
	}
	copy(msg.private[:], c.private)
	return msg
}

// timeoutInfo says that we give up. It carries our GUID, by which the peer
// finds the connection even if we never learned its ID.
func (m *Manager) timeoutInfo() rejectInfo {
	return newRejectInfo(ReasonTimeout, binary.BigEndian.AppendUint64(nil, uint64(m.cfg.Port.GUID))...)
}

func (m *Manager) onREJ(now time.Time, from Route, msg *rej) error {
	if int(msg.ariLen) > len(msg.ari) {
		return ErrMalformed
	}
	if msg.reason == ReasonTimeout && msg.remote == 0 {
		guid := verbs.GUID(binary.BigEndian.Uint64(msg.ari[:]))
		if c := m.byRemote[remoteID{guid, msg.local}]; c != nil {
			msg.remote = c.ids.local
		}
	}
	c := m.find(from, msg.commIDs)
	again := c != nil && c.state == reqSent && m.negotiate(now, c, msg.rejectInfo)
	switch {
	case c == nil:
		return ErrStray
	case again:
		m.request(now, c)
	case c.live():
		m.close(now, c, rejectedFor(msg.reason))
	case c.state == dreqSent:
		m.enterTimeWait(now, c)
	}
	return nil
}

func (m *Manager) onDREQ(now time.Time, from Route, tid uint64, msg *dreq) error {
	answer := encode(tid, &drep{commIDs: commIDs{local: msg.remote, remote: msg.local}})
	c := m.find(from, msg.commIDs)
	if c == nil || c.state == reqSent {
		// We may have restarted. The answer spares the peer its retries.
		m.send(from, answer)
		return ErrStray
	}
	if msg.remoteQPN != c.qpn {
		return ErrStray
	}
	m.send(from, answer)
	if c.live() {
		m.close(now, c, Cause{Ending: Disconnected})
	} else if c.state == dreqSent {
		m.enterTimeWait(now, c)
	}
	return nil
}

func (m *Manager) onDREP(now time.Time, from Route, msg *drep) error {
	c := m.find(from, msg.commIDs)
	if c == nil || c.live() {
		return ErrStray
	}
	if c.state == dreqSent {
		m.enterTimeWait(now, c)
	}
	return nil
}

// close ends a live connection of whose end the peer needs no more telling.
func (m *Manager) close(now time.Time, c *Conn, cause Cause) {
	if c.state == reqSent {
		delete(m.negotiations, c.dial.negotiatedKey()) // which may be why it has failed
	}
	m.events.Push(Event{Closed, c, cause})
	m.retire(now, c)
}

func (m *Manager) retire(now time.Time, c *Conn) {
	m.release(c)
	m.enterTimeWait(now, c)
}

// release moves c from the live connections to the ended ones.
func (m *Manager) release(c *Conn) {
	m.ended++
	if m.byQP[c.remoteQP()] == c {
		delete(m.byQP, c.remoteQP())
	}
	if c.dial != nil {
		m.dialled--
		return
	}
	m.accepted--
	if c.state != established {
		m.halfOpen--
	}
	peer := c.peerKey()
	m.byPeer[peer] = slices.DeleteFunc(m.byPeer[peer], func(other *Conn) bool { return other == c })
	if len(m.byPeer[peer]) == 0 {
		delete(m.byPeer, peer)
	}
}

// enterTimeWait puts an ended connection into time-wait.
func (m *Manager) enterTimeWait(now time.Time, c *Conn) {
	c.state = timeWait
	m.timers.Set(&c.timer, now.Add(timeWaitLength))
	if m.ended > maxEnded {
		m.forget(c)
	}
}

func (m *Manager) forget(c *Conn) {
	c.state = gone
	m.ended--
	m.timers.Stop(&c.timer)
	delete(m.byLocal, c.ids.local)
	if c.dial == nil {
		delete(m.byRemote, c.remoteID())
	}
}
