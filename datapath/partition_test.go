package datapath

import (
	"context"
	"errors"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/ibswitch"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

const secondPartition verbs.PKey = 0x8001

func inPartition(key verbs.PKey) func(*settings) { return func(s *settings) { s.PKey = key } }

// sibling adds an interface in the second partition to n's port. It has n's IP, so that a packet in the wrong one would be answered.
func (n *node) sibling() *node {
	s := &node{rig: n.rig, settings: n.settings, card: n.card, port: n.port}
	s.PKey, s.stack = secondPartition, stack{ip: n.ip, neighbors: map[netip.Addr]packet.MAC{}}
	s.ifc = must(n.port.AddInterface(s.Config))
	s.mac = s.ifc.Address().MAC()
	s.ifc.Serve(&s.stack, tuntap.Link{Name: "ibcm1", MAC: s.mac, MTU: s.mtu, Carrier: true})
	return s
}

// audited is an engine that knows how much memory it has given out.
type audited struct {
	engine
	bytes int
	fail  func() error // called for each allocation, if set
}

type auditedRegion struct {
	verbs.Region
	free func()
}

func (a *audited) Alloc(size int) (verbs.Region, error) {
	if a.fail != nil {
		if err := a.fail(); err != nil {
			return nil, err
		}
	}
	a.bytes += size
	return auditedRegion{must(a.engine.Alloc(size)), func() { a.bytes -= size }}, nil
}

func (r auditedRegion) Free() error {
	r.free()
	return r.Region.Free()
}

// audit returns what n's port holds from now on, beside its send pool.
func (n *node) audit() (a *audited, held func() int) {
	a = &audited{engine: n.card.engine}
	n.card.engine = a
	p := n.port
	p.pool.Pool, p.hasSpare = must(srq.NewPool(p.device, sendSlots*srq.SlotSize, p.setup)), false
	return a, func() int { return a.bytes - int(p.pool.MemoryBytes()) }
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
			conn := a.ifc.peers.find(b.mac).out
			_, held := a.audit()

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
				if p := far.ifc.peers.find(near.mac); !hasEnded(near.ifc) || len(p.in) > 0 || p.out != nil && p.out.ready {
					t.Fatalf("round %d: at stage %d, and its peer has %+v", round, near.ifc.stage, p.status(r.now))
				}
				if held() != 0 || a.slotsOut() != 0 || len(a.port.byQPN) != 1 || len(a.port.byCM) != 1 || len(a.port.fds) != 2 {
					t.Fatalf("round %d leaves %d bytes, %d slots, %d QPs and %d connections", round, held(), a.slotsOut(), len(a.port.byQPN), len(a.port.byCM))
				}
				r.run(2 * time.Second)
				far.take()
			}
			if !conn.ready || len(a.inbox) > 0 || a.carrierLosses > 1 {
				t.Errorf("the other interface was disturbed: %+v", a.ifc.Status())
			}
			far.ifc.end(nil)
			if err := r.settle(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestAnInterfaceThatCannotBeMadeLeavesNothing(t *testing.T) {
	r, a, _ := pair(t, slowSetup, asIs)
	engine, held := a.audit()
	full := errors.New("no memory")
	config := a.Config
	config.PKey = 0x8001
	for works := range 4 {
		engine.fail = func() error {
			if works--; works < 0 {
				return full
			}
			return nil
		}
		_, err := a.port.AddInterface(config)
		if r.run(ms); !errors.Is(err, full) || held() != 0 || len(a.port.interfaces) != 1 {
			t.Fatalf("%v leaves %d bytes and %d interfaces", err, held(), len(a.port.interfaces))
		}
	}
	engine.fail = nil
}

// The SRQ makes a QP of its own to shrink with.
func TestAnInterfaceEndsWhileItsSRQShrinks(t *testing.T) {
	r, a, b := pair(t, slowSetup, asIs)
	_, held := a.audit()
	near, far := a.sibling(), b.sibling()
	r.meet(near, far)
	far.send(near, 0, 1, 9000)
	r.run(10 * ms)
	a.frozen = true
	far.send(near, 0, srq.DefaultSize, 2000)
	r.run(10 * ms)
	a.frozen = false
	for end := r.now.Add(time.Minute); near.ifc.share.loopback == nil; r.run(10 * ms) {
		if r.now.After(end) {
			t.Fatal("the SRQ never shrank")
		}
	}
	near.ifc.end(nil)
	far.ifc.end(nil)
	if r.run(10 * ms); !hasEnded(near.ifc) || held() != 0 || near.ifc.share.loopback != nil {
		t.Errorf("at stage %d, with %d bytes", near.ifc.stage, held())
	}
}

func TestTheLoopRunsWhileACardMakesAnInterface(t *testing.T) {
	engine := &audited{engine: newSubnetRig(1).subnet.add(1).open(1)}
	port := must(NewPort(subnetCard{&card{engine: engine, slow: true}, engine.engine.(*ibswitch.Card)}, PortConfig{}))
	defer func() { must(0, port.Close()) }()
	ctx, stop := context.WithCancel(t.Context())
	returned := make(chan error, 1)
	go func() { returned <- port.Run(ctx) }()

	for port.standIn() { // until the loop has begun
		port.owner.Unlock()
		runtime.Gosched()
	}
	turns := 0
	must(0, port.Do(func() {
		engine.fail = func() error { return port.Do(func() { turns++ }) } // which hangs if the loop waits for the card
	}))
	i := must(port.AddInterface(Config{Mode: Connected, PKey: verbs.DefaultPKey}))
	i.Remove()
	stop()
	if err := errors.Join(<-returned, i.Wait()); err != nil || turns < 2 || !hasEnded(i) {
		t.Errorf("%v after %d turns, at stage %d", err, turns, i.stage)
	}
}

func TestCallersTakeTurnsBeforeRun(t *testing.T) {
	r := newRig(1)
	defer r.close()
	port, calls := r.add().port, 0
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for range 100 {
				must(0, port.Do(func() { calls++; runtime.Gosched() }))
			}
		})
	}
	if callers.Wait(); calls != 400 {
		t.Errorf("%d calls were made", calls)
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
	if out := a.slotsOut(); out < sendSlots/2 {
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
		for _, carrier := range []Carrier{QP1, InBand} {
			with := func(key verbs.PKey) func(*settings) { return func(s *settings) { s.PKey, s.cm = key, carrier } }
			r := newRig(1)
			a, b := r.add(with(c.a)), r.add(with(c.b))
			r.meet(a, b)
			if met := b.arpsHeard > 0; met != c.talk || a.dropped(drop.BadPKey) != 0 {
				t.Errorf("%v to %v by %s: ARP passes: %t; the sender counts %d", c.a, c.b, carrier, met, a.dropped(drop.BadPKey))
			}
			// Knowing the address must not help.
			a.neighbors[b.ip] = a.ifc.learn(r.now, b.ifc.Address()).mac
			a.send(b, 0, 1, 100)
			a.send(b, 1, 1, 9000)
			r.run(50 * ms)
			got, counted, state := b.take(), b.dropped(drop.BadPKey), a.peer(b).State
			if c.talk && (len(got) != 2 || counted > 0 || state != PeerConnected) || !c.talk && (len(got) > 0 || counted < 2 || len(b.ifc.peers.byMAC) > 0) {
				t.Errorf("%v to %v by %s: %v arrived, %d were counted, and the peer is %s", c.a, c.b, carrier, got, counted, state)
			}
			r.close()
		}
	}
}

