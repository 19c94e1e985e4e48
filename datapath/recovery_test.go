package datapath

import (
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	wire "github.com/ipoibd/ipoibd/internal/wire/roce"
)

func overUD(p underlay.Packet) bool {
	var h wire.Header
	must(h.Parse(p.Data))
	return h.Opcode.IsDatagram()
}

func TestBacklogOutlivesItsQP(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	b.take()
	a.offload(cutInto1000)
	r.Filter = func(p underlay.Packet) bool { return overUD(p) || a.status().Counters.RetryExceeded > 0 }
	for range 60 {
		scripted(a, b).segment(layers.TCP{}, 64000)
	}
	r.run(3 * time.Second)
	got := 0
	for _, p := range b.inbox {
		got += len(p) - tcpHeadersLen
	}
	if got < 60*64000 {
		t.Errorf("%d bytes came; %v", got, a.status().Drops)
	}
}

func TestNarrowHopOnALongPath(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.Delay, r.MTU = 20*ms, 1500
	a.send(b, 0, 1, 9000)
	r.run(5 * time.Second)
	expect(t, b, series(0, 1))
}

func TestLostRequestIsNoRoundTrip(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	lost := map[bool]bool{} // the first REQ, and the first RC packet
	r.Filter = func(p underlay.Packet) bool {
		ud := overUD(p)
		pass := lost[ud]
		lost[ud] = true
		return pass
	}
	a.send(b, 0, 1, 4093) // two packets
	r.run(200 * ms)
	expect(t, b, series(0, 1))
}

func TestAPathSlowerThanTheTimeoutKeepsItsConnection(t *testing.T) {
	noRetry := func(s *settings) { s.Retry = 0 }
	r, a, b := pair(t, noRetry, noRetry)
	r.Delay = 20 * ms
	a.send(b, 0, 10, 30000)
	r.run(time.Second)
	if got := b.take(); !slices.Equal(got, series(0, 10)) || a.status().Counters.RetryExceeded > 0 {
		t.Errorf("got %v, and %d QPs failed", got, a.status().Counters.RetryExceeded)
	}
}

func TestTCPLosesNothingToAShortOutage(t *testing.T) {
	const segments, size = 8, 30000
	noRetry := func(s *settings) { s.Retry = 0 }
	r, a, b := pair(t, noRetry, noRetry)
	r.until(t, a, b)
	b.take()
	r.Filter = overUD
	for range segments {
		scripted(a, b).segment(layers.TCP{}, size)
	}
	r.run(300 * ms)
	r.Filter = nil
	r.run(time.Second)
	if s := a.status(); len(b.inbox) != segments || s.Counters.RetryExceeded < 3 {
		t.Errorf("%d segments came, by way of %d QPs that failed; %v", len(b.inbox), s.Counters.RetryExceeded, s.Drops)
	}
}

// The peer has nothing to send, so it is its reply that shows the restart.
func TestRestartEndsIdleConnectionsToo(t *testing.T) {
	r, a, b := pair(t, workers(4), workers(4))
	for serial := range 2 {
		a.sendFlows(b, serial, 9000)
		r.run(50 * ms)
	}
	b.kill()
	b.start(0)
	r.until(t, a, b)
	r.run(50 * ms)
	b.take()
	a.sendFlows(b, 0, 9000)
	r.run(50 * ms)
	expectFlows(t, b, 1, false)
}

func TestRequestThatAPeerMissedIsRepeatedWhenItIsBack(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	r.Filter = func(underlay.Packet) bool { return false }
	scripted(a, b).segment(layers.TCP{}, 30000) // which keeps it dialling
	r.run(2 * time.Second)
	clear(a.neighbors)
	r.meet(a, b)
	r.Filter = nil
	r.run(time.Second)
	if a.neighbors[b.ip] != b.mac {
		t.Error("the host has had no answer")
	}
}
