// Package conn makes a port's connections, and replaces those that fail. It runs on the control loop,
// where the [Manager] has the connection manager, and each interface a [Service]. The QPs are the workers'.
//
// A connection carries data one way, from the side that dialled, as Linux's do. Between two
// ipoibd hosts there is one each way for every class of flows, made when a flow first needs it.
package conn

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

// Config describes a [Manager].
type Config struct {
	Device verbs.Device
	First  *worker.Worker
	Subnet subnet.Subnet
	Limits *neigh.Limits
	Rand   rand.Source
	Drops  *drop.Counts
	// QP1 has MADs travel on QP 1 too. Every port takes them in-band.
	QP1 bool
}

// Manager drives the connection manager of a port, and carries its MADs.
type Manager struct {
	config   Config
	port     verbs.Port
	cm       *cm.Manager
	gsi      *worker.Agent // nil without QP 1
	services []*Service
	conns    map[*cm.Conn]*conn
}

// maxConns bounds the connections in each direction. It has room for eight classes of every peer, and all can be ended at once.
const maxConns = min(8*neigh.MaxPeers, ud.MaxFinals/2)

// NewManager returns a manager that has no interface yet. The first worker must not run yet.
func NewManager(c Config) (*Manager, error) {
	m := &Manager{config: c, port: c.Device.Port(), conns: map[*cm.Conn]*conn{}}
	m.cm = cm.New(cm.Config{Port: m.port, Rand: c.Rand, MaxConns: min(maxConns, m.port.MaxQPs/2), Confirmed: c.Limits.Confirmed})
	if !c.QP1 {
		return m, nil
	}
	qp, err := c.Device.OpenGSI(worker.AgentDepth, worker.AgentDepth)
	if err != nil {
		return nil, fmt.Errorf("%w: make QP 1 available, or use --cm in-band", err)
	}
	m.gsi, err = c.First.NewAgent(qp, m.receiveGSI)
	return m, err
}

// find returns the first interface that matches, or nil.
func (m *Manager) find(matches func(*Service) bool) *Service {
	if at := slices.IndexFunc(m.services, matches); at >= 0 {
		return m.services[at]
	}
	return nil
}

func (m *Manager) serviceAt(qpn verbs.QPN) *Service {
	return m.find(func(s *Service) bool { return s.config.QPN == qpn })
}

func (m *Manager) partition(key verbs.PKey) *Service {
	return m.find(func(s *Service) bool { return s.keys.PKey.Full() == key.Full() })
}

// receiveGSI answers with our own membership of the sender's partition.
func (m *Manager) receiveGSI(now time.Time, from verbs.Source, mad []byte) {
	pkey := from.PKey
	if s := m.find(func(s *Service) bool { return s.keys.PKey.Admits(from.PKey) }); s != nil {
		pkey = s.keys.PKey
	} else if m.port.Provider == verbs.Soft {
		// Outside the partitions in use, no gate has said that the sender may be answered.
		m.config.Drops[drop.BadPKey]++
		return
	}
	m.receive(now, from, ud.Keys{PKey: pkey, QKey: verbs.GSIQKey}, verbs.GSIQPN, mad)
}

func (m *Manager) receive(now time.Time, from verbs.Source, keys ud.Keys, via verbs.QPN, mad []byte) {
	back := cm.Route{Path: m.config.Subnet.Back(from, keys.PKey), QPN: from.QPN, QKey: keys.QKey, Via: via}
	if s := m.partition(keys.PKey); s != nil {
		back.Path = s.classify(back.Path)
	}
	switch err := m.cm.Receive(now, back, mad); {
	case err == nil:
	case errors.Is(err, cm.ErrStray):
		m.config.Drops[drop.StrayMAD]++
	case errors.Is(err, cm.ErrLimit):
		m.config.Drops[drop.PeerLimit]++
	default:
		m.config.Drops[drop.BadMAD]++
	}
	m.Turn(now)
}

// Deadline returns when Turn is next due, or the zero time.
func (m *Manager) Deadline() time.Time { return m.cm.Deadline() }

// Turn runs the connection manager's timers, acts on its events and sends its MADs.
func (m *Manager) Turn(now time.Time) {
	if loop.Due(m.cm.Deadline(), now) {
		m.cm.Tick(now)
	}
	for e, ok := m.cm.NextEvent(); ok; e, ok = m.cm.NextEvent() {
		c := m.conns[e.Conn]
		switch e.Kind {
		case cm.Requested:
			if s := m.serviceAt(e.Interface); s != nil {
				s.accept(now, e)
			} else {
				m.cm.Reject(now, e.Conn, cm.NoResources)
			}
		case cm.Replied:
			c.replied(now, e)
		case cm.Established:
			c.established(now)
		case cm.Closed:
			c.disconnected(now, e.Cause)
		}
	}
	m.sendMADs()
}

func (m *Manager) sendMADs() {
	for out, ok := m.cm.NextMAD(); ok; out, ok = m.cm.NextMAD() {
		r := out.Route
		to := ud.Destination{Path: r.Path, QPN: r.QPN, QKey: r.QKey}
		partition := m.partition(r.Path.PKey)
		switch via := m.serviceAt(r.Via); {
		case partition != nil && !partition.config.Peers.Gate.Admits(r.Path.DGID):
			partition.config.Drops[drop.NotAllowed]++ // whoever named that host was not it
		case r.Via == verbs.GSIQPN:
			m.gsi.Send(&out.MAD, to, out.Final)
		case via != nil: // or else it repeats the farewell of an interface that has gone
			via.config.Team.SendMAD(&out.MAD, to, out.Final)
		}
	}
}
