package pathd

import (
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// The components of a request for one path. NumPath may be given too, and is always 1.
const onePath = samad.PathSGID | samad.PathDGID | samad.PathPKey

// request is what it takes to answer a client, perhaps later.
type request struct {
	back      verbs.Path
	method    mad.Method
	attribute mad.Attribute
	tid       uint64
	source    verbs.GID
}

func (s *Server) serve(now time.Time, back verbs.Path, m samad.Message) {
	s.stats.Requests++
	r := request{back: back, method: m.Method, attribute: m.Attribute, tid: m.TID}
	reads := m.Method == mad.MethodGet || m.Method == mad.MethodGetTable
	switch {
	case !s.cfg.Key.opens(m.SMKey) && (m.SMKey != 0 || !reads):
		s.stats.Denied++
		s.refuse(r, samad.Denied)
	case m.Attribute == samad.AttrPath && (reads || m.Method == mad.MethodDelete):
		s.servePaths(now, r, m)
	case m.Attribute == samad.AttrInformInfo && m.Method == mad.MethodSet:
		s.serveSubscription(now, r, m)
	default:
		s.refuse(r, samad.BadAttribute)
	}
}

func (s *Server) servePaths(now time.Time, r request, m samad.Message) {
	want, err := samad.ParsePath(m.Data)
	r.source = want.SGID
	switch mask := m.Mask &^ samad.PathNumPath; {
	case err != nil:
		s.refuse(r, samad.InvalidRequest)
	case m.Method == mad.MethodGetTable && mask == samad.PathSGID:
		s.serveTable(now, r)
	case m.Method == mad.MethodGetTable || mask != onePath:
		s.refuse(r, samad.InvalidRequest)
	case !sameSubnet(want.SGID, s.self.GID) || !sameSubnet(want.DGID, s.self.GID):
		s.refuse(r, samad.InvalidGID)
	default:
		q := question{want.SGID, want.DGID, want.PKey.Full()}
		if m.Method == mad.MethodDelete {
			s.forget(q)
		}
		if s.answerFromCache(r, q) {
			s.stats.Hits++
		} else {
			s.miss(now, r, q)
		}
	}
}

func (s *Server) answerFromCache(r request, q question) bool {
	record, ok := s.lookup(q)
	if ok {
		s.answer(r, record)
	}
	return ok
}

// miss waits for a query that may bring the path too, if there is one, before it asks.
func (s *Server) miss(now time.Time, r request, q question) {
	if p := s.ports[q.dest]; p != nil && p.lid == 0 {
		s.refuse(r, samad.NoRecords)
		return
	}
	other, row := q.reverse(), q.row()
	inRow := s.asking(row) || s.fetchRow(now, row)
	if inRow {
		other = row
	}
	if !s.asking(other) {
		s.fetch(now, r, q)
		return
	}
	s.ask(now, other, func(now time.Time, _ result) {
		if !s.answerFromCache(r, q) {
			s.fetch(now, r, q)
		}
	})
}

// fetch asks the SA for a path. It is passed on only if both its ends are watched
// at those LIDs, since nothing else would ever report it stale.
func (s *Server) fetch(now time.Time, r request, q question) {
	s.ask(now, q, func(now time.Time, got result) {
		if got.status != samad.OK {
			s.refuse(r, got.status)
			return
		}
		record := got.paths[0]
		s.confirm(now, q.source, record.SLID, func(now time.Time) {
			s.confirm(now, q.dest, record.DLID, func(time.Time) {
				if s.at(q.source, record.SLID) == nil || s.at(q.dest, record.DLID) == nil {
					s.refuse(r, samad.Busy)
					return
				}
				s.store(record)
				s.answer(r, record)
			})
		})
	})
}

// fetchRow counts a miss. For a host with many peers it asks for all its paths in one table.
func (s *Server) fetchRow(now time.Time, row question) bool {
	const minMisses, recordsPerQuery = 64, 32
	p := s.ports[row.source]
	if p == nil {
		return false
	}
	p.misses++
	if p.misses < max(minMisses, len(s.ports)/recordsPerQuery) || s.noTables || s.stats.Paths+2*len(s.ports) > s.maxPaths {
		return false
	}
	p.misses = 0
	s.ask(now, row, func(_ time.Time, got result) {
		for _, record := range got.paths {
			s.store(record)
		}
	})
	return true
}

func (s *Server) serveTable(now time.Time, r request) {
	m := s.response(r, samad.OK)
	m.Stride = samad.PathLen
	for record := range s.pathsFrom(r.source) {
		m.Data = record.Append(m.Data)
		if len(m.Data) == maxTable*samad.PathLen {
			break
		}
	}
	if s.tables.Send(now, r.back, m.Bytes()) != nil {
		s.refuse(r, samad.Busy)
	}
}

// serveSubscription takes a port's word only for itself, and the SA's for its LID.
func (s *Server) serveSubscription(now time.Time, r request, m samad.Message) {
	info, err := samad.ParseInform(m.Data)
	if err != nil || !info.Generic || info.Trap != samad.TrapUnPath {
		s.refuse(r, samad.InvalidRequest)
		return
	}
	if info.GID.IsMulticast() || !sameSubnet(info.GID, s.self.GID) {
		s.refuse(r, samad.InvalidGID)
		return
	}
	r.source = info.GID
	s.confirm(now, info.GID, r.back.DLID, func(now time.Time) {
		switch p := s.at(info.GID, r.back.DLID); {
		case p == nil:
			s.refuse(r, samad.InvalidGID)
			return
		case info.Subscribe:
			s.subscribe(now, p, r.back)
		default:
			s.unsubscribe(p)
		}
		s.answer(r, info)
	})
}

// response never holds the key.
func (s *Server) response(r request, status samad.Status) pathmad.Message {
	m := pathmad.Message{Message: samad.Message{Method: r.method.Response(), Status: status, TID: r.tid, Attribute: r.attribute}}
	if p := s.ports[r.source]; p != nil && p.subscription != nil {
		m.Token = p.subscription.token
	}
	return m
}

func (s *Server) answer(r request, record samad.Record) {
	m := s.response(r, samad.OK)
	m.Data = record.Append(nil)
	s.out.send(r.back, m.MAD())
}

func (s *Server) refuse(r request, status samad.Status) {
	if status == noAnswer {
		status = samad.Busy
	}
	s.out.send(r.back, s.response(r, status).MAD())
}
