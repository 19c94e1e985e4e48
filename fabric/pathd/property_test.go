package pathd

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// audit checks a server's counts against what it holds.
func audit(t failer, s *Server) {
	t.Helper()
	var want ServerStats
	for _, p := range s.ports {
		want.Paths += len(p.paths)
		if p.lid != 0 {
			want.Ports++
		}
		if p.subscription != nil {
			want.Subscribers++
		}
	}
	if got := s.Stats(); got.Paths != want.Paths || got.Ports != want.Ports || got.Subscribers != want.Subscribers {
		t.Fatalf("counted %+v, holds %+v", got, want)
	}
}

// upset makes one of the things happen that a subnet lives through.
func (s *subnet) upset(t *rapid.T) {
	h := s.hosts[rapid.IntRange(0, len(s.hosts)-1).Draw(t, "host")]
	switch rapid.SampledFrom([]string{"move", "swap", "unplug", "boot", "SM", "all", "pathd moves", "pathd restarts"}).Draw(t, "event") {
	case "move":
		s.renumber(h.node)
		s.sa.raise(samad.TrapInService, h.node)
	case "swap":
		other, a, b := h.peers[0], h.lid, h.peers[0].lid
		s.setLID(other, 0)
		s.setLID(h.node, b)
		s.setLID(other, a)
		s.sa.restart()
	case "unplug":
		s.setLID(h.node, 0)
		s.sa.raise(samad.TrapOutOfService, h.node)
	case "boot":
		s.boot(h, testKey)
	case "SM":
		s.sa.restart()
		s.reregister()
	case "all":
		for _, n := range s.nodes[1:] {
			s.renumber(n)
		}
		s.sa.restart()
	case "pathd moves":
		s.renumber(s.pathd)
	case "pathd restarts":
		s.startPathd(testKey)
	}
}

func TestConvergesAfterAnything(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := newSubnet(t, rapid.Uint64().Draw(t, "seed"))
		s.sa.cutTables = rapid.Bool().Draw(t, "cut")
		s.startPathd(testKey)
		s.populate(9, 6)
		s.run(time.Second)

		loss, delay := rapid.Float64Range(0, 0.4).Draw(t, "loss"), rapid.Float64Range(0, 0.3).Draw(t, "delay")
		s.loses = func(from, to verbs.LID, m *mad.MAD) bool {
			if s.rand.Float64() < delay { // a copy that comes late
				late := *m
				s.after(time.Duration(s.rand.Int64N(int64(time.Second))), func() { s.send(from, to, late) })
			}
			return s.rand.Float64() < loss
		}
		for range rapid.IntRange(1, 12).Draw(t, "events") {
			s.upset(t)
			s.run(time.Duration(rapid.Int64Range(0, 3000).Draw(t, "pause")) * time.Millisecond)
			audit(t, s.pathd.machine.(*Server))
		}

		s.loses = nil
		s.run(sweepPeriod + lastRest + renewPeriod)
		s.require("at the end", false)
		server := s.pathd.machine.(*Server)
		for _, h := range s.hosts {
			c, p := h.client, server.ports[h.gid]
			if len(c.wanted) != c.toGet.Len()+c.gets {
				t.Fatalf("%d paths are wanted, %d queued and %d asked for", len(c.wanted), c.toGet.Len(), c.gets)
			}
			if h.lid != 0 && (c.Err() != nil || p == nil || p.subscription == nil || p.subscription.token != c.token || p.reporting) {
				t.Fatalf("%v is out of step (%v): %+v", h.gid, c.Err(), p)
			}
		}
		audit(t, server)
	})
}

// With nothing lost, notices mend every path long before a refresh would.
func TestMendsWithinTwoSeconds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := newSubnet(t, rapid.Uint64().Draw(t, "seed"))
		s.sa.cutTables = rapid.Bool().Draw(t, "cut")
		s.startPathd(testKey)
		s.populate(9, 6)
		s.run(3*time.Second + time.Duration(rapid.Int64Range(0, 30000).Draw(t, "pause"))*time.Millisecond)
		s.upset(t)
		s.run(1500 * time.Millisecond)
		for tries := 0; s.check(false) != nil; tries++ { // which asks for what has been dropped
			if s.run(100 * time.Millisecond); tries == 4 {
				s.require("2 s later", false)
			}
		}
	})
}

// FuzzReceive puts its input over each MAD of one kind in a subnet that is at work.
func FuzzReceive(f *testing.F) {
	for kind := range uint8(24) {
		f.Add(kind, uint8(24), []byte{1, 1, 7, 0, 0, 0, 0, 1, 0, 0, 0, 200})
		f.Add(kind, uint8(pathmad.DataAt), make([]byte, 64))
	}
	f.Fuzz(func(t *testing.T, kind, at uint8, patch []byte) {
		s := newSubnet(t, 1)
		server := s.startPathd(testKey)
		s.populate(5, 4)
		kinds := map[[3]byte]int{}
		s.loses = func(_, _ verbs.LID, m *mad.MAD) bool {
			k := [3]byte{m[1], m[3], m[17]}
			if _, seen := kinds[k]; !seen {
				kinds[k] = len(kinds)
			}
			if kinds[k] == int(kind%24) && s.rand.IntN(2) == 0 {
				copy(m[at:], patch)
			}
			return false
		}
		s.run(2 * time.Second)
		s.renumber(s.hosts[0].node)
		s.sa.raise(samad.TrapInService, s.hosts[0].node)
		s.run(2 * time.Second)
		audit(t, server)
	})
}
