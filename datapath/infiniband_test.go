package datapath

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/test/ibswitch"
	"github.com/ipoibd/ipoibd/verbs"
)

func settled(t *testing.T, r *rig) *rig {
	t.Cleanup(func() {
		defer r.close()
		if err := r.settle(); err != nil {
			t.Error(err)
		}
	})
	return r
}

// subnetPair is pair on InfiniBand.
func subnetPair(t *testing.T, adjust func(*settings)) (r *rig, a, b *node) {
	r = settled(t, newSubnetRig(1))
	a, b = r.add(adjust), r.add(adjust)
	r.run(ms)
	r.meet(a, b)
	return r, a, b
}

// both is until, each way in turn, for a test that wants it within limit.
func (r *rig) both(t *testing.T, a, b *node, limit time.Duration) {
	t.Helper()
	if took := r.until(t, a, b) + r.until(t, b, a); took > limit {
		t.Errorf("traffic took %v of the stepped clock to come back, not %v", took, limit)
	}
}

var ways = map[string]func(*settings){"qp1": asIs, "slow set-up": slowSetup, "in-band": inBand, "datagram": inDatagramMode}

func TestOneQueryServesAllPackets(t *testing.T) {
	for name, adjust := range ways {
		t.Run(name, func(t *testing.T) {
			r, a, b := subnetPair(t, adjust)
			size := a.ifc.DefaultMTU()
			a.send(b, 0, 50, size)
			b.send(a, 50, 50, size)
			r.run(50 * ms)
			expect(t, b, series(0, 50))
			expect(t, a, series(50, 50))
			s := a.status()
			if len(a.plug.queries) != 1 || !s.Carrier || s.DatagramMTU != 2044 || s.Subnet.QKey != 0x1234 || s.Peers[0].LID != b.plug.state.LID || s.Peers[0].PathMTU != 2048 {
				t.Errorf("after %d queries: %+v, %+v", len(a.plug.queries), s, s.Subnet)
			}
		})
	}
}

func TestSenderIsKnownByLIDAndQPN(t *testing.T) {
	r, a, b := subnetPair(t, inDatagramMode)
	c := r.add(inDatagramMode)
	r.run(ms)
	r.meet(c, b)
	for _, from := range []*node{a, c} {
		from.send(b, 0, 1, 100)
		r.run(ms)
		if expect(t, b, []int{0}); b.lastSource != from.mac {
			t.Errorf("a packet of %v came from %v", from.mac, b.lastSource)
		}
	}
	b.kill()
	b.start(0)
	r.run(ms)
	a.send(b, 1, 1, 100)
	r.run(ms)
	if expect(t, b, []int{1}); b.lastSource.IsMulticast() || b.lastSource == c.mac || b.lastSource == b.mac {
		t.Errorf("a stranger's packet came from %v", b.lastSource)
	}
}

func TestLIDChanges(t *testing.T) {
	for name, adjust := range ways {
		t.Run(name, func(t *testing.T) {
			r, a, b := subnetPair(t, adjust)
			r.both(t, a, b, 50*ms)
			r.run(time.Second)
			b.plug.moveLID()
			limit := time.Second
			if a.Mode == Datagram {
				limit += neigh.SilenceLimit
			}
			if r.both(t, a, b, limit); r.subnet.fabric.Losses().NoPort == 0 {
				t.Error("the stale LID lost nothing")
			}
			a.plug.moveLID()
			b.plug.moveLID()
			r.both(t, a, b, 50*ms)
		})
	}
}

// livedPair is a connected pair on paths with that packet life.
func livedPair(t *testing.T, life verbs.Timeout, adjust func(*settings)) (r *rig, a, b *node) {
	r = settled(t, newSubnetRig(1))
	r.subnet.life = life
	a, b = r.add(adjust), r.add(adjust)
	r.run(ms)
	r.meet(a, b)
	r.both(t, a, b, 50*ms)
	return r, a, b
}

const openSMLife = 18

