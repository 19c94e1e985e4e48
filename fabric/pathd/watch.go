package pathd

import (
	"cmp"
	"encoding/binary"
	"maps"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	beatPeriod                   = 500 * time.Millisecond
	firstSweepPause, sweepPeriod = time.Second, 30 * time.Second
	// lookPause lets traps gather, and keeps one look from following hard on another.
	lookPause = 100 * time.Millisecond
	// maxSuspects is how many ports are asked after one by one. For more, one table is cheaper.
	maxSuspects = 32
	probeWindow = 16
)

// watch finds out what has changed. No SM says so, so it compares the SA's paths
// from the server to each port with what they were: all of them in a sweep, or
// those of the ports that traps have named.
type watch struct {
	beatAt   time.Time
	answered time.Time // when the latest beat that got an answer was sent
	manager  smInfo

	sweepAt    time.Time
	sweepPause time.Duration // doubles up to sweepPeriod
	suspects   map[verbs.GID]bool
	probeAt    time.Time
	looking    bool
	swept      bool
	noTables   bool // the last sweep had to do without
}

// smInfo is what an SMInfoRecord says of the SM at a LID.
type smInfo struct {
	lid      verbs.LID
	guid     verbs.GUID
	activity uint32
}

const (
	smInfoLen            = 28
	smInfoLID samad.Mask = 1
)

func (smInfo) Attribute() mad.Attribute { return 0x18 }

func (i smInfo) Append(b []byte) []byte {
	return append(binary.BigEndian.AppendUint16(b, uint16(i.lid)), make([]byte, smInfoLen-2)...)
}

func (s *Server) restartWatch(now time.Time) {
	s.saAnswers, s.beatAt = false, time.Time{}
	if s.self.Active && s.self.LID.IsUnicast() && s.self.SMLID.IsUnicast() {
		s.beatAt = now
	}
}

func (s *Server) lookDeadline() time.Time {
	if s.looking || !s.saAnswers {
		return time.Time{}
	}
	return timer.Earliest(s.sweepAt, s.probeAt)
}

func (s *Server) tickWatch(now time.Time) {
	if due(now, s.beatAt) {
		s.beat(now)
	}
	if !due(now, s.lookDeadline()) {
		return
	}
	suspects := slices.Collect(maps.Keys(s.suspects))
	clear(s.suspects)
	s.looking, s.probeAt = true, time.Time{}
	if due(now, s.sweepAt) {
		s.sweep(now, suspects)
	} else {
		s.probeAll(now, suspects)
	}
}

// beat notices a new SM, and the same one started anew: by its silence, or else by
// a fall in its count of activity.
func (s *Server) beat(sent time.Time) {
	s.beatAt = sent.Add(beatPeriod)
	s.callSA(sent, samad.Request(mad.MethodGet, smInfoLID, smInfo{lid: s.self.SMLID}), func(now time.Time, m pathmad.Message) {
		if m.Status == noAnswer {
			s.saAnswers = s.saAnswers && s.answered.After(sent)
			return
		}
		if sent.Before(s.answered) {
			return
		}
		old, missed := s.manager, !s.saAnswers || sent.Sub(s.answered) >= 2*beatPeriod
		s.saAnswers, s.answered = true, sent
		if m.Status == samad.OK && len(m.Data) >= smInfoLen-4 {
			s.manager = smInfo{guid: verbs.GUID(binary.BigEndian.Uint64(m.Data[4:])), activity: binary.BigEndian.Uint32(m.Data[20:])}
		}
		replaced := old.guid != 0 && old.guid != s.manager.guid
		if replaced { // its routes and its policy may differ for any pair of ports
			for _, p := range s.ports {
				s.noteChange(now, p, p.lid)
			}
		}
		if missed || replaced || s.manager.activity < old.activity {
			// While the count is still low, another restart need not lower it.
			s.sweepAt, s.sweepPause = now, firstSweepPause
		}
	})
}

func (s *Server) subscribeToSA(now time.Time, on bool) {
	if !s.cfg.Notices {
		return
	}
	for _, trap := range []samad.Trap{samad.TrapInService, samad.TrapOutOfService} {
		// If this is lost, the next sweep makes up for it.
		s.callSA(now, samad.Request(mad.MethodSet, 0, samad.Subscription(trap, on)), func(time.Time, pathmad.Message) {})
	}
}

