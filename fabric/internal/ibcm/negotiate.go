package ibcm

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// A REP can change nothing that the REQ proposed. A peer that wants something
// else sends a REJ that suggests it, and the dialler starts another round.

const (
	maxRounds      = 4 // suggestions followed in one dial
	maxNegotiated  = 4096
	negotiatedLife = 10 * time.Minute
)

// negotiate changes c's proposal to meet a REJ, and reports whether
// another round is worth trying.
func (m *Manager) negotiate(now time.Time, c *Conn, o rejectInfo) bool {
	d := c.dial
	if o.reason == ReasonServiceID {
		d.service = (d.service + 1) % len(d.Services)
		d.unknown++
		if d.unknown == len(d.Services) {
			return false
		}
		m.negotiations.open(now, d.negotiatedKey()).service = d.service
		return true
	}
	if o.reason == ReasonMTU && (o.ariLen == 0 || !verbs.MTU(o.ari[0]>>4).Valid()) {
		o = newRejectInfo(ReasonMTU, byte(c.params.Path.MTU-1)<<4) // no suggestion: try the next size down
	}
	if d.rounds == maxRounds || !m.follow(c, o) {
		return false
	}
	d.rounds++
	if o.reason == ReasonMTU {
		return true // not remembered, since a peer whose MTU has risen would never say so
	}
	l := m.negotiations.open(now, d.negotiatedKey())
	l.rejects = slices.DeleteFunc(l.rejects, func(old rejectInfo) bool { return old.reason == o.reason })
	l.rejects = append(l.rejects, o)
	return true
}

// applyNegotiated starts a dial from where the last one to that peer ended.
func (m *Manager) applyNegotiated(now time.Time, c *Conn) {
	if l := m.negotiations[c.dial.negotiatedKey()]; l != nil && now.Before(l.expires) {
		c.dial.service = l.service % len(c.dial.Services)
		for _, o := range l.rejects {
			m.follow(c, o)
		}
	}
}

// follow applies the suggestion in o, if it is a change that this port can use.
func (m *Manager) follow(c *Conn, o rejectInfo) bool {
	path, route := c.params.Path, c.route
	ari := &cursor{data: o.ari[:]}
	usable := true
	switch o.reason {
	case ReasonMTU:
		// The proposal was the most that the port and the path allow.
		field(ari, &path.MTU, 4)
		usable = path.MTU.Valid() && path.MTU < c.params.Path.MTU
	case ReasonGID, ReasonRedirectPort:
		// On InfiniBand another port has another LID, which only the SA knows.
		ari.bytes(path.DGID[:])
		route.Path.DGID = path.DGID
		usable = m.canReach(path.DGID) && (m.onRoCE() || o.reason == ReasonGID)
	case ReasonLID:
		field(ari, &path.DLID, 16)
		usable = !m.onRoCE() && path.DLID.IsUnicast()
	case ReasonSL:
		field(ari, &path.SL, 4)
	case ReasonTrafficClass:
		field(ari, &path.TrafficClass, 8)
	case ReasonHopLimit:
		field(ari, &path.HopLimit, 8)
		usable = m.onRoCE() && path.HopLimit > 0 || !m.onRoCE() && isRouted(path) == isRouted(c.params.Path)
	case ReasonRate:
		const firstRate, lastRate = 2, 24
		field(ari, &path.Rate, 6)
		usable = path.Rate >= firstRate && path.Rate <= lastRate
	case ReasonFlowLabel:
		field(ari, &path.FlowLabel, 20)
	case ReasonRedirectCM:
		usable = m.redirect(ari, &path, &route)
	default:
		return false
	}
	if !usable || ari.bit > 8*int(o.ariLen) || path == c.params.Path && route == c.route {
		return false
	}
	c.params.Path, c.route = path, route
	return true
}

// redirect reads a ClassPortInfo into path and route, and reports whether they
// can be used. The connection stays in its partition and on its transport.
func (m *Manager) redirect(ari *cursor, path *verbs.Path, route *Route) bool {
	var gid verbs.GID
	var pkey verbs.PKey
	to := &route.Path
	ari.reserved(64)
	ari.bytes(gid[:])
	field(ari, &to.TrafficClass, 8)
	field(ari, &to.SL, 4)
	field(ari, &to.FlowLabel, 20)
	field(ari, &to.DLID, 16)
	field(ari, &pkey, 16)
	ari.reserved(8)
	field(ari, &route.QPN, 24)
	field(ari, &route.QKey, 32)

	if gid != (verbs.GID{}) {
		path.DGID = gid
	}
	to.DGID = path.DGID
	if m.onRoCE() {
		to.DLID = 0
	} else {
		path.DLID = to.DLID
	}
	return (m.onRoCE() || to.DLID.IsUnicast()) && route.Via == verbs.GSIQPN && m.canReach(path.DGID) && pkey.Full() == path.PKey.Full() &&
		(route.QPN == verbs.GSIQPN || isOrdinary(route.QPN))
}

// canReach reports whether gid can be another port, as seen from this one.
func (m *Manager) canReach(gid verbs.GID) bool {
	a, own := gid.Addr(), m.cfg.Port.GID.Addr()
	return (a.IsGlobalUnicast() || a.IsLinkLocalUnicast()) && a.Is4() == own.Is4() && a != own
}

// negotiated is what a peer's REJs have asked for. It holds those rather than
// the path that they led to, because the caller's path can change meanwhile.
type negotiated struct {
	service int
	rejects []rejectInfo // one for each reason at most
	expires time.Time
}

type negotiatedKey struct {
	peerKey
	cm verbs.QPN
}

func (d *dial) negotiatedKey() negotiatedKey {
	return negotiatedKey{peerKey{d.Route.Path.DGID, d.Route.Path.PKey.Full()}, d.Route.QPN}
}

type negotiations map[negotiatedKey]*negotiated

// open returns the entry to add to. A full table loses an arbitrary one.
func (ls negotiations) open(now time.Time, key negotiatedKey) *negotiated {
	l := ls[key]
	if l == nil && len(ls) >= maxNegotiated {
		for victim := range ls {
			delete(ls, victim)
			break
		}
	}
	if l == nil || !now.Before(l.expires) {
		l = &negotiated{expires: now.Add(negotiatedLife)}
		ls[key] = l
	}
	return l
}
