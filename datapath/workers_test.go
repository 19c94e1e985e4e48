package datapath

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

var counts = map[string]func(*settings){"1": workers(1), "2": workers(2), "4": workers(4), "classless": classless}

// eachPairing runs a test for every two counts of workers.
func eachPairing(t *testing.T, test func(t *testing.T, adjustA, adjustB func(*settings))) {
	for nameA, adjustA := range counts {
		for nameB, adjustB := range counts {
			t.Run(nameA+" and "+nameB, func(t *testing.T) { test(t, adjustA, adjustB) })
		}
	}
}

// sendFlows queues one packet of every flow.
func (s *stack) sendFlows(to *node, serial, size int) {
	for flow := range manyFlows {
		s.sendIP(s.neighbors[to.ip], s.flowPacket(to.ip, flow, serial, size))
	}
}

// expectFlows requires so many packets of each flow, in order, and empties the inbox.
func expectFlows(t *testing.T, n *node, count int, mayRepeat bool) {
	t.Helper()
	if got := takeFlows(t, n, mayRepeat); got != count*manyFlows {
		t.Fatalf("%v got %d packets of %d; dropped are %v", n.ip, got, count*manyFlows, n.rig.drops())
	}
}

// takeFlows empties the inbox, in which each flow's serial numbers must rise, and counts the packets that are no repeats.
func takeFlows(t *testing.T, n *node, mayRepeat bool) (count int) {
	t.Helper()
	var got [manyFlows][]int
	for _, p := range n.inbox {
		flow, serial := flowOf(p), int(serialOf(p))
		repeated := slices.Contains(got[flow], serial)
		if repeated && mayRepeat {
			continue
		}
		got[flow], count = append(got[flow], serial), count+1
		if repeated || !slices.IsSorted(got[flow]) {
			t.Fatalf("%v got %v of flow %d", n.ip, got[flow], flow)
		}
	}
	n.inbox = nil
	return count
}

func (r *rig) drops() (all []map[string]uint64) {
	for _, n := range r.nodes {
		drops := n.status().Drops
		maps.DeleteFunc(drops, func(_ string, count uint64) bool { return count == 0 })
		all = append(all, drops)
	}
	return all
}

// home returns the worker of n that a packet from or for a peer belongs to.
func (n *node) home(peer *node, p packet.IP) int {
	if peer.classless {
		return 0
	}
	return int(p.FlowHash()) % n.UsableWorkers()
}

// expectAtHome fails the test if a packet from peer that is too large for a datagram is written by another worker than its flow's.
func (n *node) expectAtHome(t *testing.T, peer *node) {
	n.tap.written = func(queue int, _ *tuntap.Header, payload []byte) {
		if len(payload) > 4096 && queue != n.home(peer, payload) {
			t.Errorf("worker %d of %v has written a packet of worker %d", queue, n.ip, n.home(peer, payload))
		}
	}
}

func TestEveryPairingCarriesManyFlows(t *testing.T) {
	eachPairing(t, func(t *testing.T, adjustA, adjustB func(*settings)) {
		r, a, b := pair(t, adjustA, adjustB)
		a.expectAtHome(t, b)
		b.expectAtHome(t, a)
		for serial := range 10 {
			a.sendFlows(b, serial, 20000)
			b.sendFlows(a, serial, 20000)
		}
		r.run(50 * ms)
		classes := max(a.Workers, b.Workers)
		if a.classless || b.classless {
			classes = 1
		}
		for n, peer := range map[*node]*node{a: b, b: a} {
			expectFlows(t, n, 10, false)
			s := n.status()
			if got := s.Peers[0].Connections; got != 2*classes || n.card.qps() != got || s.Traffic[RC].Sent.Packets != 10*manyFlows {
				t.Errorf("%v has %d connections on %d QPs, and has carried %+v", n.ip, got, n.card.qps(), s.Traffic)
			}
			for at, w := range s.Workers {
				if busy := w.Sent.Packets > 0 && w.Received.Packets > 0; busy != (at < classes) {
					t.Errorf("worker %d of %v has %+v", at, n.ip, w)
				}
			}
			if pinned := n.tap.pins[peer.mac]; pinned != (classes == 1 && n.Workers > 1) {
				t.Errorf("the peer of %v is pinned: %t", n.ip, pinned)
			}
		}
	})
}

