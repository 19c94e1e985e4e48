package subnet

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

// staleEvery spaces the queries that one port's packets can cause.
const staleEvery = 500 * time.Millisecond

// paths is a member's way to the ports of its peers.
type paths struct {
	sa        *sa.Client
	partition verbs.PKey
	sl        verbs.Optional
	team      *worker.Team
	notify    func(now time.Time, p *neigh.Peer, router verbs.LID)
	byGID     map[verbs.GID]*ibPath
}

// ibPath is what is known of one port.
type ibPath struct {
	peers   []*neigh.Peer
	path    verbs.Path // as it was last looked up
	staleAt time.Time  // no packet makes it stale before this
}

func newPaths(client *sa.Client, c MemberConfig) *paths {
	ps := &paths{sa: client, partition: c.Partition.Full(), team: c.Team, notify: c.PathChanged, byGID: map[verbs.GID]*ibPath{}}
	c.Peers.Observe(ps)
	return ps
}

func (ps *paths) Learned(p *neigh.Peer, first bool) {
	gid := p.Address.GID
	if ps.byGID[gid] == nil {
		ps.byGID[gid] = &ibPath{}
	}
	if first {
		ps.byGID[gid].peers = append(ps.byGID[gid].peers, p)
	}
}

func (ps *paths) Forgotten(p *neigh.Peer) {
	port := ps.byGID[p.Address.GID]
	if port == nil {
		return
	}
	port.peers = slices.DeleteFunc(port.peers, func(other *neigh.Peer) bool { return other == p })
	if len(port.peers) == 0 {
		delete(ps.byGID, p.Address.GID)
	}
}

// locate notes the LID that the peer sends from, or 0 for none.
func locate(p *neigh.Peer, lid verbs.LID) {
	if p.LID != lid {
		p.LID = lid
		p.Publish()
	}
}

func (ps *paths) Route(now time.Time, p *neigh.Peer, router verbs.LID) (Path, error) {
	found, err := ps.sa.Path(now, sa.PathKey{DGID: p.Address.GID, PKey: ps.partition, DLID: router, SL: ps.sl})
	if errors.Is(err, sa.ErrPending) {
		return Path{}, err
	}
	if errors.Is(err, sa.ErrNoPath) && ps.sl.Given {
		return Path{}, fmt.Errorf("path query with --sl %d, which the subnet may not allow: %w", ps.sl.Value, err)
	}
	if err != nil {
		return Path{}, fmt.Errorf("path query: %w", err)
	}
	if port := ps.byGID[p.Address.GID]; router == 0 && (found.Path != port.path || p.LID == 0) {
		port.path = found.Path
		if !found.Global {
			locate(p, found.DLID)
		}
	}
	return Path{found.Path, min(found.PacketLife+1, verbs.MaxTimeout)}, nil
}

func (ps *paths) SetSL(now time.Time, sl verbs.Optional) {
	if sl == ps.sl {
		return
	}
	ps.sl = sl
	for gid := range ps.byGID {
		ps.changed(now, sa.PathKey{DGID: gid, PKey: ps.partition, SL: sl})
	}
}

func (ps *paths) answer(now time.Time, gid verbs.GID) {
	route := ud.Route{Refused: true, Why: drop.UnknownNeighbor}
	if port := ps.byGID[gid]; port != nil {
		for _, p := range port.peers {
			path, err := ps.Route(now, p, 0)
			route = routeOf(path.Path, err, drop.NoPath)
			if route.Refused {
				p.LastError, p.LastErrorAt = err.Error(), now
			}
		}
	}
	setRoute(ps.team, gid, route)
}

func routeOf(path verbs.Path, err error, why drop.Reason) ud.Route {
	return ud.Route{Path: path, Known: err == nil, Refused: err != nil && !errors.Is(err, sa.ErrPending), Why: why}
}

func setRoute(team *worker.Team, gid verbs.GID, r ud.Route) {
	team.Datagrams(func(now time.Time, _ *ud.Binding, rs *ud.Routes) { rs.Set(now, gid, r) })
}

func (ps *paths) Stale(now time.Time, p *neigh.Peer) {
	key := sa.PathKey{DGID: p.Address.GID, PKey: ps.partition, SL: ps.sl}
	ps.sa.Stale(now, key)
	ps.forgetRoute(key.DGID)
}

func (ps *paths) forgetRoute(gid verbs.GID) {
	ps.team.Datagrams(func(now time.Time, _ *ud.Binding, rs *ud.Routes) { rs.Forget(now, gid) })
}

// HeardAt asks for the path again if it leads elsewhere. It does not simply take
// the LID, since only the administrator knows the rest of a path.
func (ps *paths) HeardAt(now time.Time, p *neigh.Peer, lid verbs.LID) {
	port := ps.byGID[p.Address.GID]
	if port.path.Global {
		return // that is a router's
	}
	locate(p, lid)
	if port.path.DLID != 0 && port.path.DLID != lid && !now.Before(port.staleAt) {
		port.staleAt = now.Add(staleEvery)
		ps.Stale(now, p)
		ps.notify(now, p, 0)
	}
}

// changed acts on the answer to a query, or on the loss of a path.
func (ps *paths) changed(now time.Time, key sa.PathKey) {
	port := ps.byGID[key.DGID]
	if port == nil || key.PKey != ps.partition || key.SL != ps.sl {
		return
	}
	if key.DLID == 0 {
		ps.forgetRoute(key.DGID)
	}
	for _, p := range port.peers {
		ps.notify(now, p, key.DLID)
	}
}

// flush follows the loss of all paths. Each connection goes on unless its new path shows that it cannot.
func (ps *paths) flush(now time.Time) {
	for _, port := range ps.byGID {
		port.path = verbs.Path{}
		for _, p := range port.peers {
			locate(p, 0)
			ps.notify(now, p, 0)
		}
	}
}

func (ps *paths) LIDOf(p *neigh.Peer) verbs.LID { return ps.byGID[p.Address.GID].path.DLID }
