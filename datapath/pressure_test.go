package datapath

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/netsim"
)

func pushingBack(s *settings) { s.backpressure = true }

func TestABurstWaitsInATAPThatPushesBack(t *testing.T) {
	for _, size := range []int{200, 1400, 9000} {
		r, a, b := pair(t, pushingBack, asIs)
		r.Link(b.underlay).Ingress = netsim.Bottleneck{Rate: 100e6 / 8, Queue: 256 << 10}
		a.send(b, 0, 1, 9000)
		r.run(10 * ms)
		b.take()
		a.send(b, 0, 3000, size)
		r.run(3 * time.Second)
		if got := b.take(); !slices.Equal(got, series(0, 3000)) {
			t.Errorf("%d packets of %d bytes have come; %v", len(got), size, a.status().Drops)
		}
	}
}

func TestAStalledPeerHoldsUpNoOther(t *testing.T) {
	r := newRig(1)
	defer r.close()
	a, stalled, other := r.add(pushingBack), r.add(), r.add()
	for _, n := range []*node{other, stalled} {
		r.meet(a, n)
		r.until(t, a, n)
	}
	r.run(2 * time.Second)
	stalled.frozen = true
	// The first packet for another peer is behind a flood that is pushing back. Once that peer is known to be there, none is.
	for _, wait := range []time.Duration{250 * ms, ms, ms} {
		other.take()
		a.send(stalled, 0, 2*peerQueue, 1400)
		a.send(other, 0, 1, 100)
		r.run(wait)
		expect(t, other, series(0, 1))
	}
	if a.dropped(drop.QueueFull) == 0 {
		t.Error("the flood has lost nothing")
	}
}

func TestASlowPeerHoldsUpNoOtherThatIsInUse(t *testing.T) {
	r := newRig(1)
	defer r.close()
	a, slow, other := r.add(pushingBack), r.add(), r.add()
	r.Link(slow.underlay).Ingress = netsim.Bottleneck{Rate: 100e6 / 8, Queue: 256 << 10}
	for _, n := range []*node{slow, other} {
		r.meet(a, n)
		r.until(t, a, n)
	}
	for range 10 {
		other.take()
		a.send(slow, 0, 2*peerQueue, 1400)
		a.send(other, 0, 1, 100)
		r.run(ms)
		expect(t, other, series(0, 1))
		r.run(300 * ms)
	}
}

func TestAFloodDoesNotGoOnHoldingUpTCP(t *testing.T) {
	r, a, b := pair(t, pushingBack, asIs)
	r.Link(b.underlay).Ingress = netsim.Bottleneck{Rate: 100e6 / 8, Queue: 64 << 10}
	r.until(t, a, b)
	end := scripted(a, b)
	var waits []time.Duration
	for range 8 {
		a.send(b, 0, 2*peerQueue, 1400)
		request, began := end.segment(layers.TCP{}, 100), r.now
		for b.inbox = nil; !slices.ContainsFunc(b.inbox, func(p packet.IP) bool { return bytes.Equal(p, request) }); r.run(ms) {
			if r.now.Sub(began) > time.Second {
				t.Fatal("a request is lost")
			}
		}
		waits = append(waits, r.now.Sub(began))
	}
	if waits[0] < 100*ms || waits[len(waits)-1] > 40*ms {
		t.Errorf("the requests took %v", waits)
	}
}
