package datapath

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

// doubtEvery spaces the queries that one peer's packets can cause.
const doubtEvery = 500 * time.Millisecond

// whereabouts is what InfiniBand adds to a peer.
type whereabouts struct {
	lid      verbs.LID // its key in Interface.senders
	unrouted []message // datagrams that wait for the path
	doubtAt  time.Time // no packet casts doubt on the path before this
	// roundTrip is twice the path's packet life.
	roundTrip verbs.Timeout
}

// sender is all that a datagram without a GRH tells of where it came from.
type sender struct {
	lid verbs.LID
	qpn verbs.QPN
}

func (p *peer) pathKey() sa.PathKey {
	return sa.PathKey{DGID: p.address.GID, PKey: p.ifc.config.PKey.Full()}
}

// locate notes the LID that the peer sends from, or 0 for none.
func (p *peer) locate(lid verbs.LID) {
	senders := p.ifc.senders
	if old := (sender{p.lid, p.address.QPN}); senders[old] == p {
		delete(senders, old)
	}
	if p.lid = lid; lid != 0 {
		senders[sender{lid, p.address.QPN}] = p
	}
}

func (ib *infiniBand) add(p *peer) { ib.byGID[p.address.GID] = append(ib.byGID[p.address.GID], p) }

func (ib *infiniBand) remove(p *peer) {
	p.locate(0)
	gid := p.address.GID
	if ib.byGID[gid] = slices.DeleteFunc(ib.byGID[gid], func(other *peer) bool { return other == p }); len(ib.byGID[gid]) == 0 {
		delete(ib.byGID, gid)
	}
}

// lookUp brings the peer's path up to date from the cache.
func (ib *infiniBand) lookUp(now time.Time, p *peer) error {
	found, err := ib.sa.Path(now, p.pathKey())
	if err != nil {
		return err
	}
	p.roundTrip = min(found.PacketLife+1, verbs.MaxTimeout)
	if found.Path != p.path {
		if p.path = found.Path; !p.path.Global {
			p.locate(p.path.DLID)
		}
	}
	return nil
}

func (ib *infiniBand) unicast(now time.Time, to *peer, m message) {
	i := to.ifc
	switch err := ib.lookUp(now, to); {
	case errors.Is(err, sa.ErrPending), err == nil && len(to.unrouted) > 0:
		to.unrouted = ib.hold(i, to.unrouted, m)
	case err != nil:
		to.lastError, to.lastErrorAt = noPath(err).Error(), now
		i.discard(m, drop.NoPath)
	default:
		i.ud.send(now, m, to.path, to.address.QPN, i.qkey)
	}
}

func noPath(err error) error { return fmt.Errorf("path query: %w", err) }

func (ib *infiniBand) route(now time.Time, p *peer) bool {
	if p.ifc.stage != serving {
		return false
	}
	err := ib.lookUp(now, p)
	if err != nil && !errors.Is(err, sa.ErrPending) {
		p.lastError, p.lastErrorAt, p.dialAt = noPath(err).Error(), now, now.Add(mostRedial)
	}
	return err == nil
}

func (ib *infiniBand) doubt(now time.Time, p *peer) { ib.sa.Stale(now, p.pathKey()) }

// heardAt asks for the path again if it leads elsewhere. It does not simply take
// the LID, since only the administrator knows the rest of a path.
func (ib *infiniBand) heardAt(now time.Time, p *peer, lid verbs.LID) {
	if p.path.Global {
		return // that is a router's
	}
	p.locate(lid)
	if p.path.DLID != 0 && p.path.DLID != lid && !now.Before(p.doubtAt) {
		p.doubtAt = now.Add(doubtEvery)
		ib.doubt(now, p)
		ib.pathChanged(now, p, p.pathKey())
	}
}

// pathChanged acts on the answer to a query, or on the loss of a path.
func (ib *infiniBand) pathChanged(now time.Time, p *peer, key sa.PathKey) {
	if key.DLID != 0 {
		for _, c := range append(slices.Clone(p.in), p.out) {
			if c != nil && c.settled != nil {
				ib.settle(now, c, c.settled)
			}
		}
		return
	}
	unrouted := p.unrouted
	p.unrouted = nil
	ib.release(now, p.ifc, unrouted, func(m message) { ib.unicast(now, p, m) })
	if c := p.out; c != nil && ib.lookUp(now, p) == nil && (c.dialled.DLID != p.path.DLID || c.dialled.SLID != p.path.SLID) {
		p.failures = 0
		c.fail(now, "a LID has changed")
		if c.dialled.SLID != p.path.SLID {
			p.dial(now) // the request shows the peer our new LID, long before its retries would run out
		}
	} else if p.queued() > 0 {
		p.pump(now)
	}
}

// flush follows the loss of all paths. Each connection goes on unless its new path shows that it cannot.
func (ib *infiniBand) flush(now time.Time) {
	ib.port.handles.flush()
	for _, m := range ib.members {
		for _, p := range m.ifc.peers.byID {
			if p != nil && p.resolved() {
				p.path = verbs.Path{}
				p.locate(0)
				ib.pathChanged(now, p, p.pathKey())
			}
		}
	}
}

// settle has work only beyond a router. The LID that the router sent from is the
// one that its RC packets will pass the card's check with, so the path must be to that.
func (ib *infiniBand) settle(now time.Time, c *conn, done func(time.Time, error)) {
	path := &c.params.Path
	if !path.Global || path.DLID == c.dialled.DLID {
		done(now, nil)
		return
	}
	key := c.peer.pathKey()
	key.DLID = path.DLID
	found, err := ib.sa.Path(now, key)
	c.settled = nil
	switch {
	case errors.Is(err, sa.ErrPending):
		c.settled = done
	case err != nil:
		done(now, fmt.Errorf("by the router at LID %d: %w", key.DLID, noPath(err)))
	case found.MTU < path.MTU:
		done(now, fmt.Errorf("the path by the router at LID %d has MTU %v, not %v: set --path-mtu on both hosts", key.DLID, found.MTU, path.MTU))
	default:
		found.MTU, found.PKey = path.MTU, path.PKey
		*path = found.Path
		done(now, nil)
	}
}