func TestAddressDoesNotDependOnTheWorkers(t *testing.T) {
	_, a, _ := pair(t, workers(1), asIs)
	was := a.ifc.Address()
	a.kill()
	a.Workers = 4
	a.start(0)
	if got := a.ifc.Address(); got != was || len(a.status().Workers) != 4 {
		t.Errorf("%v became %v, with %+v", was, got, a.status().Workers)
	}
}

// stream has both hosts send in every flow, in sizes that can go as datagrams and that cannot. It calls between after each round.
func (r *rig) stream(a, b *node, rounds int, between func(round int)) {
	sizes := [][]int{{100}, {100, 100, 100, 9000}, {9000}}[r.random.IntN(3)]
	for serial := range rounds {
		a.sendFlows(b, serial, sizes[r.random.IntN(len(sizes))])
		b.sendFlows(a, serial, sizes[r.random.IntN(len(sizes))])
		r.run(time.Duration(r.random.IntN(60)) * time.Microsecond)
		between(serial)
	}
	r.run(time.Second)
}

// laggingPair has just met, and is on InfiniBand or has a card's slow set-up as the seed says.
func laggingPair(seed uint64, adjustA, adjustB func(*settings)) (r *rig, a, b *node) {
	r = []func(uint64) *rig{newRig, newSubnetRig}[seed%2](seed)
	way := []func(*settings){asIs, slowSetup, inBand}[seed%3]
	a, b = r.add(adjustA, way), r.add(adjustB, way)
	r.run(ms)
	r.meet(a, b)
	r.lag = []time.Duration{time.Microsecond, 30 * time.Microsecond, 300 * time.Microsecond}[r.random.IntN(3)]
	return r, a, b
}

const orderSeeds = 6 // one for each kind of laggingPair

func TestFlowsStayInOrderFromTheFirstPacket(t *testing.T) {
	eachPairing(t, func(t *testing.T, adjustA, adjustB func(*settings)) {
		for seed := range uint64(orderSeeds) {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				r, a, b := laggingPair(seed, adjustA, adjustB)
				defer r.close()
				r.stream(a, b, 30, func(int) {})
				for n, sender := range map[*node]*node{a: b, b: a} {
					// On InfiniBand, only so many datagrams may wait for their path.
					got, lost := takeFlows(t, n, false), int(sender.dropped(drop.QueueFull))
					if got+lost < 30*manyFlows || lost > 0 && r.subnet == nil {
						t.Errorf("%v got %d packets; dropped are %v", n.ip, got, r.drops())
					}
				}
			})
		}
	})
}

func TestFlowsStayInOrderWhenAConnectionIsReplaced(t *testing.T) {
	eachPairing(t, func(t *testing.T, adjustA, adjustB func(*settings)) {
		for seed := range uint64(orderSeeds) {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				r, a, b := laggingPair(seed, adjustA, adjustB)
				defer r.close()
				for _, size := range []int{100, 9000} { // so that both ways are ready
					a.sendFlows(b, 0, size)
					b.sendFlows(a, 0, size)
				}
				r.run(100 * ms)
				a.inbox, b.inbox = nil, nil
				r.stream(a, b, 30, func(round int) {
					if qps := a.card.rcs; round == 5 {
						qps[r.random.IntN(len(qps))].fail()
					}
				})
				expectFlows(t, a, 30, true)
				expectFlows(t, b, 30, true)
			})
		}
	})
}

// The first packets go as datagrams, before either host knows whether the other is to be pinned.
func TestFlowsStayInOrderWhileALoopIsLate(t *testing.T) {
	for _, adjust := range []func(*settings){classless, workers(2)} {
		for late := range 3 {
			r, a, b := pair(t, adjust, func(s *settings) { s.Workers, s.slow = 2, true })
			b.loops[late].runsAt = r.now.Add(2 * ms)
			for serial := range 8 {
				a.sendFlows(b, serial, 100)
				b.sendFlows(a, serial, 100)
				r.run(ms / 2)
			}
			r.run(10 * ms)
			expectFlows(t, a, 8, false)
			expectFlows(t, b, 8, false)
		}
	}
}