func TestAckTimeoutStartsLow(t *testing.T) {
	for _, c := range []struct{ life, port, given, want verbs.Timeout }{{0, 14, 0, 14}, {openSMLife, 14, 0, 14}, {openSMLife, 16, 0, 15}, {openSMLife, 16, 20, 20}} {
		_, a, b := livedPair(t, c.life, func(s *settings) { s.AckTimeout, s.portAckTimeout = c.given, c.port })
		if out, shown := a.connection(b).params.AckTimeout, a.status().Retries.AckTimeout; out != c.want || shown != c.want {
			t.Errorf("%+v: the connection has %v, and status shows %v", c, out, shown)
		}
	}
}

func TestAckTimeoutFollowsALongPathAndComesBack(t *testing.T) {
	r, a, b := livedPair(t, openSMLife, asIs)
	exchange := func(count int, every time.Duration) verbs.Timeout {
		b.take()
		for n := range count {
			a.send(b, n, 1, 9000)
			r.run(every)
		}
		expect(t, b, series(0, count))
		return *a.peer(b).Outbound.AckTimeout
	}
	r.subnet.fabric.Delay = 90 * ms
	if got := exchange(10, time.Second); got != 17 {
		t.Errorf("a round trip of 180 ms has timeout %v", got)
	}
	if got := exchange(50, 30*time.Second); got != 17 || a.status().Counters.RetryExceeded > 0 {
		t.Errorf("while the path stays long, the timeout is %v: %+v", got, a.status().Counters)
	}
	r.subnet.fabric.Delay = r.Delay
	if got := exchange(25, 30*time.Second); got != 14 {
		t.Errorf("once the path is short again, the timeout is %v", got)
	}
}

func TestAckTimeoutStaysLowAfterALIDChange(t *testing.T) {
	r, a, b := livedPair(t, openSMLife, asIs)
	b.plug.moveLID()
	r.both(t, a, b, time.Second)
	if got := a.connection(b).params.AckTimeout; got != 14 {
		t.Errorf("got %v", got)
	}
}

func TestAutoLeavesACardsQP1Alone(t *testing.T) {
	auto := func(s *settings) { s.cm = AutoCM }
	_, card, _ := subnetPair(t, auto)
	if s := card.status(); s.CM != InBand || s.Address.RC() {
		t.Errorf("a card has transport %q and address %v", s.CM, s.Address)
	}
	_, engine, _ := pair(t, auto, auto)
	if s := engine.status(); s.CM != QP1 || !s.Address.RC() {
		t.Errorf("the embedded engine has transport %q and address %v", s.CM, s.Address)
	}
}

func TestDatagramModeFollowsTheGroupsMTU(t *testing.T) {
	for name, c := range map[string]struct {
		adjust func(*settings)
		want   []int
	}{
		"by default":     {func(*settings) {}, []int{4092, 2044}},
		"asked for":      {func(s *settings) { s.FixedMTU = true }, nil},
		"set by ip link": {func(s *settings) { s.mtu = 1500 }, nil},
		"connected mode": {func(s *settings) { s.Mode = Connected }, nil},
	} {
		r := settled(t, newSubnetRig(1))
		r.subnet.broadcast.MTU = verbs.MTU4096
		r.subnet.restart(false)
		n := r.add(inDatagramMode, func(s *settings) { s.mtu = 2044 }, c.adjust)
		for _, mtu := range []verbs.MTU{verbs.MTU4096, verbs.MTU2048} {
			r.run(time.Second)
			r.subnet.broadcast.MTU = mtu
			r.subnet.restart(true)
		}
		r.run(time.Second)
		if !slices.Equal(n.mtus, c.want) {
			t.Errorf("%s: the TAP was given %v, want %v", name, n.mtus, c.want)
		}
	}
}

func TestHostWithANewLIDTellsItsPeers(t *testing.T) {
	for _, way := range []string{"qp1", "slow set-up", "in-band"} {
		t.Run(way, func(t *testing.T) {
			r, a, b := livedPair(t, 18, ways[way])
			r.run(time.Second)
			b.plug.moveLID()
			r.both(t, a, b, 100*ms)
		})
	}
}

func TestConnectionsOutliveAnSM(t *testing.T) {
	for _, tellPorts := range []bool{true, false} {
		r, a, b := subnetPair(t, slowSetup)
		r.both(t, a, b, 50*ms)
		before := a.connection(b)
		r.subnet.silent = true
		r.subnet.restart(tellPorts)
		r.run(20 * time.Second)
		r.both(t, a, b, 20*ms)
		r.subnet.silent = false
		r.run(5 * time.Second)
		clear(a.neighbors)
		r.meet(a, b)
		r.both(t, a, b, 20*ms)
		if s := a.status(); a.connection(b) != before || a.carrierLosses != 1 || s.Subnet.Reregistrations == 0 {
			t.Errorf("told %t: lost the connection, or carrier (%d times with the start): %+v", tellPorts, a.carrierLosses, s.Subnet)
		}
	}
}

