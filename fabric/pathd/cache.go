package pathd

import (
	"iter"
	"time"
	"unique"

	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	maxPorts = 1 << 16 // a subnet has 49,151 LIDs; the rest is room for ports that have left
	maxPaths = 1 << 21

	// pathLife bounds how long a change that shows at neither end of a path, such as
	// a new SL for one pair of ports, goes unnoticed.
	pathLife = 15 * time.Minute
	// absenceLife is how long a port that has left is watched for.
	absenceLife = 10 * time.Minute
)

// cache holds the subnet's ports, and the paths between them that hosts have asked for.
type cache struct {
	ports    map[verbs.GID]*port
	maxPaths int
	clock    int64 // Unix time of the last sweep, which is fine enough to age paths by
}

type port struct {
	gid  verbs.GID
	lid  verbs.LID // 0 while it is absent
	view shape     // of the path from the server to it
	seen time.Time
	// changed holds from a change to its notice. Meanwhile no path of the port is cached.
	changed bool

	paths        map[destination]path
	misses       int // since the last sweep
	subscription *subscription
	reporting    bool // a notice for it is queued or on its way
}

type destination struct {
	port *port
	pkey verbs.PKey
}

type path struct {
	shape  shape
	stored int64
}

// shape is a path record without its ends. A subnet has few, so they are shared.
type shape = unique.Handle[samad.PathRecord]

func shapeOf(r samad.PathRecord) shape {
	r.SGID, r.DGID, r.SLID, r.DLID, r.PKey = verbs.GID{}, verbs.GID{}, 0, 0, 0
	return unique.Make(r)
}

func (p *port) record(to destination, s shape) samad.PathRecord {
	r := s.Value()
	r.SGID, r.DGID, r.SLID, r.DLID, r.PKey = p.gid, to.port.gid, p.lid, to.port.lid, to.pkey
	return r
}

// at returns the port with a GID, if it is known to have that LID.
func (c *cache) at(gid verbs.GID, lid verbs.LID) *port {
	if p := c.ports[gid]; p != nil && p.lid == lid {
		return p
	}
	return nil
}

func (c *cache) lookup(q question) (samad.PathRecord, bool) {
	from, to := c.ports[q.source], destination{c.ports[q.dest], q.pkey}
	if from == nil || to.port == nil || from.changed || to.port.changed {
		return samad.PathRecord{}, false
	}
	found, ok := from.paths[to]
	if !ok {
		return samad.PathRecord{}, false
	}
	return from.record(to, found.shape), true
}

func (c *cache) pathsFrom(source verbs.GID) iter.Seq[samad.PathRecord] {
	return func(yield func(samad.PathRecord) bool) {
		from := c.ports[source]
		if from == nil || from.changed {
			return
		}
		for to, found := range from.paths {
			if !to.port.changed && !yield(from.record(to, found.shape)) {
				return
			}
		}
	}
}

// store keeps a record of the SA's, and the way back if the SA calls it reversible.
func (s *Server) store(r samad.PathRecord) {
	from, to := s.at(r.SGID, r.SLID), s.at(r.DGID, r.DLID)
	if from == nil || to == nil || from.changed || to.changed {
		return
	}
	found := path{shapeOf(r), s.clock}
	s.put(from, destination{to, r.PKey.Full()}, found)
	if r.Reversible {
		s.put(to, destination{from, r.PKey.Full()}, found)
	}
}

func (s *Server) put(from *port, to destination, found path) {
	if _, known := from.paths[to]; !known {
		if s.stats.Paths == s.maxPaths {
			return
		}
		s.stats.Paths++
	}
	if from.paths == nil {
		from.paths = map[destination]path{}
	}
	from.paths[to] = found
}

func (s *Server) forget(q question) {
	if from := s.ports[q.source]; from != nil {
		s.stats.Paths -= len(from.paths)
		delete(from.paths, destination{s.ports[q.dest], q.pkey})
		s.stats.Paths += len(from.paths)
	}
}

// purge drops the paths that are old, or have an end that has changed.
func (s *Server) purge() {
	for _, from := range s.ports {
		for to, found := range from.paths {
			if from.changed || to.port.changed || s.clock-found.stored >= int64(pathLife/time.Second) {
				delete(from.paths, to)
				s.stats.Paths--
			}
		}
		if len(from.paths) == 0 {
			from.paths = nil // a map never shrinks
		}
	}
}

// age lets go of old paths, lapsed subscriptions, and ports that have left for good.
func (s *Server) age(now time.Time) {
	s.clock = now.Unix()
	s.purge()
	for gid, p := range s.ports {
		p.misses = 0
		if p.subscription != nil && due(now, p.subscription.expires) {
			s.unsubscribe(p)
		}
		if p.lid == 0 && !p.changed && now.Sub(p.seen) >= absenceLife {
			delete(s.ports, gid)
		}
	}
}
