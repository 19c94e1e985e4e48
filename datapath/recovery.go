package datapath

import (
	"cmp"
	"log/slog"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/acktimer"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// After a failure the first dial is at once, and later ones wait from
	// leastRedial, doubling, to mostRedial. That is short because packets wait too.
	leastRedial = 8 * time.Millisecond
	mostRedial  = 250 * time.Millisecond
	// A peer that refuses gets datagrams, and is asked again after a wait that
	// doubles between these.
	leastRefusal = time.Second
	mostRefusal  = 5 * time.Minute
)

// recovery is what is known of a peer's connections from one to the next.
type recovery struct {
	failures     int // since a message last got through
	dialAt       time.Time
	datagramOnly bool      // it takes no connection, for now
	marked       bool      // it has shown itself to be an ipoibd
	brokenAt     time.Time // when the last connection failed, until it is replaced
	lastError    string
	lastErrorAt  time.Time
	narrows      narrows
	ackTimer     acktimer.Path
}

// ackTimeout is the one that the interface's connections start with.
func (i *Interface) ackTimeout() verbs.Timeout {
	return cmp.Or(i.config.AckTimeout, min(i.port.info.AckTimeout, acktimer.Initial))
}

// ackTimeout is the one that the path to the peer has shown that it needs. One that
// was asked for stands, and the embedded engine follows the round trip by itself.
func (p *peer) ackTimeout(now time.Time) verbs.Timeout {
	i := p.ifc
	if i.config.AckTimeout != 0 || i.port.info.Provider == verbs.Soft {
		return i.ackTimeout()
	}
	return max(i.ackTimeout(), p.ackTimer.Needs(now, p.roundTrip))
}

func (c *conn) endpoint() acktimer.Endpoint {
	return acktimer.Endpoint{GUID: c.guid, DLID: c.params.Path.DLID, SLID: c.params.Path.SLID}
}

func backoff(failures int, least, most time.Duration) time.Duration {
	return min(least<<min(failures, 20), most)
}

func (r *recovery) broke(now time.Time) {
	if r.brokenAt.IsZero() {
		r.brokenAt = now
	}
}

// retryLater follows a failure that a new connection may well cure.
func (p *peer) retryLater(now time.Time, why string) {
	p.dialAt = now
	if p.failures > 0 {
		p.dialAt = now.Add(backoff(p.failures-1, leastRedial, mostRedial))
	}
	p.failed(now, "connection failed", why)
}

// fallBack follows a failure that says that no connection is to be had for now.
func (p *peer) fallBack(now time.Time, why string, least time.Duration) {
	if !p.datagramOnly {
		p.datagramOnly, p.failures = true, 0
	}
	p.dialAt = now.Add(backoff(p.failures, least, mostRefusal))
	if !p.mayUseSRQ() {
		p.ifc.srq.ForgetPeer(p.id)
	}
	p.failed(now, "no connection, so using datagrams", why)
}

func (p *peer) failed(now time.Time, text, why string) {
	if p.failures == 0 || why != p.lastError {
		p.log(now, slog.LevelWarn, text, slog.String("reason", why))
	}
	p.failures++
	p.lastError, p.lastErrorAt = why, now
	if p.queued() > 0 {
		p.pump(now)
	}
}
