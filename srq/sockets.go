package srq

import (
	"net/netip"
	"time"
)

// A census is asked for no more often than these gaps allow. They stretch with
// what the last one took, so that a host with many sockets pays no larger a share.
const (
	urgentCensusGap     = time.Second
	urgentCensusStretch = 20
	censusGap           = 10 * time.Second
	censusStretch       = 500
	maxCensusGap        = 5 * time.Minute
)

// Socket is the receiving side of one of the host's own TCP connections.
type Socket struct {
	Local, Remote netip.AddrPort // IPv4 is never in its mapped form
	Next          uint32         // RCV.NXT
	Edge          uint32         // the right edge of the window last advertised
	MSS           uint16         // the smaller of the two ends'
	Scale         uint8          // of the windows that the host advertises
	PeerClosed    bool           // the peer's FIN has come
}

// ApplyCensus takes in all connected sockets of the host, from a census that
// began at began. Flows get their window scale, and those that an earlier census
// listed and this one does not are dropped. Packets seen since began prevail.
// The census need not have been asked for: one is due when an address is added.
//
// A socket that the ledger does not know is added if owner says that it is
// reached through this interface, and not by UD. The peer may be [UnknownPeer].
// ApplyCensus returns the sockets that the ledger does not have then, for the other parts.
func (q *Queue) ApplyCensus(now, began time.Time, sockets []Socket, owner func(Socket) (Peer, bool)) (others []Socket) {
	q.censusTook = now.Sub(began)
	if began.After(q.censusAsked) { // as when another part has asked
		q.censusAsked = began
	}
	// What closed since an older census began may have been forgotten already.
	if q.censusTook < lifetime[closed] {
		q.ledger.applyCensus(now, began, sockets, owner)
		q.fill(now)
	}
	for _, s := range sockets {
		if f := q.ledger.flows[flowKey{endpointOf(s.Local), endpointOf(s.Remote)}]; f == nil || f.stage == closed {
			others = append(others, s)
		}
	}
	return others
}

// censusDeadline returns when to ask for a census: at the start, soon after a
// flow of unknown scale has appeared, and now and then while there are flows.
func (q *Queue) censusDeadline() time.Time {
	switch {
	case q.cfg.Census == nil:
		return time.Time{}
	case q.censusAsked.IsZero():
		return q.pool.now
	case q.ledger.unscaled:
		return q.censusAsked.Add(min(max(urgentCensusGap, urgentCensusStretch*q.censusTook), maxCensusGap))
	case q.ledger.open() > 0:
		return q.censusAsked.Add(min(max(censusGap, censusStretch*q.censusTook), maxCensusGap))
	}
	return time.Time{}
}

func (q *Queue) askForCensus(now time.Time) {
	if at := q.censusDeadline(); !at.IsZero() && !now.Before(at) {
		q.censusAsked, q.ledger.unscaled = now, false
		q.cfg.Census()
	}
}

func endpointOf(a netip.AddrPort) endpoint { return endpoint{a.Addr().As16(), a.Port()} }

func (l *ledger) applyCensus(now, began time.Time, sockets []Socket, owner func(Socket) (Peer, bool)) {
	l.census++
	for _, s := range sockets {
		key := flowKey{endpointOf(s.Local), endpointOf(s.Remote)}
		if f := l.flows[key]; f != nil {
			l.correct(now, f, s, f.heard.Before(began))
			continue
		}
		if s.PeerClosed {
			continue
		}
		switch peer, ok := owner(s); {
		case !ok:
		case !l.reserve():
			l.refused++
		default:
			f := new(flow)
			l.add(f, key, peer)
			l.correct(now, f, s, true)
		}
	}
	for _, st := range [...]stage{active, idle} {
		for f := l.lists[st].oldest; f != nil; {
			next := f.newer
			if f.census != 0 && f.census != l.census && f.heard.Before(began) {
				f.reset = true
				l.move(now, f, closed)
			}
			f = next
		}
	}
}

// correct brings f into line with its socket. Unless the census is fresh, that
// is, newer than the flow's packets, it only fills in what they could not tell.
func (l *ledger) correct(now time.Time, f *flow, s Socket, fresh bool) {
	scale := int8(min(s.Scale, maxScale))
	switch {
	case f.stage == closed:
		return
	case fresh:
		// The socket may be ahead by segments that wait in the TAP's queue, and have yet to be clamped.
		if followed := f.sending && !f.synSent && f.scale != noScale; !followed {
			f.promised = seq(s.Edge)
		}
		f.synSent, f.scale, f.mss = false, scale, s.MSS
		f.acked, f.next = seq(s.Next), seq(s.Next)
		if !f.clamped { // or else the socket's edge is one that the peer never saw
			f.edge = seq(s.Edge)
		}
		if s.PeerClosed {
			f.fin, f.finSeen = f.next-1, true
		}
	case f.scale == noScale:
		f.scale, f.mss = scale, s.MSS
		f.placeEdge()
		f.promised = f.edge
	case f.stage == tentative:
		return // the socket may be an earlier user of the port
	}
	f.census, f.confirmed = l.census, true

	switch to := f.stageNow(); {
	case to == active && f.stage == idle:
		l.move(now, f, idle)
	case to != f.stage:
		l.move(now, f, to)
	default:
		l.recount(f, f.shareAt(to))
	}
}
