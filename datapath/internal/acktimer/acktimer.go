// Package acktimer chooses the local ACK timeout of a card's connections to one peer.
//
// A lost packet stalls a connection for that long, and a subnet manager's packet life
// is a bound for the worst fabric: OpenSM's makes 2.1 s. So the timeout starts low,
// and is lengthened on evidence. A card cannot change it on a live QP, and tells
// nothing of a resend, so the evidence is what completions show.
package acktimer

import (
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// Initial is the longest timeout that a path gets without evidence: 134 ms.
	Initial verbs.Timeout = 15
	// ceiling, 2.1 s, is the longest that any evidence brings, unless the path's record says more.
	ceiling verbs.Timeout = 19

	// slowRun is how many messages in a row must outlast the timeout. One or two may have met a loss or an RNR NAK.
	slowRun = 3
	// prompt is how soon after a failure the peer must answer, to show that it was there all along.
	prompt = time.Second
	// Calm is for how long all messages must do with far less for a lengthened timeout to end.
	Calm = 10 * time.Second
	// Hold is how long it lasts with no message to tell.
	Hold = 10 * time.Minute
)

// Endpoint tells one run of a peer, at one place, from another.
type Endpoint struct {
	GUID       verbs.GUID
	DLID, SLID verbs.LID
}

// Path is what has been seen of the way to a peer. The zero value has seen nothing.
type Path struct {
	needs verbs.Timeout
	until time.Time

	slow    int           // samples in a row that were above Initial
	fastest time.Duration // of those

	calmSince time.Time     // the first of the samples in a row that had no use for needs
	slowest   time.Duration // of those

	failed   Endpoint
	failedAt time.Time
	failedOn verbs.Timeout
}

// Needs returns the timeout that the evidence calls for, or 0. The round trip is the one in the path's record, or 0.
func (p *Path) Needs(now time.Time, roundTrip verbs.Timeout) verbs.Timeout {
	if p.needs == 0 || !now.Before(p.until) {
		return 0
	}
	return min(p.needs, max(ceiling, roundTrip))
}

// Sample takes how long a message took that had no other to wait behind, on a QP with that timeout.
func (p *Path) Sample(now time.Time, took time.Duration, timeout verbs.Timeout) {
	p.shorten(now, took)
	if took <= min(timeout, Initial).Duration() {
		p.slow = 0
		return
	}
	if p.slow == 0 || took < p.fastest {
		p.fastest = took
	}
	p.slow++
	if p.slow < slowRun {
		return
	}
	p.slow = 0
	p.lengthen(now, timeoutFor(p.fastest))
}

func timeoutFor(took time.Duration) verbs.Timeout {
	needs := verbs.Timeout(1)
	for needs < verbs.MaxTimeout && needs.Duration() < took+took/2 {
		needs++
	}
	return needs
}

func (p *Path) shorten(now time.Time, took time.Duration) {
	p.slowest = max(p.slowest, took)
	switch {
	case timeoutFor(took)+1 >= p.needs:
		p.calmSince = time.Time{}
	case p.calmSince.IsZero():
		p.calmSince, p.slowest = now, took
	case now.Sub(p.calmSince) >= Calm:
		p.needs, p.calmSince = timeoutFor(p.slowest), time.Time{}
	}
}

// Exceeded says that a connection with that timeout has run out of retries.
func (p *Path) Exceeded(now time.Time, to Endpoint, timeout verbs.Timeout) {
	p.failed, p.failedAt, p.failedOn = to, now, timeout
}

// Reconnected says that the peer has answered a request. If it had neither left, moved
// nor restarted, then the last connection failed for want of patience.
func (p *Path) Reconnected(now time.Time, to Endpoint) {
	if to == p.failed && now.Sub(p.failedAt) < prompt {
		p.lengthen(now, min(p.failedOn+1, verbs.MaxTimeout))
	}
	p.failedAt = time.Time{}
}

// lengthen does not let lesser evidence keep up a timeout that is far above it.
func (p *Path) lengthen(now time.Time, needs verbs.Timeout) {
	if !now.Before(p.until) {
		p.needs = 0
	}
	if needs+1 >= p.needs {
		p.needs, p.until, p.calmSince = max(p.needs, needs), now.Add(Hold), time.Time{}
	}
}
