package datapath

import (
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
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

// On a card the host is back with another QPN, and so is another peer.
func TestWaitingSegmentsFollowTheirAddress(t *testing.T) {
	for name, c := range map[string]struct {
		outage  time.Duration
		workers int
		want    int
	}{
		"all that wait":      {700 * ms, 1, 8},
		"among many workers": {700 * ms, 4, 8},
		"the two held":       {5 * time.Second, 1, 2},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, workers(c.workers), workers(c.workers))
			r.until(t, a, b)
			old := b.mac
			r.Filter = func(underlay.Packet) bool { return false }
			sender := scripted(a, b)
			for range 8 {
				sender.segment(layers.TCP{}, 30000)
			}
			r.run(c.outage)
			b.kill()
			b.start(1)
			r.Filter = nil
			b.take()
			r.meet(b, a)
			r.run(200 * ms)
			if len(b.inbox) != c.want || b.mac == old {
				t.Errorf("%d segments came to %v, which was %v; %v", len(b.inbox), b.mac, old, a.status().Drops)
			}
		})
	}
}

func TestSegmentsOutliveTheirInterface(t *testing.T) {
	for name, c := range map[string]struct {
		outage, wait time.Duration // before the interface ends, and until the next
		come         bool
	}{
		"in flight":    {10 * ms, time.Second, true},
		"waiting":      {800 * ms, time.Second, true},
		"held":         {3 * time.Second, time.Second, true},
		"for too long": {10 * ms, time.Minute, false},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, workers(4), workers(2))
			r.until(t, a, b)
			r.Filter = func(underlay.Packet) bool { return false }
			var want []packet.IP
			for flow := range layers.TCPPort(4) {
				sender := scripted(a, b)
				sender.port = flow
				for n := range 5 {
					if sent := sender.segment(layers.TCP{}, 30000); c.come && n%4 == 0 {
						want = append(want, sent)
					}
				}
			}
			r.run(c.outage)
			a.ifc.end(nil)
			r.run(c.wait)
			a.known, r.Filter, b.inbox = a.ifc.Known(), nil, nil
			a.kill()
			a.start(1)
			r.run(100 * ms)
			slices.SortStableFunc(b.inbox, func(x, y packet.IP) int { return flowOf(x) - flowOf(y) })
			if !slices.EqualFunc(b.inbox, want, slices.Equal) {
				t.Errorf("%d segments came, not the first and the last of each flow", len(b.inbox))
			}
		})
	}
}

func TestSegmentsStayInTheirPartition(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	r.Filter = func(underlay.Packet) bool { return false }
	scripted(a, b).segment(layers.TCP{}, 100)
	r.run(10 * ms)
	a.ifc.end(nil)
	r.run(time.Second)
	a.known, a.PKey = a.ifc.Known(), 0x8001
	a.kill()
	a.start(0)
	r.run(100 * ms)
	if s := a.status(); len(s.Peers) > 0 || s.Traffic[UD].Sent.Packets > 0 {
		t.Errorf("it has sent %+v, to %+v", s.Traffic, s.Peers)
	}
}

// A static entry may name a peer whose address another has claimed.
func TestAPeerWithinReachKeepsWhatIsSentToItsMAC(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	claimant := r.add()
	claimant.ip = b.ip
	r.meet(claimant, a)
	for range 2 { // before there is a connection, and on one
		a.sendIP(b.mac, a.datagram(b.ip, 0, 30000, 0))
		r.run(100 * ms)
	}
	if len(b.inbox) != 2 || len(claimant.inbox) != 0 {
		t.Errorf("the peer got %d packets, and the claimant %d", len(b.inbox), len(claimant.inbox))
	}

	r.Filter = func(p underlay.Packet) bool { return p.Dst != b.underlay }
	a.sendIP(b.mac, a.datagram(b.ip, 0, 30000, 0))
	r.run(10 * time.Second)
	r.Filter, b.inbox = nil, nil
	for range 2 { // the first finds it back
		a.sendIP(b.mac, a.datagram(b.ip, 0, 30000, 0))
		r.run(100 * ms)
	}
	if len(b.inbox) == 0 {
		t.Error("the peer gets nothing after an outage")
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