func only(nodes ...*node) (h Hosts) {
	for _, n := range nodes {
		h.Networks = append(h.Networks, netip.PrefixFrom(n.underlay, 32))
	}
	return h
}

// watch counts the unicast packets that go from one host to another.
func (r *rig) watch(from, to *node) *int {
	count := new(int)
	r.Filter = func(p underlay.Packet) bool {
		if p.Src == from.underlay && p.Dst == to.underlay {
			*count++
		}
		return true
	}
	return count
}

func TestAStrangerGetsNothingAndLeavesNothing(t *testing.T) {
	for _, carrier := range []Carrier{QP1, InBand} {
		by := func(s *settings) { s.cm = carrier }
		r, a, stranger := pair(t, by, by)
		a.send(stranger, 0, 1, 9000)
		stranger.send(a, 0, 1, 9000)
		r.run(10 * ms)
		expect(t, a, series(0, 1))

		a.ifc.SetHosts(Hosts{})
		r.run(ms)
		if p := stranger.ifc.peers.find(a.mac); p.out != nil || len(p.in) > 0 || len(a.port.byQPN) > 0 {
			t.Fatalf("by %s, connections outlast the change: %+v", carrier, p.status(r.now))
		}
		r.run(2 * peerLife)

		answers, heard, before := r.watch(a, stranger), a.arpsHeard, a.dropped(drop.NotAllowed)
		r.meet(stranger, a)
		stranger.ifc.learn(r.now, a.ifc.Address())
		stranger.send(a, 1, 1, 100)
		stranger.send(a, 2, 1, 9000)
		r.run(10 * ms)
		if got := a.dropped(drop.NotAllowed) - before; got != 3 || *answers > 0 || a.arpsHeard > heard || len(a.inbox)+len(a.ifc.peers.byMAC)+len(a.port.byCM) > 0 {
			t.Errorf("by %s: %d of ARP, a datagram and a REQ were counted, and %d answered: %+v", carrier, got, *answers, a.ifc.Status())
		}

		a.ifc.SetHosts(Hosts{Peers: []netip.Addr{stranger.underlay}})
		r.run(500 * ms)
		a.take()
		stranger.send(a, 3, 1, 9000)
		r.run(ms)
		expect(t, a, series(3, 1))
	}
}

