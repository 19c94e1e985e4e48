package srq

import "time"

// MaxFlight is the most that is worth declaring: no TCP window is as large.
const MaxFlight = maxWindow

// Declare takes a peer's word that none of its flows will have more than flight
// bytes unacknowledged, or with 0 takes it back. Only the Flight policy listens.
// If Declare returns false buffers are still being allocated, and the caller
// should not let the peer send while [Queue.Growing] is true.
func (q *Queue) Declare(now time.Time, peer Peer, flight int) (ready bool) {
	if q.cfg.Policy != Flight {
		return true
	}
	q.ledger.declare(peer, int32(min(flight, MaxFlight)))
	q.fill(now)
	return !q.Growing()
}

func (l *ledger) declare(peer Peer, flight int32) {
	if l.declared[peer] == flight {
		return
	}
	l.declared[peer] = flight
	for f := l.peers[peer]; f != nil; f = f.nextPeer {
		f.declared = flight
		l.recount(f, f.shareAt(f.stage))
	}
}

// flight returns how much of the host's data is unacknowledged, up to the end of
// s. For a flow that the ledger has no room for, it could be any amount.
func (f *flow) flight(s *segment) int {
	switch {
	case s.length == 0 || s.has(flagRST):
		return 0
	case f != nil:
		return max(int(int32(s.seq+seq(s.length)-f.una)), 0)
	case s.has(flagACK) && !s.has(flagFIN):
		return MaxFlight
	}
	return s.length
}
