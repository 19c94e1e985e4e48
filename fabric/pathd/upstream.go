package pathd

import (
	"errors"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/internal/rmpp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	queryWindow = 64      // queries that the SA has at one time
	maxWaiters  = 1 << 15 // requests that wait for one
	queryWait   = time.Second
	// tableWait, between segments, outlasts the 2 s after which Linux repeats one.
	tableWait = 3 * time.Second
	saDataAt  = 56
)

// question is a query for a path, or with no dest for all the paths from a source.
type question struct {
	source, dest verbs.GID
	pkey         verbs.PKey
}

func (q question) reverse() question { return question{q.dest, q.source, q.pkey} }
func (q question) row() question     { return question{source: q.source, pkey: q.pkey} }
func (q question) isRow() bool       { return q.dest == verbs.GID{} }

// result has one path if the status is OK, or any number for a row.
type result struct {
	status samad.Status
	paths  []samad.PathRecord
}

// upstream asks the SA each question once, however many wait for the answer.
type upstream struct {
	fromSA    *rmpp.Endpoint[verbs.LID]
	waiters   map[question][]func(time.Time, result)
	backlog   ring.Ring[question]
	waiting   int
	inFlight  int
	saAnswers bool
}

func newUpstream() upstream {
	const largest = saDataAt + maxPorts*samad.PathLen
	return upstream{
		fromSA:  rmpp.New[verbs.LID](rmpp.Limits{Message: largest, Transfers: queryWindow, Bytes: 8 * largest}),
		waiters: map[question][]func(time.Time, result){},
	}
}

func (u *upstream) asking(q question) bool { return u.waiters[q] != nil }

// ask calls done once, and at once if the SA is silent or too many wait.
func (s *Server) ask(now time.Time, q question, done func(time.Time, result)) {
	if !s.saAnswers || s.waiting == maxWaiters {
		done(now, result{status: samad.Busy})
		return
	}
	if !s.asking(q) {
		s.backlog.Push(q)
	}
	s.waiters[q] = append(s.waiters[q], done)
	s.waiting++
	s.askNext(now)
}

func (s *Server) askNext(now time.Time) {
	for s.inFlight < queryWindow && s.backlog.Len() > 0 {
		q := s.backlog.Pop()
		if !s.saAnswers {
			s.answerWaiters(now, q, result{status: samad.Busy})
			continue
		}
		record := samad.PathRecord{SGID: q.source, DGID: q.dest, PKey: q.pkey, NumPath: 1}
		m := samad.Request(mad.MethodGet, onePath|samad.PathNumPath, record)
		if q.isRow() {
			m.Method, m.Mask = mad.MethodGetTable, m.Mask&^samad.PathDGID
		}
		s.inFlight++
		s.callSA(now, m, func(now time.Time, m pathmad.Message) {
			s.inFlight--
			s.answerWaiters(now, q, q.read(m.Message))
			s.askNext(now)
		})
	}
}

func (s *Server) answerWaiters(now time.Time, q question, got result) {
	waiters := s.waiters[q]
	delete(s.waiters, q)
	s.waiting -= len(waiters)
	for _, done := range waiters {
		done(now, got)
	}
}

// read keeps those records of a response that answer q.
func (q question) read(m samad.Message) result {
	if m.Status != samad.OK {
		return result{status: m.Status}
	}
	if !q.isRow() {
		m.Stride, m.Data = samad.PathLen, m.Data[:min(len(m.Data), samad.PathLen)]
	}
	paths, _ := pathmad.Paths(m)
	paths = slices.DeleteFunc(paths, func(r samad.PathRecord) bool {
		return r.SGID != q.source || !q.isRow() && r.DGID != q.dest || r.PKey.Full() != q.pkey || !r.SLID.IsUnicast() || !r.DLID.IsUnicast()
	})
	if len(paths) == 0 { // even a row has the path from a port to itself
		return result{status: samad.NoResources}
	}
	return result{paths: paths}
}

func (s *Server) toSA() verbs.Path {
	return verbs.Path{DLID: s.self.SMLID, SLID: s.self.LID, SL: s.self.SMSL, PKey: verbs.DefaultPKey}
}

func (s *Server) callSA(now time.Time, m samad.Message, done answered) {
	s.stats.Queries++
	s.calls.start(&m, s.self.SMLID, now.Add(queryWait), done)
	s.out.send(s.toSA(), m.MAD())
}

func (s *Server) receiveSA(now time.Time, from verbs.Source, b []byte) error {
	h := pathmad.Header(b)
	if h.Method == mad.MethodReport {
		return s.receiveTrap(now, from, b)
	}
	c := s.calls.find(from.LID, h)
	if c == nil || c.method == mad.MethodReport {
		if from.LID == s.self.SMLID && h.Method == mad.MethodGetTable.Response() && rmpp.Active(b) {
			_, err := s.fromSA.Receive(now, from.LID, b) // our last ACK may have been lost
			return err
		}
		return ErrStray
	}
	m, err := samad.Parse(b)
	if err != nil {
		return ErrMalformed
	}
	if c.method == mad.MethodGetTable && rmpp.Active(b) {
		whole, err := s.fromSA.Receive(now, from.LID, b)
		switch {
		case whole != nil:
			m.Data = whole[saDataAt:]
		case err == nil:
			s.calls.timers.Set(&c.timer, now.Add(tableWait))
			return nil
		case errors.Is(err, rmpp.ErrStray):
			return ErrStray
		default:
			m.Status = samad.NoResources
		}
	} else if c.method == mad.MethodGetTable && m.Status == samad.OK {
		m.Status = samad.NoResources // without RMPP, nothing shows that a table is whole
	}
	s.calls.finish(now, c, pathmad.Message{Message: m})
	return nil
}