// A peer that has never been reached is pinned while it gets datagrams, until it has told of its workers.
func TestFlowsStayInOrderWhenAPeerIsUnpinned(t *testing.T) {
	for seed := range uint64(2 * orderSeeds) {
		r, a, b := laggingPair(2*seed, workers(4), workers(2))
		a.card.exhausted = true
		a.sendFlows(b, 0, 100)
		r.run(minRefusal - ms)
		if !a.tap.pins[b.mac] {
			t.Fatalf("seed %d: the peer is not pinned: %+v", seed, a.peer(b))
		}
		a.card.exhausted, b.inbox = false, nil
		rounds := 0
		for after := 0; after < 10 && rounds < 500; rounds++ {
			a.sendFlows(b, rounds, 100)
			r.run(100 * time.Microsecond)
			if !a.tap.pins[b.mac] {
				after++
			}
		}
		r.run(time.Second)
		if len(a.tap.pins) > 0 {
			t.Fatalf("seed %d: the peer is still pinned", seed)
		}
		expectFlows(t, b, rounds, false)
		r.close()
	}
}

// A card takes a while to register more of the first worker's pool.
func TestHandedOverFramesWaitForABuffer(t *testing.T) {
	r, a, b := pair(t, func(s *settings) { s.Workers, s.slow = 4, true }, classless)
	for serial := range 30 {
		a.sendFlows(b, serial, 9000)
	}
	r.run(50 * ms)
	expectFlows(t, b, 30, false)
}

// The small packet has passed the queue, and still waits, when the earlier one of its flow comes back from the QP.
func TestResentPacketsGoFirst(t *testing.T) {
	r, a, b := slowPair(t)
	r.Filter = overUD
	a.sendFlows(b, 0, 100)
	a.send(b, 0, 100, 30000)
	r.run(ms)
	a.sendFlows(b, 1, 100)
	r.run(ms)
	a.connection(b).fail()
	r.Filter = nil
	r.run(time.Second)
	b.inbox = slices.DeleteFunc(b.inbox, func(p packet.IP) bool { return len(p) > 100 })
	expectFlows(t, b, 2, true)
}

func TestFramesAtTheWrongWorkerAreHandedOver(t *testing.T) {
	for wrong := range 4 {
		r, a, b := pair(t, workers(4), workers(4))
		a.tap.misroute = func(frame) int { return wrong }
		b.expectAtHome(t, a)
		for serial := range 5 {
			a.sendFlows(b, serial, 9000)
			r.run(ms)
		}
		expectFlows(t, b, 5, false)

		b.tap.written = nil
		group := netip.MustParseAddr("239.1.2.3")
		a.sendIP(packet.MulticastMAC(group), a.datagram(group, 7, 100, 0))
		clear(a.neighbors)
		r.meet(a, b)
		expect(t, b, []int{7})
		if a.neighbors[b.ip] != b.mac {
			t.Errorf("ARP at worker %d is lost", wrong)
		}
	}
}

func TestWhatCannotBeHandedOverIsCounted(t *testing.T) {
	const count = 200 // of 12 MB
	r, a, b := pair(t, workers(2), classless)
	r.until(t, a, b)
	b.take()
	a.tap.misroute = func(frame) int { return 1 }
	const firstWorker = 1
	a.loops[firstWorker].runsAt = r.now.Add(10 * ms)
	a.send(b, 0, count, 60000)
	r.run(100 * ms)
	got, lost := b.take(), int(a.dropped(drop.QueueFull))
	if lost == 0 || len(got)+lost != count || !slices.IsSorted(got) {
		t.Errorf("%d are counted, and %v have come", lost, got)
	}
}

func TestClassBeyondTheLimitIsRefused(t *testing.T) {
	for _, c := range []struct {
		ours, theirs, class int
		taken               bool
	}{{1, 1, 0, true}, {1, 1, 1, false}, {4, 2, 3, true}, {4, 2, 4, false}, {2, 8, 7, true}, {2, 8, 8, false}, {2, 64, 15, true}, {2, 64, 16, false}} {
		r := newRig(1)
		crowd := newCrowd(r, r.add(workers(c.ours)))
		crowd.terms = cm.Interface{Workers: c.theirs, Class: c.class}
		crowd.admit(1)
		v, hub := crowd.visitors[0], crowd.hub
		refused := v.ended == cm.Cause{Ending: cm.Refused, Reason: cm.ConsumerReject} && hub.card.qps() == 0 && hub.dropped(drop.PeerLimit) == 1
		if taken := v.out != nil && hub.status().Workers[c.class%c.ours].Connections == 1; taken != c.taken || refused == c.taken {
			t.Errorf("%+v ends with %v: %+v", c, v.ended, hub.status())
		}
		r.close()
	}
}