func TestNoCarrier(t *testing.T) {
	port := func(change func(*verbs.PortState)) func(*simSubnet, *simPort) {
		return func(_ *simSubnet, p *simPort) { p.set(change) }
	}
	for want, harm := range map[string]func(*simSubnet, *simPort){
		"no subnet manager":      port(func(s *verbs.PortState) { s.Active, s.LID, s.SMLID = false, 0, 0 }),
		"not active":             port(func(s *verbs.PortState) { s.Active = false }),
		"not in the port's":      port(func(s *verbs.PortState) { s.PKeys = []verbs.PKey{0x8001} }),
		"above the port's, 1024": port(func(s *verbs.PortState) { s.MTU = verbs.MTU1024 }),
		"changed the port's GID": port(func(s *verbs.PortState) { s.GID[7]++ }),
		"no broadcast group":     func(s *simSubnet, _ *simPort) { s.broadcast.MGID = verbs.GID{}; s.restart(true) },
	} {
		t.Run(want, func(t *testing.T) {
			r, a, b := subnetPair(t, slowSetup)
			r.both(t, a, b, 50*ms)
			state, broadcast := a.plug.state, r.subnet.broadcast
			harm(r.subnet, a.plug)
			r.run(time.Minute)
			if s := a.status(); s.Carrier || !a.noCarrier || !strings.Contains(s.CarrierReason, want) {
				t.Errorf("carrier is %t in status and %t on the TAP: %s", s.Carrier, !a.noCarrier, s.CarrierReason)
			}
			r.subnet.broadcast = broadcast
			r.subnet.restart(false)
			a.plug.set(func(s *verbs.PortState) { *s = state })
			r.run(10 * time.Second)
			clear(a.neighbors)
			r.meet(a, b)
			if r.both(t, a, b, 50*ms); a.noCarrier || a.status().CarrierReason != "" {
				t.Errorf("no carrier: %s", a.status().CarrierReason)
			}
		})
	}
}

func TestKeysChange(t *testing.T) {
	r, a, b := subnetPair(t, slowSetup)
	r.both(t, a, b, 50*ms)
	address := a.ifc.Address()
	a.plug.set(func(s *verbs.PortState) { s.PKeys = []verbs.PKey{0x8001, 0x7fff} })
	r.subnet.broadcast.QKey, r.subnet.broadcast.MTU = 0x4321, verbs.MTU4096
	r.subnet.restart(true)
	r.run(time.Second)
	clear(a.neighbors)
	r.meet(a, b)
	r.both(t, a, b, 50*ms)
	if s := a.status(); s.Address != address || s.DatagramMTU != 4092 || s.Subnet.PKey != 0x7fff || s.Subnet.QKey != 0x4321 {
		t.Errorf("got %+v, %+v", s, s.Subnet)
	}
}

// join has a host join IPv4 groups, and leave all others, with a report as Linux sends.
func (n *node) join(groups ...netip.Addr) {
	const igmp = 2
	routers := netip.MustParseAddr("224.0.0.22")
	report := n.datagram(routers, 0, 32, 0)
	n.groups, report[9], report[20] = groups, igmp, 0x22 // a report without records
	n.sendIP(packet.MulticastMAC(routers), report)
	n.rig.run(2 * subnet.MinListing)
}

