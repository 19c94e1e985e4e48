package datapath

import (
	"log/slog"
	"time"

	"github.com/ipoibd/ipoibd/srq"
)

// flight returns what the next request to the peer declares: the most bytes that
// one TCP flow will have unacknowledged on the connection, or 0 for no bound.
func (p *peer) flight() int {
	if flight := int64(p.ifc.config.Flight) << p.doublings; flight < srq.MaxFlight {
		return int(flight)
	}
	return 0
}

// outgrown gives up a connection whose declaration the next packet would break,
// for one that declares enough. What was sent completes first, so nothing is lost.
func (c *conn) outgrown(now time.Time, need int) {
	p := c.peer
	for p.flight() != 0 && p.flight() < need {
		p.doublings++
	}
	if c.sending.Len() == 0 {
		p.log(now, slog.LevelInfo, "a TCP flow has more in flight than was declared, so connecting anew",
			slog.Int("declared", c.flight), slog.Int("declaring", p.flight()))
		c.close(now)
	}
}

// declare tells the SRQ the loosest declaration among the peer's connections, and
// reports whether the buffers for it are posted. The last one stands while there
// is no connection, since the peer cannot send until the next is answered.
func (p *peer) declare(now time.Time) (ready bool) {
	most := 0
	for _, c := range p.in {
		if c.flight == 0 {
			most = 0
			break
		}
		most = max(most, c.flight)
	}
	return p.ifc.srq.Declare(now, p.id, most)
}
