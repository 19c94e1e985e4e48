package ud

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// A route that is in use is asked for every askEvery, which tells the control loop
	// that it is. One that goes unused for a whole routeLife is forgotten.
	askEvery  = 250 * time.Millisecond
	routeLife = 30 * time.Second
)

// Route is what the subnet says of a port or a group. The zero value is that it has yet to say.
type Route struct {
	Path  verbs.Path
	Known bool
	// Refused says that there is no path, and Why what to count its datagrams as.
	Refused bool
	Why     drop.Reason
}

// Routes is an interface's copy of the paths and groups that its datagrams have needed lately.
type Routes struct {
	qp  *QP
	ask func(verbs.GID)
	// QKey and QoS are the link's.
	QKey verbs.QKey
	QoS  verbs.QoS

	byGID          map[verbs.GID]*route
	waiting        map[verbs.GID]*route // those that hold datagrams
	held           int
	askAt, sweepAt time.Time
}

type route struct {
	Route
	askedAt time.Time
	held    []held
}

type held struct {
	tx.Message
	qpn verbs.QPN
}

// NewRoutes returns an empty table. An answer to ask comes by Set, unless the question is lost.
func NewRoutes(qp *QP, ask func(verbs.GID)) *Routes {
	return &Routes{qp: qp, ask: ask, byGID: map[verbs.GID]*route{}, waiting: map[verbs.GID]*route{}}
}

// Send takes m, and sends it as soon as the way to a port or a group is known.
func (rs *Routes) Send(now time.Time, m tx.Message, gid verbs.GID, qpn verbs.QPN) {
	r := rs.byGID[gid]
	if r == nil && len(rs.byGID) == maxHandles {
		m.Drop(drop.PeerLimit)
		return
	}
	if r == nil {
		r = &route{}
		rs.byGID[gid], rs.sweepAt = r, timer.Earliest(rs.sweepAt, now.Add(routeLife))
	}
	if now.Sub(r.askedAt) >= askEvery {
		r.askedAt, r.Refused = now, false
		rs.ask(gid)
	}
	switch {
	case r.Known:
		rs.qp.Send(now, m, Destination{Path: rs.QoS.Apply(r.Path), QPN: qpn, QKey: rs.QKey})
	case r.Refused:
		m.Drop(r.Why)
	case len(r.held) == maxWaiting || rs.held == maxAllWaiting:
		m.Drop(drop.QueueFull)
	default:
		rs.held++
		r.held, rs.waiting[gid], rs.askAt = append(r.held, held{m, qpn}), r, timer.Earliest(rs.askAt, now.Add(askEvery))
	}
}

// Set takes the subnet's word, if that route has been needed.
func (rs *Routes) Set(now time.Time, gid verbs.GID, to Route) {
	r := rs.byGID[gid]
	if r == nil {
		return
	}
	r.Route = to
	rs.release(now, gid, r)
}

// release offers the held datagrams again, if they are still worth sending.
func (rs *Routes) release(now time.Time, gid verbs.GID, r *route) {
	all := r.held
	r.held, rs.held = nil, rs.held-len(all)
	delete(rs.waiting, gid)
	for _, h := range all {
		if h.Stale(now) {
			h.Drop(drop.Expired)
		} else {
			rs.Send(now, h.Message, gid, h.qpn)
		}
	}
}

// Forget has the next datagram for a port or a group ask for its route, and any that wait do so now.
func (rs *Routes) Forget(now time.Time, gid verbs.GID) {
	if r := rs.byGID[gid]; r != nil {
		r.Route, r.askedAt = Route{}, time.Time{}
		rs.release(now, gid, r)
	}
}

// Flush forgets all that the subnet has said.
func (rs *Routes) Flush(now time.Time) {
	for gid := range rs.byGID {
		rs.Forget(now, gid)
	}
}

// Close drops what is held.
func (rs *Routes) Close() {
	for _, r := range rs.waiting {
		for _, h := range r.held {
			h.Drop(drop.LinkDown)
		}
	}
	*rs = *NewRoutes(rs.qp, rs.ask)
}

// Deadline returns when Tick is next due, or the zero time.
func (rs *Routes) Deadline() time.Time { return timer.Earliest(rs.askAt, rs.sweepAt) }

// Tick asks again for what is awaited, and forgets what has gone unused.
func (rs *Routes) Tick(now time.Time) {
	if loop.Due(rs.askAt, now) {
		waiting := rs.waiting
		rs.askAt, rs.waiting = time.Time{}, map[verbs.GID]*route{}
		for gid, r := range waiting {
			rs.release(now, gid, r)
		}
	}
	if !loop.Due(rs.sweepAt, now) {
		return
	}
	rs.sweepAt = time.Time{}
	for gid, r := range rs.byGID {
		if now.Sub(r.askedAt) >= routeLife && len(r.held) == 0 {
			delete(rs.byGID, gid)
		} else {
			rs.sweepAt = now.Add(routeLife)
		}
	}
}
