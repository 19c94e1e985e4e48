package datapath

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

const secondPartition verbs.PKey = 0x8001

func inPartition(key verbs.PKey) func(*settings) { return func(s *settings) { s.PKey = key } }

// sibling adds an interface in the second partition to n's port. It has n's IP, so that a packet in the wrong one would be answered.
func (n *node) sibling() *node {
	s := &node{rig: n.rig, settings: n.settings, card: n.card, port: n.port}
	s.PKey, s.stack = secondPartition, stack{ip: n.ip, neighbors: map[netip.Addr]packet.MAC{}}
	must(0, s.serve("ibcm1"))
	return s
}

// audit returns how much more memory n's port holds than now. Both times it first lets the pools shrink.
func (n *node) audit() (held func() int) {
	allocated := func() int {
		n.rig.run(10 * time.Second)
		return int(n.card.bytes.Load())
	}
	before := allocated()
	return func() int { return allocated() - before }
}

func hasEnded(i *Interface) bool {
	select {
	case <-i.ended:
		return true
	default:
		return false
	}
}

func TestInterfacesComeAndGoBesideTraffic(t *testing.T) {
	for name, c := range map[string]struct {
		rig    func(uint64) *rig
		adjust func(*settings)
	}{
		"RoCE":       {newRig, asIs},
		"card":       {newRig, func(s *settings) { s.slow, s.cm = true, InBand }},
		"InfiniBand": {newSubnetRig, slowSetup},

		"RoCE, four workers":      {newRig, workers(4)},
		"InfiniBand, two workers": {newSubnetRig, func(s *settings) { s.slow, s.Workers = true, 2 }},
	} {
		t.Run(name, func(t *testing.T) {
			r := c.rig(1)
			defer r.close()
			a, b := r.add(c.adjust), r.add(c.adjust)
			if s := r.subnet; s != nil {
				s.create(samad.MemberRecord{MGID: arp.BroadcastMGID(secondPartition), QKey: 7, MTU: verbs.MTU2048, PKey: secondPartition})
				for _, p := range s.ports {
					p.set(func(s *verbs.PortState) { s.PKeys = []verbs.PKey{verbs.DefaultPKey, secondPartition} })
				}
			}
			far := b.sibling()
			r.run(100 * ms)
			r.meet(a, b)
			a.send(b, 0, 1, 9000)
			r.run(10 * ms)
			expect(t, b, series(0, 1))
			held := a.audit()
			kept := a.connections(b, true)

			for round := range 20 {
				near := a.sibling()
				r.run(100 * ms)
				r.meet(near, far)
				near.send(far, 1000, 2, 9000)
				far.send(near, 2000, 2, 9000)
				r.run(10 * ms)
				expect(t, far, series(1000, 2))
				expect(t, near, series(2000, 2))

				// It ends in the middle of everything, at another moment each time.
				near.send(far, 0, 100, 20000)
				far.send(near, 0, 100, 20000)
				near.sendIP(packet.MAC{2, 9}, near.datagram(b.ip, 0, 100, 0))
				a.send(b, 0, 100, 9000)
				r.run(time.Duration(round) * 10 * time.Microsecond)
				near.ifc.end(nil)
				r.run(10 * ms)
				expect(t, b, series(0, 100))
				if p := far.peer(near); !hasEnded(near.ifc) || p.Connections > 0 {
					t.Fatalf("round %d: ended is %t, and its peer has %+v", round, hasEnded(near.ifc), p)
				}
				if qps, conns := a.card.qps(), sizeOf(a.port.control.conns, "conns"); a.slotsOut() != 0 || qps != len(kept) || conns != len(kept) {
					t.Fatalf("round %d leaves %d slots, %d QPs and %d connections", round, a.slotsOut(), qps, conns)
				}
				for at, q := range a.card.queues {
					if len(q.fds) != 2 {
						t.Fatalf("round %d leaves worker %d with %d descriptors", round, at, len(q.fds))
					}
				}
				if bytes := held(); bytes != 0 {
					t.Fatalf("round %d leaves %d bytes", round, bytes)
				}
				far.take()
			}
			if !slices.Equal(kept, a.connections(b, true)) || len(a.inbox) > 0 || a.carrierLosses > 1 {
				t.Errorf("the other interface was disturbed: %+v", a.status())
			}
			far.ifc.end(nil)
			if err := r.settle(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestAnInterfaceThatCannotBeMadeLeavesNothing(t *testing.T) {
	r, a, _ := pair(t, func(s *settings) { s.slow, s.Workers = true, 2 }, asIs)
	held, full := a.audit(), errors.New("no memory")
	for works := range 3 { // as far as the second worker's SRQ
		a.card.mayAlloc = func() error {
			works--
			if works < 0 {
				return full
			}
			return nil
		}
		s := &node{rig: r, settings: a.settings, port: a.port}
		s.PKey = secondPartition
		err := s.serve("ibcm1")
		if s.ifc != nil {
			s.ifc.end(nil)
		}
		if bytes, links := held(), sizeOf(a.port.first, "links"); !errors.Is(err, full) || bytes != 0 || links != 1 || len(a.port.control.links) != 1 {
			t.Fatalf("%v leaves %d bytes and %d interfaces", err, bytes, links)
		}
	}
	a.card.mayAlloc = nil
}

// The SRQ makes a QP of its own to shrink with.
func TestAnInterfaceEndsWhileItsSRQShrinks(t *testing.T) {
	r, a, b := pair(t, slowSetup, asIs)
	held := a.audit()
	near, far := a.sibling(), b.sibling()
	r.meet(near, far)
	far.send(near, 0, 1, 9000)
	r.run(10 * ms)
	a.frozen = true
	far.send(near, 0, srq.DefaultSize, 2000)
	r.run(10 * ms)
	a.frozen = false
	for end := r.now.Add(time.Minute); len(a.card.rcs) == a.card.qps(); r.run(10 * ms) {
		if r.now.After(end) {
			t.Fatal("the SRQ never shrank")
		}
	}
	near.ifc.end(nil)
	far.ifc.end(nil)
	r.run(10 * ms)
	if ended, qps, bytes := hasEnded(near.ifc), len(a.card.rcs), held(); !ended || qps != 0 || bytes != 0 {
		t.Errorf("ended is %t, with %d QPs and %d bytes", ended, qps, bytes)
	}
}

func TestWorkersRunWhileACardMakesAnInterface(t *testing.T) {
	r := newSubnetRig(1)
	r.subnet.silent = true
	sim := r.subnet.add(1).open(1)
	card := newCard(sim)
	card.slow, card.live = true, true
	port := must(NewPort(subnetCard{card, sim}, PortConfig{}))
	defer func() { must(0, port.Close()) }()
	for at, w := range must(port.needWorkers(2)) {
		card.queues[at].owner = w // so a set-up call hangs if that worker waits for it
	}
	before := card.bytes.Load()
	ctx, stop := context.WithCancel(t.Context())
	returned, running := make(chan error, 1), make(chan struct{})
	port.first.Post(func() { port.control.Post(func() { close(running) }) })
	go func() { returned <- port.Run(ctx) }()
	<-running

	i := must(port.AddInterface(Config{Mode: Connected, PKey: verbs.DefaultPKey, Workers: 2}))
	tap, queues := r.newTAP(&stack{}, 2)
	must(0, i.Serve(Attachment{TAP: tap, Queues: queues, Link: tuntap.Link{MTU: MaxMTU}}))
	made := card.bytes.Load() - before
	i.Remove()
	stop()
	if err := errors.Join(<-returned, i.Wait()); err != nil || made < worker.UDMemory+2*srq.SlotSize || !hasEnded(i) {
		t.Errorf("%v with %d bytes, and ended is %t", err, made, hasEnded(i))
	}
}

func TestStalledPeersDoNotStarveAnotherInterface(t *testing.T) {
	r := newRig(1)
	defer r.close()
	a, b := r.add(), r.add(inPartition(secondPartition))
	other := a.sibling()
	r.meet(other, b)
	var stalled []*node
	for range 14 {
		n := r.add(fixedSRQ(1))
		r.meet(a, n)
		stalled = append(stalled, n)
	}
	for _, n := range stalled {
		n.frozen = true
		a.send(n, 0, peerQueue, 5000)
		r.run(ms)
	}
	if out := a.slotsOut(); out < worker.SendSlots(0)/2 {
		t.Fatalf("the stalled peers hold only %d slots", out)
	}
	other.send(b, 0, 200, 5000)
	r.run(50 * ms)
	expect(t, b, series(0, 200))
}

func TestMembership(t *testing.T) {
	for _, c := range []struct {
		a, b verbs.PKey
		talk bool
	}{
		{0x8001, 0x8001, true}, {0x0001, 0x8001, true}, {0x8001, 0x0001, true}, {0x7fff, 0xffff, true},
		{0x0001, 0x0001, false}, {0x7fff, 0x7fff, false}, {0x8001, 0x8002, false}, {0xffff, 0x8001, false},
	} {
		for _, via := range []CMTransport{QP1, InBand} {
			with := func(key verbs.PKey) func(*settings) { return func(s *settings) { s.PKey, s.cm = key, via } }
			r := newRig(1)
			a, b := r.add(with(c.a)), r.add(with(c.b))
			r.meet(a, b)
			if met := b.arpsHeard > 0; met != c.talk || a.dropped(drop.BadPKey) != 0 {
				t.Errorf("%v to %v by %s: ARP passes: %t; the sender counts %d", c.a, c.b, via, met, a.dropped(drop.BadPKey))
			}
			// Knowing the address must not help.
			a.neighbors[b.ip] = a.peers().Learn(r.now, b.ifc.Address()).MAC
			a.send(b, 0, 1, 100)
			a.send(b, 1, 1, 9000)
			r.run(50 * ms)
			got, counted, state := b.take(), b.dropped(drop.BadPKey), a.peer(b).State
			if c.talk && (len(got) != 2 || counted > 0 || state != PeerConnected) || !c.talk && (len(got) > 0 || counted < 2 || len(b.peers().All()) > 0) {
				t.Errorf("%v to %v by %s: %v arrived, %d were counted, and the peer is %s", c.a, c.b, via, got, counted, state)
			}
			r.close()
		}
	}
}

func TestNewRetrySettingsReachConnections(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	a.send(b, 0, 1, 9000)
	r.run(10 * ms)
	old := a.connection(b)
	a.ifc.Reconfigure(a.Config)
	r.run(ms)
	if old.closed {
		t.Error("the same settings ended a connection")
	}
	a.Retry, a.PathMTU = 3, verbs.MTU1024
	a.ifc.Reconfigure(a.Config)
	r.run(ms)
	a.send(b, 1, 1, 9000)
	r.run(10 * ms)
	expect(t, b, series(0, 2))
	if p := a.connection(b).params; p.Retry != 3 || p.Path.MTU != verbs.MTU1024 {
		t.Errorf("the connection has %+v", p)
	}
}
