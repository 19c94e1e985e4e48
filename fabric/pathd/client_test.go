package pathd

import (
	"errors"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestRestartedDaemonFetchesOneTable(t *testing.T) {
	const peers = 1000
	s, server := running(t, 3, 2)
	h := s.hosts[0]
	for len(h.peers) < peers {
		h.peers = append(h.peers, s.addNode())
	}
	s.run(2 * time.Second)
	s.require("before", true)

	before := server.Stats()
	s.sa.load = load{}
	s.boot(h, testKey)
	_ = s.check(true)
	s.run(20 * time.Millisecond)
	s.require("after", true)
	if requests := server.Stats().Requests - before.Requests; requests != 2 || s.sa.load.queries > 2 {
		t.Errorf("%d requests of pathd, and of the SA %+v", requests, s.sa.load)
	}
}

func TestFallsBackAndReturns(t *testing.T) {
	s, _ := running(t, 9, 2)
	h := s.hosts[0]
	s.stopPathd()
	for _, wait := range []time.Duration{answerWait, 0} { // only the first path waits for it
		to := s.addNode()
		_, _ = s.path(h, to)
		s.run(wait + time.Millisecond)
		if p, err := s.path(h, to); err != nil || p.Supplied || !errors.Is(h.client.Err(), errSilent) {
			t.Fatalf("got %+v, %v; %v", p, err, h.client.Err())
		}
	}
	s.run(5 * time.Minute)
	s.require("without pathd", false)

	s.renumber(s.pathd)
	s.startPathd(testKey)
	s.run(lastRest + renewPeriod + time.Second)
	if s.require("with a new pathd", true); h.client.Err() != nil {
		t.Error(h.client.Err())
	}
}

func TestWrongKey(t *testing.T) {
	s, _ := running(t, 5, 2)
	h := s.hosts[0]
	for _, key := range []Key{{}, {testKey.secret ^ 1<<63}} {
		s.boot(h, key)
		s.run(2 * time.Second)
		if p, err := s.path(h, h.peers[0]); err != nil || p.Supplied || !errors.Is(h.client.Err(), errRefused) {
			t.Errorf("got %+v, %v; %v", p, err, h.client.Err())
		}
	}
	s.renumber(s.pathd)
	s.startPathd(Key{testKey.secret ^ 1<<63})
	if s.run(time.Minute); h.client.Err() != nil {
		t.Errorf("with that key at both ends: %v", h.client.Err())
	}
}

func TestNoticesOnlyFromPathd(t *testing.T) {
	s, _ := running(t, 5, 2)
	h := s.hosts[0]
	notice := samad.UnPath{}.Notice()
	notice.IssuerLID, notice.IssuerGID = s.pathd.lid, s.pathd.gid
	report := pathmad.Message{Message: samad.Request(mad.MethodReport, 0, notice)}.MAD()
	for range 100 {
		s.send(s.hosts[1].lid, h.lid, report)
		s.run(5 * time.Millisecond)
	}
	if n := h.sa.Status().Notices; n != 0 || h.sa.Status().PathQueries > 2 {
		t.Errorf("from another host: %+v", h.sa.Status())
	}
	s.require("after those", true)
	s.send(s.pathd.lid, h.lid, report)
	if s.run(time.Millisecond); h.sa.Status().Notices != 1 {
		t.Errorf("from pathd: %+v", h.sa.Status())
	}
}

func TestMissedNoticesShowInTheToken(t *testing.T) {
	s, server := running(t, 9, 2)
	h := s.hosts[0]
	s.loses = func(_, to verbs.LID, m *mad.MAD) bool { return to == h.lid && mad.Method(m[3]) == mad.MethodReport }
	s.renumber(h.peers[0])
	s.run(4 * time.Second)
	if s.check(false) == nil || server.Stats().Subscribers != 8 {
		t.Fatalf("the notice was not missed: %+v", server.Stats())
	}
	_, _ = s.path(h, s.sa.node) // any answer will do
	s.run(1100 * time.Millisecond)
	s.require("after an answer", true)
}

func TestSuspectPathIsAskedOfTheSA(t *testing.T) {
	s, _ := running(t, 5, 2)
	quiet := s.addNode()
	for _, h := range s.hosts {
		h.peers = append(h.peers, quiet)
	}
	s.run(2 * time.Second)
	s.renumber(quiet)
	h := s.hosts[0]
	s.use(h.node, func() { h.sa.Stale(s.now, keyTo(quiet)) })
	s.run(time.Millisecond)
	if p, err := s.path(h, quiet); err != nil || p.DLID != quiet.lid || !p.Supplied {
		t.Errorf("got %+v, %v", p, err)
	}
	s.run(1500 * time.Millisecond)
	s.require("the other hosts", true)
}
