package sa

import (
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

func (r *rig) queries() int { return r.count(mad.MethodGet, samad.AttrPath) }

func TestOneQueryHoweverManyWait(t *testing.T) {
	r := newRig(t, Config{})
	for range 1000 {
		r.wantPath(peer(1), 0, ErrPending)
	}
	r.run(moment)
	r.wantPath(PathKey{DGID: peer(1).DGID, PKey: 0x7fff}, 101, nil)
	equal(t, "queries", r.queries(), 1)
	equal(t, "events", r.events[PathChanged], 1)
	equal(t, "an idle cache's deadline", r.Deadline(), time.Time{})
}

func TestLookupsAllocateNothing(t *testing.T) {
	r := newRig(t, Config{})
	l := r.up()
	r.resolve(peer(1))
	equal(t, "allocations", testing.AllocsPerRun(100, func() {
		_, _ = r.Path(r.now, peer(1))
		_, _ = l.Group(r.now, broadcast)
	}), 0)
}

func TestAbsenceIsRemembered(t *testing.T) {
	for notices, most := range map[bool]int{false: 85, true: 15} {
		r := newRig(t, Config{Notices: notices})
		r.up()
		absent := peer(200)
		for range time.Minute / moment {
			_, _ = r.path(absent)
			r.run(moment)
		}
		if n := r.queries(); n > most || n < most/2 {
			t.Errorf("notices %v: %d queries in a minute", notices, n)
		}
		r.wantPath(absent, 0, ErrNoPath)
		if r.sa.lids[absent.DGID] = 9; notices {
			r.report(samad.GIDNotice(samad.TrapInService, absent.DGID))
		} else {
			r.run(time.Second)
		}
		r.resolve(absent)
	}
}

func TestSilenceBacksOff(t *testing.T) {
	r := newRig(t, Config{})
	start, times := r.now, []time.Duration{}
	r.delay = func() time.Duration { times = append(times, r.now.Sub(start)/time.Millisecond); return -1 }
	r.wantPath(peer(1), 0, ErrPending)
	r.run(2750 * time.Millisecond)
	r.wantPath(peer(1), 0, ErrSilent)
	if !slices.Equal(times, []time.Duration{0, 250, 750, 1750}) || r.sent[0].TID == r.sent[1].TID {
		t.Errorf("sent at %d ms: %+v", times, r.sent)
	}
	equal(t, "status", r.Status(), Status{Silent: true, Paths: 1, PathQueries: 1, Timeouts: 1})
	equal(t, "Unanswered events", r.events[Unanswered], 1)

	r.delay = func() time.Duration { return 2 * time.Second } // the answer to the first try still counts
	r.run(time.Second)
	r.wantPath(peer(1), 0, ErrPending)
	r.run(2 * time.Second)
	r.wantPath(peer(1), 101, nil)
	equal(t, "silent", r.Status().Silent, false)
}

func TestBusyIsAskedAgain(t *testing.T) {
	r := newRig(t, Config{})
	r.sa.refuse = func(samad.Message) samad.Status { r.sa.refuse = nil; return samad.Busy }
	r.wantPath(peer(1), 0, ErrPending)
	r.run(firstWait + moment)
	r.wantPath(peer(1), 101, nil)
}

// The kernel of a stopped SM's host refuses each Get and Set: see generate_unmatched_resp in Linux's mad.c.
func TestHostOfAStoppedSMIsSilence(t *testing.T) {
	r := newRig(t, Config{})
	link := r.up()
	r.resolve(peer(1))
	r.sa.refuse = func(samad.Message) samad.Status { return samad.BadAttribute }
	r.run(5 * time.Second)
	r.Stale(r.now, peer(1))
	for range 100 {
		r.run(time.Second)
		r.wantPath(peer(1), 101, nil)
		equal(t, "fault", link.State().Fault, NoFault)
	}
	equal(t, "silent", r.Status().Silent, true)

	r = newRig(t, Config{})
	r.sa.refuse = func(samad.Message) samad.Status { return samad.BadAttribute }
	link = r.Open(r.now, broadcast)
	r.run(5 * time.Second)
	equal(t, "fault of a new link", link.State().Fault, NoSM)
}

func TestRefresh(t *testing.T) {
	r := newRig(t, Config{})
	r.resolve(peer(1), peer(2))
	r.sa.lids[peer(1).DGID] = 55
	r.run(22 * time.Second)
	r.wantPath(peer(1), 101, nil)
	equal(t, "queries while young", r.queries(), 2)
	r.run(8 * time.Second)
	r.wantPath(peer(1), 101, nil) // traffic goes on meanwhile
	r.run(moment)
	r.wantPath(peer(1), 55, nil)
	equal(t, "queries, of which none for the idle path", r.queries(), 3)
	equal(t, "events", r.events[PathChanged], 3)

	r.delay = lost
	for range 100 {
		r.wantPath(peer(1), 55, nil)
		r.run(time.Second)
	}
}

func TestStale(t *testing.T) {
	r := newRig(t, Config{})
	r.resolve(peer(1))
	r.Stale(r.now, peer(1))
	r.wantPath(peer(1), 101, nil) // it has only just come

	r.run(time.Second)
	r.sa.lids[peer(1).DGID] = 55
	r.Stale(r.now, peer(1))
	r.Stale(r.now, peer(1))
	r.wantPath(peer(1), 0, ErrPending)
	r.run(moment)
	r.wantPath(peer(1), 55, nil)
	equal(t, "queries", r.queries(), 2)

	r.run(time.Second)
	r.delay = lost
	r.Stale(r.now, peer(1))
	r.wantPath(peer(1), 0, ErrPending)
	r.run(withholdFor)
	equal(t, "waiters", len(r.waiting), 0)
	r.wantPath(peer(1), 55, nil)
}

func TestCacheIsBounded(t *testing.T) {
	r := newRig(t, Config{maxPaths: 40})
	r.delay = lost
	for n := range 40 {
		r.wantPath(peer(n), 0, ErrPending)
	}
	r.wantPath(peer(40), 0, ErrLimit)
	equal(t, "queries in flight", r.queries(), maxInFlight)
	r.delay = prompt
	r.up() // joins do not queue behind paths

	r.run(time.Second)
	for n := 40; n < 100; n++ {
		r.wantPath(peer(0), 100, nil) // in use, so it stays
		r.resolve(peer(n))
	}
	equal(t, "paths", r.Status().Paths, 40)
}

func TestHopelessPathsAreNotAskedFor(t *testing.T) {
	r := newRig(t, Config{})
	for _, key := range []PathKey{
		{DGID: peer(1).DGID, PKey: 0x8001}, {DGID: peer(1).DGID}, {PKey: 0xffff}, {DGID: broadcast, PKey: 0xffff},
		{DGID: peer(1).DGID, PKey: 0xffff, DLID: verbs.PermissiveLID},
	} {
		r.wantPath(key, 0, ErrNoPath)
	}
	r.SetPort(r.now, verbs.PortState{})
	r.wantPath(peer(1), 0, ErrSilent)
	equal(t, "queries", r.queries(), 0)
}

func TestBadAnswersAreDropped(t *testing.T) {
	r := newRig(t, Config{})
	r.wantPath(peer(1), 0, ErrPending)
	r.drain()
	good := r.answers[0].mad
	with := func(offset int, b ...byte) []byte { m := good; copy(m[offset:], b); return m[:] }
	const record = 56
	for name, c := range map[string]struct {
		payload []byte
		want    error
	}{
		"empty":             {nil, ErrMalformed},
		"cut in the header": {good[:40], ErrMalformed},
		"cut in the record": {good[:record+samad.PathLen-1], ErrMalformed},
		"oversize":          {append(good[:], 0), ErrMalformed},
		"base version":      {with(0, 9), ErrMalformed},
		"another port":      {with(record+23, 9), ErrMalformed},
		"no DLID":           {with(record+40, 0, 0), ErrMalformed},
		"multicast DLID":    {with(record+40, 0xc0), ErrMalformed},
		"another partition": {with(record+50, 0x80, 1), ErrMalformed},
		"MTU code 6":        {with(record+54, 0x86), ErrMalformed},
		"another class":     {with(1, 7), ErrStray},
		"another method":    {with(3, 0x95), ErrStray},
		"a request":         {with(3, 1), ErrStray},
		"another TID":       {with(12, ^good[12]), ErrStray},
		"another attribute": {with(17, 0x38), ErrStray},
	} {
		equal(t, name, r.fromSM(c.payload), c.want)
		r.wantPath(peer(1), 0, ErrPending)
	}
	equal(t, "from another LID", r.Receive(r.now, verbs.Source{LID: 9}, good[:]), ErrStray)
	equal(t, "ending with its record", r.fromSM(good[:record+samad.PathLen]), nil)
	equal(t, "repeated", r.fromSM(good[:]), ErrStray)
	r.wantPath(peer(1), 101, nil)
}

func TestUnPath(t *testing.T) {
	for _, c := range []struct {
		unPath samad.UnPath
		left   int
	}{
		{samad.UnPath{}, 0},
		{samad.UnPath{Mask: 1, SLID: 7}, 0},
		{samad.UnPath{Mask: 1, SLID: 8}, 3},
		{samad.UnPath{Mask: samad.UnPathDLID, DLID: 102}, 2},
		{samad.UnPath{Mask: samad.UnPathDLID | samad.UnPathSL, DLID: 102, SL: 1}, 3},
		{samad.UnPath{Mask: samad.UnPathPKey, PKey: 0x7fff}, 0},
		{samad.UnPath{Mask: samad.UnPathPKey, PKey: 0x8001}, 3},
	} {
		r := newRig(t, Config{})
		r.resolve(peer(1), peer(2), peer(3))
		r.report(c.unPath.Notice())
		if got := r.Status().Paths; got != c.left || r.events[PathChanged] != 6-c.left {
			t.Errorf("%+v leaves %d paths, with %v", c.unPath, got, r.events)
		}
		equal(t, "ReportResps", r.count(mad.MethodReport.Response(), samad.AttrNotice), 1)
	}
}

func TestAnswersOlderThanNewsAreNotKept(t *testing.T) {
	for name, news := range map[string]func(*rig){
		"UnPath":     func(r *rig) { r.report(samad.UnPath{Mask: samad.UnPathDLID, DLID: 101}.Notice()) },
		"trap 64":    func(r *rig) { r.report(samad.GIDNotice(samad.TrapInService, peer(1).DGID)) },
		"reregister": func(r *rig) { r.Reregister(r.now) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Config{})
			r.wantPath(peer(1), 0, ErrPending)
			r.drain()
			r.sa.lids[peer(1).DGID] = 55
			news(r)
			r.run(moment)
			r.resolve(peer(1))
		})
	}
}

