// Package ibcm is InfiniBand's connection management protocol for RC queue
// pairs, for any service and any private data. It does no I/O and touches no QP.
// Package cm puts IPoIB on top of it, and describes how it is driven.
package ibcm

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// Errors for the caller to count.
var (
	ErrMalformed = errors.New("malformed CM MAD")
	ErrStray     = errors.New("MAD for no connection or listener")
	ErrLimit     = errors.New("too many connections")
)

// Bounds on what the network can fill.
const (
	defaultMaxConns = 4096
	maxHalfOpen     = 256 // requested by peers and not yet established
	maxPerPeer      = 32  // requested by one port in one partition
	// Of those, what a confirmed port may have past maxHalfOpen and MaxConns: one for each worker, and two that are being replaced.
	reservedConns = verbs.MaxQueues + 2
	maxEnded      = 4096 // disconnecting or in time-wait; more are forgotten at once
	maxOutgoing   = 1024 // more are lost, as they might be on the wire
	// No event is ever dropped. Past maxBacklog of them no new connection is
	// admitted, and one that exists adds three at most.
	maxBacklog = 1024
)

// Times.
const (
	defaultIdleTimeout = 2 * time.Minute
	// halfOpenLimit is how long a connection may take from the peer's REQ or
	// REP to being established, and how much MRAs can add to a dial.
	halfOpenLimit = 30 * time.Second
	// timeWaitLength is how long late copies of a REQ are known as such.
	timeWaitLength = 5 * time.Second
	// displaceAfter is the idle time after which a connection yields to a new
	// one from a peer that is at maxPerPeer.
	displaceAfter = 5 * time.Second

	// A timeout that a peer announces is held between 17 ms and Linux's 4.3 s.
	minPeerTimeout verbs.Timeout = 12
	maxPeerTimeout verbs.Timeout = 20
	// mraTimeout is the time that we ask for while the caller sets up a QP: 537 ms, and again at each repeat.
	// The peer is silent for that long, even if we have dropped the connection meanwhile.
	mraTimeout verbs.Timeout = 17
	// replyMRATimeout is that for a REP, whose sender has no packets waiting: 4.3 s.
	replyMRATimeout verbs.Timeout = 20

	maxDREQRetries = 3
)

// ServiceID names what a REQ wants to connect to.
type ServiceID uint64

// Route is how MADs reach a peer.
type Route struct {
	Path verbs.Path
	QPN  verbs.QPN
	QKey verbs.QKey
	Via  verbs.QPN // the local QP that carries them
}

// Outgoing is a MAD to be sent.
type Outgoing struct {
	Route Route
	MAD   mad.MAD
	// Final marks the MAD by which the caller ends a connection. The manager never drops one, and
	// they may come in thousands, so the caller has to send them at the pace of its QP.
	Final bool
}

// EventKind says what an [Event] reports.
type EventKind uint8

// The events.
const (
	Requested EventKind = iota + 1
	Replied
	Established
	Closed
)

// Event is news of a connection.
type Event struct {
	Kind  EventKind
	Conn  *Conn
	Cause Cause // of Closed
}

// Config describes a [Manager]. Its functions must not call the manager.
type Config struct {
	Port verbs.Port
	Rand rand.Source
	// MaxConns bounds the connections in each direction. 0 is the default.
	MaxConns int
	// IdleTimeout ends a dialled connection, and twice that an accepted one, so
	// that the side which knows whether more data is coming acts first. 0 is the default.
	IdleTimeout time.Duration

	// Listener says whether anyone listens for a request, and on what terms.
	// Nil is nobody.
	Listener func(Request) (Terms, bool)
	// Confirmed says whether a port was in use before any flood of requests that there may be. Nil is none.
	Confirmed func(verbs.GID) bool
	// UsableReply judges the private data of a REP. Nil accepts all.
	UsableReply func(private []byte) bool
}

// Manager runs the protocol for one port. One goroutine owns it.
type Manager struct {
	cfg Config

	byLocal      map[commID]*Conn
	byRemote     map[remoteID]*Conn  // accepted connections, time-wait included
	byQP         map[remoteQP]*Conn  // live connections whose remote QP is known
	byPeer       map[peerKey][]*Conn // live accepted connections
	negotiations negotiations

	dialled, accepted, halfOpen, ended int

	timers   timer.Heap[*Conn]
	outgoing ring.Ring[Outgoing]
	ending   bool // the caller is ending a connection, so what is sent is Final
	events   ring.Ring[Event]
}