func TestNamingAStrangerSendsItNothing(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	victim := r.add()
	a.ifc.SetHosts(only(b))
	sent := r.watch(a, victim)
	slot, _ := b.port.pool.Get(r.now)
	kind, size, _ := arp.Request(b.port.body(slot), victim.ifc.Address(), victim.ip, a.ip)
	b.port.subnet.multicast(r.now, b.ifc, b.port.seal(r.now, slot, kind, size))
	r.run(ms)
	a.neighbors[victim.ip] = victim.mac
	a.send(victim, 0, 1, 100)
	a.send(victim, 1, 1, 9000)
	if r.run(2 * time.Second); *sent > 0 || a.card.qps > 0 {
		t.Errorf("%d packets went to it, and %d QPs were made", *sent, a.card.qps)
	}
}

// A REQ names its partition itself, whichever carries it.
func TestOnePartitionIsNoWayIntoAnother(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	closed, intruder := a.sibling(), b.sibling()
	a.ifc.SetHosts(only(b))
	closed.ifc.SetHosts(Hosts{})
	intruder.neighbors[a.ip] = intruder.ifc.learn(r.now, closed.ifc.Address()).mac
	intruder.ifc.peers.find(closed.mac).dial(r.now)
	req, ok := b.port.cm.NextMAD()
	if !ok {
		t.Fatal("no REQ")
	}
	req.Route.Path.PKey = verbs.DefaultPKey
	b.port.gsi.sendMAD(r.now, &req.MAD, req.Route.Path, req.Route.QPN, req.Route.QKey)
	if r.run(10 * ms); a.card.qps > 0 || closed.dropped(drop.NotAllowed) == 0 {
		t.Errorf("%d QPs were made: %+v", a.card.qps, closed.ifc.Status())
	}
	closed.ifc.end(nil)
	intruder.ifc.end(nil)
}

func TestNewRetrySettingsReachConnections(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	a.send(b, 0, 1, 9000)
	r.run(10 * ms)
	old := a.ifc.peers.find(b.mac).out
	if a.ifc.Reconfigure(a.Config); !old.ready {
		t.Error("the same settings ended a connection")
	}
	a.Retry, a.PathMTU = 3, verbs.MTU1024
	a.ifc.Reconfigure(a.Config)
	a.send(b, 1, 1, 9000)
	r.run(10 * ms)
	expect(t, b, series(0, 2))
	if p := a.ifc.peers.find(b.mac).out.params; p.Retry != 3 || p.Path.MTU != verbs.MTU1024 {
		t.Errorf("the connection has %+v", p)
	}
}
