package conn

import (
	"cmp"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/pathmtu"
	"github.com/ipoibd/ipoibd/verbs"
)

// limitedPath returns c's path with no more than the MTU that it is known to carry, and notes that limit.
func (c *conn) limitedPath() verbs.Path {
	path := c.path
	if found := c.peer.PathMTU; found != 0 && found < path.MTU {
		path.MTU, c.limit = found, found
	}
	return path
}

// wantedMTU is what c would propose on a path that carries everything.
func (c *conn) wantedMTU() verbs.MTU {
	return min(c.path.MTU, cmp.Or(c.peer.service.tuning.PathMTU, c.path.MTU))
}

// checkPath has the path of a connection that is in use probed, if that may allow a larger MTU or name the cause of a veto.
func (c *conn) checkPath(now time.Time) {
	if p := c.peer; max(c.terms.Params.Path.MTU, p.PathMTU) < c.wantedMTU() {
		p.service.config.Paths.Check(now, p.Peer, pathmtu.ForConnection)
	}
}

// misfits reports whether c's path is now known to carry less than c uses, or more than c was limited to.
func (c *conn) misfits() bool {
	carried := min(cmp.Or(c.peer.PathMTU, c.path.MTU), c.wantedMTU())
	return c.terms.Params.Path.MTU > carried || c.limit != 0 && c.limit < carried
}

// PathMTUChanged replaces the connections that no longer suit the path to a peer.
func (s *Service) PathMTUChanged(known *neigh.Peer) {
	for _, c := range s.peers[known].conns() {
		if c.ready && c.misfits() {
			c.qp.Retire()
		}
	}
}
