package pathd

import (
	"bytes"
	"encoding/binary"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// running returns a subnet whose hosts have their paths from pathd.
func running(t failer, hosts, peers int) (*subnet, *Server) {
	t.Helper()
	s := newSubnet(t, 1)
	server := s.startPathd(testKey)
	s.populate(hosts, peers)
	s.run(33 * time.Second) // the next sweep is far off
	s.require("at the start", true)
	s.sa.load = load{}
	return s, server
}

// put sends pathd a request from a node, and returns the first MAD of the answer.
func (s *subnet) put(from *node, key uint64, m samad.Message) (answer pathmad.Message) {
	s.t.Helper()
	m.SMKey, m.TID = key, uint64(s.rand.Uint32())
	answer.Status = noAnswer
	s.loses = func(_, to verbs.LID, b *mad.MAD) bool {
		got, err := pathmad.Parse(bytes.Clone(b[:]))
		mine := err == nil && to == from.lid && uint32(got.TID) == uint32(m.TID)
		if mine {
			answer = got
		}
		return mine
	}
	s.send(from.lid, s.pathd.lid, pathmad.Message{Message: m}.MAD())
	s.run(10 * time.Millisecond)
	s.loses = nil
	return answer
}

// notices collects what pathd reports to each LID from now on.
func (s *subnet) notices() map[verbs.LID][]samad.UnPath {
	all := map[verbs.LID][]samad.UnPath{}
	s.loses = func(_, to verbs.LID, b *mad.MAD) bool {
		if m, err := pathmad.Parse(b[:]); err == nil && m.Method == mad.MethodReport {
			n, _ := samad.ParseNotice(m.Data)
			all[to] = append(all[to], n.UnPath())
		}
		return false
	}
	return all
}

func aboutPath(method mad.Method, from, to verbs.GID) samad.Message {
	return samad.Request(method, onePath, samad.PathRecord{SGID: from, DGID: to, PKey: verbs.DefaultPKey})
}

func inform(gid verbs.GID, on bool) samad.Message {
	info := samad.Subscription(samad.TrapUnPath, on)
	info.GID = gid
	return samad.Request(mad.MethodSet, 0, info)
}

func TestEveryBitOfTheKeyCounts(t *testing.T) {
	s, server := running(t, 5, 2)
	h, newcomer := s.hosts[0], s.addNode()
	get := aboutPath(mad.MethodGet, h.gid, h.peers[0].gid)
	changes := []samad.Message{inform(h.gid, false), aboutPath(mad.MethodDelete, h.gid, h.peers[0].gid)}

	wrong := []uint64{0, testKey.secret & (1<<32 - 1), testKey.secret ^ 0xffffffff<<32}
	for bit := range 64 {
		wrong = append(wrong, testKey.secret^1<<bit)
	}
	before := server.Stats()
	for _, key := range wrong {
		for _, m := range changes {
			if got := s.put(h.node, key, m); got.Status != samad.Denied {
				t.Errorf("key %#016x, method %#x: %v", key, m.Method, got.Status)
			}
		}
		if got := s.put(newcomer, key, inform(newcomer.gid, true)); got.Status != samad.Denied {
			t.Errorf("key %#016x subscribes: %v", key, got.Status)
		}
		if got := s.put(h.node, key, get); (got.Status == samad.OK) != (key == 0) {
			t.Errorf("key %#016x reads: %v", key, got.Status)
		}
	}
	if after := server.Stats(); after.Subscribers != before.Subscribers || after.Paths != before.Paths || after.Ports != before.Ports {
		t.Errorf("%+v became %+v", before, after)
	}
	for _, m := range changes {
		if got := s.put(h.node, testKey.secret, m); got.Status != samad.OK || got.SMKey != 0 {
			t.Errorf("the right key, method %#x: %v, and key %#x comes back", m.Method, got.Status, got.SMKey)
		}
	}
	if n := server.Stats().Subscribers; n != before.Subscribers-1 {
		t.Errorf("%d subscribers are left", n)
	}
}

func TestRefusals(t *testing.T) {
	s, _ := running(t, 5, 2)
	a, b := s.hosts[0], s.hosts[1]
	noPKey := aboutPath(mad.MethodGet, a.gid, b.gid)
	noPKey.Mask &^= samad.PathPKey
	for name, c := range map[string]struct {
		m    samad.Message
		want samad.Status
	}{
		"unknown port":        {aboutPath(mad.MethodGet, a.gid, verbs.GID{0xfe, 0x80, 8: 9}), samad.NoRecords},
		"no destination":      {aboutPath(mad.MethodGet, a.gid, verbs.GID{}), samad.InvalidGID},
		"routed":              {aboutPath(mad.MethodGet, a.gid, verbs.GID{0xfe, 0xc0, 15: 1}), samad.InvalidGID},
		"no P_Key":            {noPKey, samad.InvalidRequest},
		"table of every path": {samad.Request(mad.MethodGetTable, 0, samad.PathRecord{}), samad.InvalidRequest},
		"a path to store":     {aboutPath(mad.MethodSet, a.gid, b.gid), samad.BadAttribute},
		"for another port":    {inform(b.gid, false), samad.InvalidGID},
		"another trap":        {samad.Request(mad.MethodSet, 0, samad.Subscription(samad.TrapInService, true)), samad.InvalidRequest},
	} {
		if got := s.put(a.node, testKey.secret, c.m); got.Status != c.want {
			t.Errorf("%s: got %v, want %v", name, got.Status, c.want)
		}
	}
}

func TestNoticesAreCoalesced(t *testing.T) {
	for moved, want := range map[int]int{1: 1, maxNamed: maxNamed, maxNamed + 1: 1, maxSuspects + 8: 1} {
		s, server := running(t, 60, 8)
		notices, old := s.notices(), map[verbs.LID]bool{}
		for i, h := range s.hosts[:moved] {
			old[h.lid] = true
			s.after(time.Duration(i)*10*time.Millisecond, func() {
				s.renumber(h.node)
				s.sa.raise(samad.TrapInService, h.node)
			})
		}
		s.run(2500 * time.Millisecond)
		s.require("after the change", false)
		if n := server.Stats().Changes; n != 1 {
			t.Errorf("%d moves made %d changes", moved, n)
		}
		for i, h := range s.hosts {
			got, wildcard := notices[h.lid], i < moved || moved > maxNamed
			if wildcard && (len(got) != 1 || got[0].Mask != 0) ||
				!wildcard && (len(got) != want || got[0].Mask != samad.UnPathDLID || !old[got[0].DLID]) {
				t.Errorf("after %d moves host %d got %+v", moved, i, got)
			}
		}
	}
}

// The port that changes runs no daemon, so that only the server's watch can tell.
func TestWatch(t *testing.T) {
	for name, c := range map[string]struct {
		within time.Duration
		change func(s *subnet, quiet *node)
	}{
		"a trap":     {time.Second, func(s *subnet, n *node) { s.renumber(n); s.sa.raise(samad.TrapInService, n) }},
		"a restart":  {time.Second, func(s *subnet, n *node) { s.renumber(n); s.sa.restart() }},
		"no sign":    {sweepPeriod, func(s *subnet, n *node) { s.renumber(n) }},
		"a new MTU":  {time.Second, func(s *subnet, n *node) { n.mtu = verbs.MTU1024; s.sa.restart() }},
		"a neighbor": {time.Second, func(s *subnet, n *node) { s.renumber(n); s.renumber(s.hosts[0].node) }},
		"pathd too":  {time.Second, func(s *subnet, n *node) { s.renumber(n); s.renumber(s.pathd) }},
		"a silence": {time.Second, func(s *subnet, n *node) {
			s.sa.silent = true
			s.run(600 * time.Millisecond)
			s.renumber(n)
			s.sa.silent = false
		}},
		"two restarts, and a count that does not fall": {2 * time.Second, func(s *subnet, n *node) {
			s.run(400 * time.Millisecond)
			s.sa.restart()
			s.run(200 * time.Millisecond)
			s.sa.restart()
			s.renumber(n)
		}},
		"another SM": {time.Second, func(s *subnet, n *node) { s.sa.guid++; s.setPairSL(n) }},
		"one pair":   {pathLife + 2*sweepPeriod, func(s *subnet, n *node) { s.setPairSL(n) }},
	} {
		for _, cut := range []bool{false, true} {
			s := newSubnet(t, 1)
			s.sa.cutTables = cut
			s.startPathd(testKey)
			s.populate(5, 2)
			quiet := s.addNode()
			for _, h := range s.hosts {
				h.peers = append(h.peers, quiet)
			}
			s.run(33 * time.Second) // the next sweep is far off
			s.require(name+", before", true)
			c.change(s, quiet)
			if s.check(false) == nil {
				t.Fatalf("%s: nothing is stale", name)
			}
			s.run(c.within)
			_ = s.check(false) // asks for what has been dropped
			s.run(10 * time.Millisecond)
			s.require(name, false)
		}
	}
}

// setPairSL changes the paths between a port and the hosts, but not that from pathd.
func (s *subnet) setPairSL(n *node) {
	old := s.sa.sl
	s.sa.sl = func(from, to *node) uint8 {
		if from != s.pathd && (from == n || to == n) {
			return 7
		}
		return old(from, to)
	}
}

func TestOneWayPathsAreNotReversed(t *testing.T) {
	s := newSubnet(t, 1)
	s.sa.oneWay, s.sa.sl = true, func(from, _ *node) uint8 { return from.gid[15] % 8 }
	s.startPathd(testKey)
	s.populate(9, 8)
	s.run(3 * time.Second)
	s.require("at the start", true)
}

func TestServesWhileTheSAIsSilent(t *testing.T) {
	s, server := running(t, 9, 4)
	s.sa.silent = true
	s.run(2 * time.Minute)
	if stats := server.Stats(); stats.Watching || stats.Subscribers != 9 || stats.Reports != 0 {
		t.Errorf("%+v", stats)
	}
	h := s.hosts[0]
	if got := s.put(h.node, 0, aboutPath(mad.MethodGet, h.gid, h.peers[0].gid)); got.Status != samad.OK {
		t.Errorf("a cached path: %v", got.Status)
	}
	if got := s.put(h.node, 0, aboutPath(mad.MethodGet, h.gid, s.sa.gid)); got.Status != samad.Busy {
		t.Errorf("another: %v", got.Status)
	}
}

func TestStateIsBoundedAndExpires(t *testing.T) {
	s := newSubnet(t, 1)
	server := s.startPathd(testKey)
	server.maxPaths = 21
	s.populate(9, 8)
	s.run(3 * time.Second)
	s.require("with a full cache", true)
	if n := server.Stats().Paths; n != 21 {
		t.Errorf("holds %d paths", n)
	}

	s.loses = func(from, _ verbs.LID, _ *mad.MAD) bool { return from != smLID && from != s.pathd.lid }
	s.setLID(s.hosts[0].node, 0)
	s.run(pathLife + 2*sweepPeriod)
	if stats := server.Stats(); stats.Paths != 0 || stats.Subscribers != 0 || stats.Ports != 10 || len(server.ports) != 10 {
		t.Errorf("%d ports, %+v", len(server.ports), stats)
	}
}

func TestWaitersAreBounded(t *testing.T) {
	s, server := running(t, 5, 2)
	s.sa.silent, server.noTables = true, true
	for i := range maxWaiters + 100 {
		to := verbs.GID{0xfe, 0x80, 8: 9}
		binary.BigEndian.PutUint32(to[12:], uint32(i))
		s.send(s.hosts[0].lid, s.pathd.lid, pathmad.Message{Message: aboutPath(mad.MethodGet, s.hosts[0].gid, to)}.MAD())
	}
	if s.run(time.Millisecond); server.waiting != maxWaiters || server.inFlight != queryWindow {
		t.Errorf("%d wait for %d queries", server.waiting, server.inFlight)
	}
	if s.run(3 * time.Second); server.waiting != 0 || len(server.waiters) != 0 {
		t.Errorf("%d still wait", server.waiting)
	}
}

func TestCloseUnsubscribes(t *testing.T) {
	s, server := running(t, 5, 2)
	s.use(s.hosts[0].node, func() { s.hosts[0].client.Close(s.now) })
	s.use(s.pathd, func() { server.Close(s.now) })
	if s.run(time.Millisecond); server.Stats().Subscribers != 4 || s.sa.listeners[samad.TrapInService][s.pathd] {
		t.Errorf("%+v, %v", server.Stats(), s.sa.listeners)
	}
}