func TestMulticastFollowsMemberships(t *testing.T) {
	r, a, b := subnetPair(t, slowSetup)
	c := r.add()
	// These two have one MAC.
	group, other := netip.MustParseAddr("239.1.1.1"), netip.MustParseAddr("239.129.1.1")
	send := func(serial uint32) {
		a.sendIP(packet.MulticastMAC(group), a.datagram(group, serial, 100, 0))
		r.run(2 * time.Second)
	}
	if send(0); a.dropped(drop.NoGroup) != 1 {
		t.Errorf("with no member, the drops are %v", a.status().Drops)
	}
	b.join(group)
	c.join(other)
	send(1)
	expect(t, b, []int{1})
	expect(t, c, nil)
	expect(t, a, nil)
	mgid := arp.MGID(r.subnet.broadcast.MGID, group)
	if m := r.subnet.members(mgid); len(m) != 2 || m[a.plug.state.GID] != samad.SendOnly || m[b.plug.state.GID] != samad.FullMember {
		t.Errorf("the members are %v", m)
	}
	b.join()
	c.groups = []netip.Addr{group} // without a report
	r.run(subnet.MaxListing)
	send(2)
	expect(t, b, nil)
	expect(t, c, []int{2})
	if as := r.subnet.members(mgid)[b.plug.state.GID]; as != 0 {
		t.Errorf("the host that left has join state %d", as)
	}
}

func TestPeerWithNoPath(t *testing.T) {
	r, a, b := subnetPair(t, asIs)
	r.subnet.ports = r.subnet.ports[:1]
	a.plug.card.Reregister()
	for range 100 {
		a.send(b, 0, 1, 100)
		a.send(b, 0, 1, 9000)
		r.run(50 * ms)
	}
	if p := a.peer(b); len(a.plug.queries) > 12 || a.dropped(drop.NoPath) == 0 || !strings.Contains(p.LastError, "no path") {
		t.Errorf("%d queries in 5 s, and the peer is %+v", len(a.plug.queries), p)
	}
	r.subnet.ports = append(r.subnet.ports, b.plug)
	r.both(t, a, b, 2*time.Second)
}

// routedPair has a router between its hosts, which sends from its second LID.
func routedPair(t *testing.T, adjust func(*settings), routerA, routerB []verbs.LID) (r *rig, a, b *node) {
	r = settled(t, newSubnetRig(1))
	near, far := r.subnet, newSimSubnet(r.subnet.fabric, 2)
	near.router, far.router = routerA, routerB
	ibswitch.Route(near.Switch, []verbs.LID{2, 3}, far.Switch, routerB)
	r.subnet = far
	b = r.add(adjust)
	r.subnet = near
	a = r.add(adjust, func(s *settings) { s.Neighbors = map[netip.Addr]arp.Address{b.ip: b.ifc.Address()} })
	r.run(ms)
	r.meet(a, b)
	return r, a, b
}

func TestRouted(t *testing.T) {
	for name, adjust := range ways {
		t.Run(name, func(t *testing.T) {
			r, a, b := routedPair(t, adjust, []verbs.LID{2, 3}, []verbs.LID{4, 5})
			if r.both(t, a, b, 50*ms); a.Mode == Datagram {
				return
			}
			for n, want := range map[*node]verbs.LID{a: 3, b: 5} {
				other, q := map[*node]*node{a: b, b: a}[n], n.plug.queries
				if len(q) != 2 || q[0].DLID != 0 || q[1].DLID != want {
					t.Errorf("%v asked for %+v", n.ip, q)
				}
				for _, c := range []*cardRC{n.connection(other), n.connections(other, false)[0]} {
					if path := c.params.Path; path.DLID != want || path.HopLimit != 9 || path.TrafficClass != 8 || path.FlowLabel != 7 {
						t.Errorf("%v connects by %+v", n.ip, path)
					}
				}
			}
		})
	}
}

func TestRouterTakesAnotherLID(t *testing.T) {
	lids := []verbs.LID{4, 5}
	r, a, b := routedPair(t, asIs, []verbs.LID{2, 3}, lids)
	r.both(t, a, b, 50*ms)
	slices.Reverse(lids)
	if r.both(t, a, b, 2*time.Second); b.dropped(drop.WrongSource) == 0 {
		t.Error("the card took packets from a LID that its QP was not connected to")
	}
}

func TestRouterThatTheSADoesNotKnow(t *testing.T) {
	r, a, b := routedPair(t, asIs, []verbs.LID{2}, []verbs.LID{4, 5})
	a.send(b, 0, 1, 100)
	r.run(50 * ms)
	a.send(b, 1, 1, 100)
	r.run(50 * ms)
	expect(t, b, []int{0, 1})
	if p := a.peer(b); p.State != PeerDatagram || !strings.Contains(p.LastError, "router at LID 3") {
		t.Errorf("the peer is %+v", p)
	}
}