type remoteID struct {
	guid verbs.GUID
	id   commID
}

type remoteQP struct {
	gid  verbs.GID
	guid verbs.GUID
	qpn  verbs.QPN
}

type peerKey struct {
	gid  verbs.GID
	pkey verbs.PKey
}

// New returns a manager with no connections.
func New(cfg Config) *Manager {
	cfg.MaxConns = cmp.Or(cfg.MaxConns, defaultMaxConns)
	cfg.IdleTimeout = cmp.Or(cfg.IdleTimeout, defaultIdleTimeout)
	return &Manager{
		cfg:          cfg,
		byLocal:      map[commID]*Conn{},
		byRemote:     map[remoteID]*Conn{},
		byQP:         map[remoteQP]*Conn{},
		byPeer:       map[peerKey][]*Conn{},
		negotiations: negotiations{},
	}
}

// Receive handles one MAD, and keeps no reference to it. An error is
// [ErrMalformed], [ErrStray] or [ErrLimit]; there may be an answer to send even so.
func (m *Manager) Receive(now time.Time, from Route, payload []byte) error {
	tid, msg, err := decode(payload)
	switch msg := msg.(type) {
	case *req:
		return m.onREQ(now, from, tid, msg)
	case *rep:
		return m.onREP(now, from, tid, msg)
	case *rtu:
		return m.onRTU(now, from, msg)
	case *mra:
		return m.onMRA(now, from, msg)
	case *rej:
		return m.onREJ(now, from, msg)
	case *dreq:
		return m.onDREQ(now, from, tid, msg)
	case *drep:
		return m.onDREP(now, from, msg)
	default:
		return err
	}
}

// Deadline returns when Tick next has work, or the zero time for never.
func (m *Manager) Deadline() time.Time { return m.timers.Deadline() }

// Tick runs the timers that are due.
func (m *Manager) Tick(now time.Time) {
	for c, ok := m.timers.Expired(now); ok; c, ok = m.timers.Expired(now) {
		m.expire(now, c)
	}
}

// NextMAD takes the oldest MAD that waits to be sent. One that cannot be sent may
// be dropped unless it is Final, as the manager itself does when 1024 wait: retries make up for it.
func (m *Manager) NextMAD() (Outgoing, bool) { return m.outgoing.TryPop() }

// NextEvent takes the oldest event of a connection that the caller has not ended.
func (m *Manager) NextEvent() (Event, bool) {
	for {
		if e, ok := m.events.TryPop(); !ok || !e.Conn.disowned {
			return e, ok
		}
	}
}

func (m *Manager) send(to Route, datagram mad.MAD) {
	if m.ending || m.outgoing.Len() < maxOutgoing {
		m.outgoing.Push(Outgoing{to, datagram, m.ending})
	}
}

// assignID gives c a fresh communication ID, and takes back the one it had.
func (m *Manager) assignID(c *Conn) {
	id := commID(m.cfg.Rand.Uint64())
	for id == 0 || m.byLocal[id] != nil {
		id++
	}
	delete(m.byLocal, c.ids.local)
	c.ids.local = id
	m.byLocal[id] = c
}

func (m *Manager) randomPSN() verbs.PSN { return verbs.PSN(m.cfg.Rand.Uint64()).Add(0) }

// find returns the connection that a message with ids belongs to, or nil.
// Until a REP comes, a dialled connection does not know its peer's ID.
func (m *Manager) find(from Route, ids commIDs) *Conn {
	c := m.byLocal[ids.remote]
	if c == nil || !c.isPeer(from) || c.state != reqSent && c.ids.remote != ids.local {
		return nil
	}
	return c
}

func (m *Manager) onRoCE() bool { return m.cfg.Port.LinkLayer == verbs.Ethernet }

// completePath fills in what a path on RoCE may leave out. Linux takes the hop
// limit in a REQ for the TTL of its packets.
func (m *Manager) completePath(p verbs.Path) verbs.Path {
	const defaultTTL = 64
	if m.onRoCE() {
		p.HopLimit = cmp.Or(p.HopLimit, defaultTTL)
	}
	return p
}

func isOrdinary(q verbs.QPN) bool { return q > verbs.GSIQPN && q < verbs.MulticastQPN }

func peerWait(t verbs.Timeout) time.Duration {
	return min(max(t, minPeerTimeout), maxPeerTimeout).Duration()
}
