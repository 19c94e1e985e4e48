package datapath

import (
	"encoding/json"
	"errors"
	"net/netip"
	"reflect"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestStatusHasTheRetriesInForceEachWay(t *testing.T) {
	r, a, b := pair(t,
		func(s *settings) { s.RNRTimer, s.RNRRetry, s.AckTimeout, s.Retry = 10, 2, 17, 5 },
		func(s *settings) { s.RNRTimer, s.RNRRetry, s.AckTimeout, s.Retry = 32, 4, 16, 3 })
	check := func(got *ConnRetries, want string) {
		t.Helper()
		if text := must(json.Marshal(got)); string(text) != want {
			t.Errorf("got %s, want %s", text, want)
		}
	}
	a.send(b, 0, 1, 60000)
	r.run(10 * ms)
	b.send(a, 0, 1, 60000)
	r.run(10 * ms)
	check(a.peer(b).Outbound, `{"rnr_timer":null,"rnr_retry":2,"ack_timeout":17,"retry":5}`)
	check(b.peer(a).Inbound, `{"rnr_timer":0,"rnr_retry":2,"ack_timeout":17,"retry":5}`)
	check(b.peer(a).Outbound, `{"rnr_timer":null,"rnr_retry":2,"ack_timeout":16,"retry":3}`)
	check(a.peer(b).Inbound, `{"rnr_timer":10,"rnr_retry":2,"ack_timeout":16,"retry":3}`)

	c := r.add(inDatagramMode)
	r.meet(a, c)
	check(a.peer(c).Outbound, "null")
	check(a.peer(c).Inbound, "null")
}

// crowded returns a host with a full table of peers.
func crowded(t testing.TB) *node {
	r := newRig(1)
	t.Cleanup(r.close)
	n := r.add()
	for len(n.ifc.peers.byMAC) < maxPeers {
		k := r.random.Uint32()
		n.ifc.learn(r.now, arp.Address{QPN: 0x48, GID: verbs.GIDFromAddr(netip.AddrFrom4([4]byte{10, byte(k >> 16), byte(k >> 8), byte(k)}))})
	}
	return n
}

// snapshot plays the loop for Snapshot, calls between after each of its turns, and returns how long those took.
func (n *node) snapshot(between func(turn int)) (s Status, turns []time.Duration, err error) {
	n.port.setLooping(true)
	defer n.port.setLooping(false)
	done, jobs := make(chan struct{}), n.port.jobs
	go func() { s, err = n.ifc.Snapshot(); close(done) }()
	for {
		select {
		case <-done:
			return s, turns, err
		default:
			runtime.Gosched()
		}
		jobs.mu.Lock()
		waiting := len(jobs.posted) > 0
		jobs.mu.Unlock()
		if began := time.Now(); waiting {
			jobs.finish()
			turns = append(turns, time.Since(began))
			between(len(turns))
		}
	}
}

func TestSnapshotIsStatusInSteps(t *testing.T) {
	n := crowded(t)
	s, turns, err := n.snapshot(func(int) {})
	if err != nil || len(s.Peers) != maxPeers || len(turns) < maxPeers/snapshotStep || !reflect.DeepEqual(s, n.ifc.Status()) {
		t.Errorf("%d peers in %d turns, %v", len(s.Peers), len(turns), err)
	}

	s, _, err = n.snapshot(func(turn int) {
		if first, last := n.ifc.peers.byID[0], n.ifc.peers.byID[maxPeers-1]; turn == 2 {
			first.forget()
			last.forget()
			n.ifc.learn(n.rig.now, first.address) // into the last one's place
		}
	})
	if err != nil || !reflect.DeepEqual(s.Peers, n.ifc.Status().Peers) {
		t.Errorf("%d peers after one has moved, %v", len(s.Peers), err)
	}

	n.port.jobs.end()
	if _, err := n.ifc.Snapshot(); !errors.Is(err, ErrClosed) {
		t.Errorf("after the loop's end: %v", err)
	}
}

// BenchmarkStatus measures how long a full table of peers keeps the loop from its packets.
func BenchmarkStatus(b *testing.B) {
	n := crowded(b)
	b.Run("at once", func(b *testing.B) {
		for b.Loop() {
			n.ifc.Status()
		}
	})
	b.Run("in steps", func(b *testing.B) {
		var all []time.Duration
		for b.Loop() {
			_, turns, _ := n.snapshot(func(int) {})
			all = append(all, turns...)
		}
		slices.Sort(all)
		b.ReportMetric(float64(all[len(all)/2]), "ns/median-step")
		b.ReportMetric(float64(all[len(all)*99/100]), "ns/p99-step")
	})
}

func TestStatusCountsTrafficAndAgesErrors(t *testing.T) {
	r, a, b := pair(t, inBand, inBand) // whose MADs are no traffic
	a.send(b, 0, 3, 60000)
	r.run(10 * ms)
	const arpSize = 56 // with two 20-byte addresses
	resolution, data := Volume{1, arpSize}, Volume{3, 180000}
	if got := a.ifc.Status().Traffic; got[RC] != (Traffic{Sent: data}) || got[UD] != (Traffic{resolution, resolution}) {
		t.Errorf("the sender has %+v", got)
	}
	if got := b.ifc.Status().Traffic; got[RC] != (Traffic{Received: data}) || got[UD] != (Traffic{resolution, resolution}) {
		t.Errorf("the receiver has %+v", got)
	}
	if in := b.peer(a).Inbound; *in.AckTimeout != *a.peer(b).Outbound.AckTimeout || a.peer(b).LastErrorAgeSeconds != nil {
		t.Errorf("ACK timeout %v, and %+v", in.AckTimeout, a.peer(b))
	}

	a.ifc.peers.find(b.mac).out.fail(r.now, "a fault")
	r.run(1500 * ms)
	if p := a.peer(b); p.LastError != "a fault" || *p.LastErrorAgeSeconds != 1.5 {
		t.Errorf("%q, %v s ago", p.LastError, *p.LastErrorAgeSeconds)
	}
}
