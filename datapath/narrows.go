package datapath

import (
	"log/slog"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// The full path MTU is tried again after a wait that doubles between these. A try
// that fails holds the peer's traffic for as long as a QP takes to run out of retries.
const (
	leastNarrows = 10 * time.Minute
	mostNarrows  = 160 * time.Minute
)

// narrows is a hop on the way to a peer that drops packets of the port's MTU.
type narrows struct {
	mtu   verbs.MTU // what is taken to fit, or 0 if all does
	until time.Time
	tries int    // of the full size
	told  string // the last finding about the path that cost no connection
}

func (n *narrows) expire(now time.Time) {
	if n.mtu != 0 && !now.Before(n.until) {
		n.mtu = 0
		n.tries++
	}
}

func (n *narrows) limit(path verbs.Path) verbs.Path {
	if n.mtu != 0 {
		path.MTU = min(path.MTU, n.mtu)
	}
	return path
}

// datagramMTU is the interface's, less what the path to the peer is known not to carry.
func (p *peer) datagramMTU(now time.Time) int {
	if n := &p.narrows; n.mtu != 0 && now.Before(n.until) {
		return min(p.ifc.datagramMTU(), n.mtu.Bytes()-headerLen)
	}
	return p.ifc.datagramMTU()
}

// mayWiden reports whether the connection is to give way to one with the full path MTU, once it is empty.
func (c *conn) mayWiden(now time.Time) bool {
	n := &c.peer.narrows
	return n.mtu != 0 && !now.Before(n.until)
}

// heed acts on what the QP has found out. If that is why it failed, heed returns the reason.
func (c *conn) heed(now time.Time) (why string) {
	if c.adviser == nil {
		return ""
	}
	p, n := c.peer, &c.peer.narrows
	switch f := c.adviser.Advice(); {
	case f == nil:
	case f.PathMTU != 0:
		n.mtu, n.until, c.tooWide = f.PathMTU, now.Add(backoff(n.tries, leastNarrows, mostNarrows)), true
		return f.Text
	case f.Text != n.told:
		n.told, p.lastError, p.lastErrorAt = f.Text, f.Text, now
		p.log(now, slog.LevelWarn, "an offload has failed", slog.String("reason", f.Text))
	}
	return ""
}
