package datapath

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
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
	check(a.peer(b).Outbound, `{"rnr_timer":null,"rnr_retry":2,"ack_timeout":17,"retry":5,"credits":true}`)
	check(b.peer(a).Inbound, `{"rnr_timer":0,"rnr_retry":2,"ack_timeout":17,"retry":5,"credits":true}`)
	check(b.peer(a).Outbound, `{"rnr_timer":null,"rnr_retry":2,"ack_timeout":16,"retry":3,"credits":true}`)
	check(a.peer(b).Inbound, `{"rnr_timer":10,"rnr_retry":2,"ack_timeout":16,"retry":3,"credits":true}`)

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

func TestSnapshotHasAllPeersInOrderUntilThePortEnds(t *testing.T) {
	n := crowded(t)
	peers := n.status().Peers
	if len(peers) != neigh.MaxPeers || !slices.IsSortedFunc(peers, func(a, b PeerStatus) int { return bytes.Compare(a.GID[:], b.GID[:]) }) {
		t.Errorf("%d peers, or they are not in order", len(peers))
	}
	n.port.control.End()
	if _, err := n.ifc.Snapshot(); !errors.Is(err, ErrClosed) {
		t.Errorf("after the loop's end: %v", err)
	}
}

// BenchmarkStatus measures it with a full table of peers.
func BenchmarkStatus(b *testing.B) {
	n := crowded(b)
	for b.Loop() {
		n.status()
	}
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