func (s *Server) receiveTrap(now time.Time, from verbs.Source, b []byte) error {
	if from.LID != s.self.SMLID {
		return ErrStray
	}
	m, err := samad.Parse(b)
	if err != nil {
		return ErrMalformed
	}
	n, err := samad.ParseNotice(m.Data)
	if err != nil || m.Attribute != samad.AttrNotice {
		return ErrMalformed
	}
	m.Method = m.Method.Response()
	s.out.send(s.toSA(), m.MAD())
	switch {
	case !n.Generic || n.Trap != samad.TrapInService && n.Trap != samad.TrapOutOfService:
	case len(s.suspects) == maxSuspects:
		s.sweepAt = timer.Earliest(s.sweepAt, s.probeAt)
	case sameSubnet(n.Subject(), s.self.GID):
		s.suspects[n.Subject()] = true
		s.probeAt = timer.Earliest(s.probeAt, now.Add(lookPause))
	}
	return nil
}

// sweep reads every port from one table. If the SA cannot give that, it asks after
// each port that it knows of.
func (s *Server) sweep(start time.Time, suspects []verbs.GID) {
	s.sweepAt, s.sweepPause = start.Add(s.sweepPause), min(2*s.sweepPause, sweepPeriod)
	s.age(start)
	s.subscribeToSA(start, true)
	s.ask(start, question{source: s.self.GID, pkey: verbs.DefaultPKey}, func(now time.Time, got result) {
		s.noTables = got.status != samad.OK
		if s.noTables {
			s.probeAll(now, slices.AppendSeq(suspects, maps.Keys(s.ports)))
			return
		}
		for _, r := range got.paths {
			// A port that was seen since the start has later news, or came earlier in the table.
			if p := s.ports[r.DGID]; p == nil || !p.seen.After(start) {
				s.observe(now, r)
			}
		}
		for _, p := range s.ports {
			if p.seen.Before(start) {
				s.lose(now, p)
			}
		}
		s.endLook(now, true)
	})
}

// probeAll probes a few ports at a time, and gives up if the SA stops answering.
func (s *Server) probeAll(now time.Time, todo []verbs.GID) {
	probing, complete := probeWindow, true
	var next func(time.Time, bool)
	next = func(now time.Time, ok bool) {
		complete = complete && ok
		if complete && len(todo) > 0 {
			gid := todo[0]
			todo = todo[1:]
			s.probe(now, gid, next)
			return
		}
		probing--
		if probing == 0 {
			s.endLook(now, complete)
		}
	}
	for range probeWindow {
		next(now, true)
	}
}

func (s *Server) endLook(now time.Time, complete bool) {
	s.looking, s.swept = false, s.swept || complete
	if !complete {
		s.sweepAt = now.Add(beatPeriod)
	}
}

// probe reads one port, and tells done whether the SA gave a verdict.
func (s *Server) probe(now time.Time, gid verbs.GID, done func(time.Time, bool)) {
	s.ask(now, question{s.self.GID, gid, verbs.DefaultPKey}, func(now time.Time, got result) {
		absent := got.status == samad.NoRecords || got.status == samad.InvalidGID
		if got.status == samad.OK {
			s.observe(now, got.paths[0])
		} else if p := s.ports[gid]; absent && p != nil {
			s.lose(now, p)
		}
		done(now, absent || got.status == samad.OK)
	})
}

// confirm probes a port before it goes on, unless the port is known to have that LID.
func (s *Server) confirm(now time.Time, gid verbs.GID, lid verbs.LID, then func(time.Time)) {
	if s.at(gid, lid) != nil {
		then(now)
		return
	}
	s.probe(now, gid, func(now time.Time, _ bool) {
		if p := s.ports[gid]; p != nil && p.changed { // and others may have, unnoticed
			s.sweepAt = timer.Earliest(s.sweepAt, now.Add(lookPause))
		}
		then(now)
	})
}

// observe takes in the path from the server to a port.
func (s *Server) observe(now time.Time, r samad.PathRecord) {
	p, view := s.ports[r.DGID], shapeOf(r)
	switch {
	case p == nil && len(s.ports) == maxPorts:
		return
	case p == nil:
		p = &port{gid: r.DGID}
		s.ports[p.gid] = p
	case p.lid != r.DLID || p.view != view:
		s.noteChange(now, p, cmp.Or(p.lid, r.DLID))
	}
	if p.lid == 0 {
		s.stats.Ports++
	}
	p.lid, p.view, p.seen = r.DLID, view, now
}

// lose keeps a subscription: a host that is cut off may not know it, and is told when it is back.
func (s *Server) lose(now time.Time, p *port) {
	if p.lid != 0 {
		s.noteChange(now, p, p.lid)
		s.stats.Ports--
		p.lid = 0
	}
}
