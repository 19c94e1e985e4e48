package datapath

import (
	"encoding/json"
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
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
	for len(n.peers().All()) < neigh.MaxPeers {
		k := r.random.Uint32()
		n.peers().Learn(r.now, arp.Address{QPN: 0x48, GID: verbs.GIDFromAddr(netip.AddrFrom4([4]byte{10, byte(k >> 16), byte(k >> 8), byte(k)}))})
	}
	return n
}

// snapshot plays the control loop for Snapshot, calls between after each of its turns, and returns how long those took. The loop has then ended.
func (n *node) snapshot(between func(turn int)) (s Status, turns []time.Duration, err error) {
	c := n.port.control
	c.Post(func() {
		go func() {
			s, err = n.ifc.Snapshot()
			c.Stop()
		}()
	})
	bell := []unix.PollFd{{Fd: c.FD(), Events: unix.POLLIN}}
	must(0, c.Run(func() error {
		must(0, poll.Wait(bell, time.Time{}))
		began := time.Now()
		c.Deliver(bell[0].Revents != 0)
		turns = append(turns, time.Since(began))
		between(len(turns))
		return nil
	}))
	return s, turns, err
}

func TestSnapshotIsStatusInSteps(t *testing.T) {
	n := crowded(t)
	want := n.status()
	s, turns, err := n.snapshot(func(int) {})
	if err != nil || len(s.Peers) != neigh.MaxPeers || len(turns) < neigh.MaxPeers/snapshotStep || !reflect.DeepEqual(s, want) {
		t.Errorf("%d peers in %d turns, %v", len(s.Peers), len(turns), err)
	}
	if _, err := n.ifc.Snapshot(); !errors.Is(err, ErrClosed) {
		t.Errorf("after the loop's end: %v", err)
	}

	n = crowded(t)
	first, last := n.peers().All()[0], n.peers().All()[neigh.MaxPeers-1]
	remaining := slices.DeleteFunc(n.status().Peers, func(p PeerStatus) bool { return p.MAC == last.MAC })
	s, _, err = n.snapshot(func(turn int) {
		if turn == 10 {
			n.peers().Forget(first, drop.PeerLimit)
			n.peers().Forget(last, drop.PeerLimit)
			n.peers().Learn(n.rig.now, first.Address) // into the last place
		}
	})
	if err != nil || !reflect.DeepEqual(s.Peers, remaining) {
		t.Errorf("%d peers after one has moved, %v", len(s.Peers), err)
	}
}

// BenchmarkStatus measures how long a full table of peers keeps the control loop from its other work.
func BenchmarkStatus(b *testing.B) {
	var all []time.Duration
	for b.Loop() {
		_, turns, _ := crowded(b).snapshot(func(int) {})
		all = append(all, turns...)
	}
	slices.Sort(all)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(all[len(all)/2]), "ns/median-step")
	b.ReportMetric(float64(all[len(all)*99/100]), "ns/p99-step")
}

func TestStatusCountsTrafficAndAgesErrors(t *testing.T) {
	r, a, b := pair(t, inBand, inBand) // whose MADs are no traffic
	a.send(b, 0, 3, 60000)
	r.run(10 * ms)
	const arpSize = 56 // with two 20-byte addresses
	resolution, data := Volume{Packets: 1, Bytes: arpSize}, Volume{Packets: 3, Bytes: 180000}
	if got := a.status().Traffic; got[RC] != (Traffic{Sent: data}) || got[UD] != (Traffic{Sent: resolution, Received: resolution}) {
		t.Errorf("the sender has %+v", got)
	}
	if got := b.status().Traffic; got[RC] != (Traffic{Received: data}) || got[UD] != (Traffic{Sent: resolution, Received: resolution}) {
		t.Errorf("the receiver has %+v", got)
	}
	if in := b.peer(a).Inbound; *in.AckTimeout != *a.peer(b).Outbound.AckTimeout || a.peer(b).LastErrorAgeSeconds != nil {
		t.Errorf("ACK timeout %v, and %+v", in.AckTimeout, a.peer(b))
	}

	a.connection(b).fail()
	r.run(1500 * ms)
	if p := a.peer(b); p.LastError != "the QP entered the error state" || *p.LastErrorAgeSeconds != 1.5 {
		t.Errorf("%q, %v s ago", p.LastError, *p.LastErrorAgeSeconds)
	}
}
