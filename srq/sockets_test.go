package srq

import (
	"testing"
	"time"
)

func allOurs(Socket) (Peer, bool) { return UnknownPeer, true }

// census begins a census, and returns the function that ends it.
func (r *rig) census(conns ...*conn) (finish func()) {
	r.wait(time.Millisecond)
	began := r.now
	var sockets []Socket
	for _, c := range conns {
		sockets = append(sockets, c.socket())
	}
	r.wait(time.Millisecond)
	return func() { r.ApplyCensus(r.now, began, sockets, allOurs) }
}

func TestCensusSuppliesTheScale(t *testing.T) {
	r := plainRig(t)
	c := r.conn(0)
	c.announce(4096)
	r.expect(4096, unscaledAllowance)
	finish := r.census(c)
	c.receive(100)
	c.announce(8192) // newer than the census
	finish()
	r.expect(8<<20, slotsFor(8<<20, halfMSS))
}

func TestCensusFindsQuietConnections(t *testing.T) {
	r := plainRig(t)
	ours, foreign, finished := r.conn(0), r.conn(1), r.conn(2)
	for _, c := range []*conn{ours, foreign, finished} {
		c.edge += 4 << 20
	}
	finished.peerClosed = true
	r.ApplyCensus(r.now, r.now, []Socket{ours.socket(), foreign.socket(), finished.socket()}, func(s Socket) (Peer, bool) {
		return UnknownPeer, s.Local == local4
	})
	r.expect(4<<20, slotsFor(4<<20, halfMSS))
	if s := r.Stats(); s.Posted != s.Target || s.Flows != 1 {
		t.Fatalf("got %+v", s)
	}

	// Further censuses keep it for good, and do not make it active.
	for range 10 {
		r.wait(maxCensusGap)
		r.census(ours)()
		r.expect(4<<20, initialBurst)
	}
	ours.receive(1 << 10)
	r.expect(ours.open(), slotsFor(ours.open(), halfMSS))
	r.ForgetPeer(1)
	r.expect(0, 0)
}

func TestCensusDropsOnlyWhatItOnceSaw(t *testing.T) {
	r := plainRig(t)
	gone, forwarded, busy := r.conn(0).accept(), r.conn(1).accept(), r.conn(2).accept()
	gone.announce(1)
	forwarded.announce(2)
	r.census(gone, busy)()
	finish := r.census()
	busy.announce(4)
	finish()
	r.expect(6<<10, 2)
}

func TestStaleCensus(t *testing.T) {
	for name, tc := range map[string]struct {
		meanwhile func(*conn)
		open      int64
		slots     int
	}{
		"window changed":  {func(c *conn) { c.announce(1) }, 1024, 1},
		"reset":           {func(c *conn) { c.host(header{flags: flagRST}) }, 0, 0},
		"reset, long ago": {func(c *conn) { c.host(header{flags: flagRST}); c.r.wait(time.Minute) }, 0, 0},
		"port reused":     {func(c *conn) { c.scale = 1; c.accept().announce(1) }, 2, 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := plainRig(t)
			c := r.conn(0).accept()
			c.announce(4096)
			finish := r.census(c)
			tc.meanwhile(c)
			finish()
			r.expect(tc.open, tc.slots)
		})
	}
}

func TestCensusIsAskedForSparingly(t *testing.T) {
	r := plainRig(t).wantCensuses()
	expect := func(when string, n int) {
		t.Helper()
		if r.censuses != n {
			t.Fatalf("%s: %d censuses, want %d", when, r.censuses, n)
		}
		r.censuses = 0
	}
	r.wait(time.Hour)
	expect("at the start", 1)
	if !r.Deadline().IsZero() {
		t.Fatal("a deadline with nothing to do")
	}

	for n := range 300 {
		r.conn(n).announce(100)
		r.wait(10 * time.Millisecond)
	}
	expect("in 3 s of new flows of unknown scale", 4)
	r.conn(1000).accept()
	r.wait(time.Minute)
	expect("in a quiet minute", 6)

	r.ApplyCensus(r.now, r.now.Add(-200*time.Millisecond), nil, allOurs)
	r.wait(5 * time.Minute)
	expect("when one takes 200 ms", 3)
}