func TestOnlyTheSMsNoticesCount(t *testing.T) {
	r := newRig(t, Config{})
	r.resolve(peer(1))
	n := samad.UnPath{}.Notice()
	m := samad.Request(mad.MethodReport, 0, n).MAD()
	equal(t, "from a host", r.Receive(r.now, verbs.Source{LID: 101}, m[:]), ErrStray)
	equal(t, "cut short", r.fromSM(m[:100]), ErrMalformed)
	equal(t, "ReportResps", r.count(mad.MethodReport.Response(), samad.AttrNotice), 0)
	n.Generic = false
	r.report(n)
	r.wantPath(peer(1), 101, nil)

	for range 2 * maxOutgoing {
		_ = r.fromSM(m[:])
	}
	equal(t, "MADs waiting", r.outbox.Len(), maxOutgoing)
}

type fakeSource struct {
	takes            bool
	suspect, flushed int
}

func (s *fakeSource) Ask(_ time.Time, _ PathKey, suspect bool) bool {
	if suspect {
		s.suspect++
	}
	return s.takes
}

func (s *fakeSource) Flushed(time.Time) { s.flushed++ }

func TestSourceComesFirst(t *testing.T) {
	r, source := newRig(t, Config{}), &fakeSource{takes: true}
	r.UseSource(source)
	r.wantPath(peer(1), 0, ErrPending)
	r.Supply(r.now, peer(1), r.sa.record(peer(1)))
	r.Supply(r.now, peer(2), r.sa.record(peer(2)))
	r.run(time.Second)
	for _, key := range []PathKey{peer(1), peer(2)} {
		p, _ := r.path(key)
		equal(t, "supplied", p.Supplied, true)
	}
	equal(t, "queries", r.queries(), 0)

	for i, fail := range []func(PathKey){
		func(PathKey) { r.run(sourceTimeout) },
		func(key PathKey) { r.Decline(r.now, key) },
		func(key PathKey) { r.Supply(r.now, key, r.sa.record(peer(1))) },
	} {
		r.wantPath(peer(10+i), 0, ErrPending)
		fail(peer(10 + i))
		equal(t, "queries", r.queries(), i+1)
		r.resolve(peer(10 + i))
	}

	source.takes = false
	old := r.sa.record(peer(1))
	r.sa.lids[peer(1).DGID] = 55
	r.Stale(r.now, peer(1))
	r.Supply(r.now, peer(1), old)
	r.resolve(peer(1))
	r.Reregister(r.now)
	equal(t, "source", *source, fakeSource{suspect: 1, flushed: 1})
}
