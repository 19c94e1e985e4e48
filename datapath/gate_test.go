package datapath

import (
	"encoding/binary"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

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
	for _, via := range []CMTransport{QP1, InBand} {
		by := func(s *settings) { s.cm = via }
		r, a, stranger := pair(t, by, by)
		a.send(stranger, 0, 1, 9000)
		stranger.send(a, 0, 1, 9000)
		r.run(10 * ms)
		expect(t, a, series(0, 1))

		a.ifc.SetHosts(Hosts{}, nil)
		r.run(ms)
		if p := stranger.peer(a); p.Connections > 0 || a.card.qps() > 0 {
			t.Fatalf("by %s, connections outlast the change: %+v", via, p)
		}
		r.run(2 * neigh.PeerLife)

		answers, heard, before := r.watch(a, stranger), a.arpsHeard, a.dropped(drop.NotAllowed)
		r.meet(stranger, a)
		stranger.peers().Learn(r.now, a.ifc.Address())
		stranger.send(a, 1, 1, 100)
		stranger.send(a, 2, 1, 9000)
		r.run(10 * ms)
		if got := a.dropped(drop.NotAllowed) - before; got != 3 || *answers > 0 || a.arpsHeard > heard || len(a.inbox)+len(a.peers().All())+sizeOf(a.port.control.conns, "conns") > 0 {
			t.Errorf("by %s: %d of ARP, a datagram and a REQ were counted, and %d answered: %+v", via, got, *answers, a.status())
		}

		a.ifc.SetHosts(Hosts{Peers: []netip.Addr{stranger.underlay}}, nil)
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
	a.ifc.SetHosts(only(b), nil)
	sent := r.watch(a, victim)
	request := make([]byte, arp.MaxRequestLen)
	kind, size, _ := arp.Request(request, victim.ifc.Address(), victim.ip, a.ip)
	b.ifc.team.Send(packet.Ethernet{Dst: packet.Broadcast, Type: kind}, request[:size])
	r.run(ms)
	a.neighbors[victim.ip] = victim.mac
	a.send(victim, 0, 1, 100)
	a.send(victim, 1, 1, 9000)
	if r.run(2 * time.Second); *sent > 0 || a.card.qps() > 0 {
		t.Errorf("%d packets went to it, and %d QPs were made", *sent, a.card.qps())
	}
}

// A REQ names its partition itself, whichever carries it.
func TestOnePartitionIsNoWayIntoAnother(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	closed, intruder := a.sibling(), b.sibling()
	a.ifc.SetHosts(only(b), nil)
	closed.ifc.SetHosts(Hosts{}, nil)
	intruder.neighbors[a.ip] = intruder.peers().Learn(r.now, closed.ifc.Address()).MAC
	r.Filter = func(p underlay.Packet) bool {
		const pkeyAt = 2
		binary.BigEndian.PutUint16(p.Data[pkeyAt:], uint16(verbs.DefaultPKey))
		return true
	}
	intruder.send(closed, 0, 1, 9000)
	if r.run(10 * ms); a.card.qps() > 0 || closed.dropped(drop.NotAllowed) == 0 {
		t.Errorf("%d QPs were made: %+v", a.card.qps(), closed.status())
	}
	closed.ifc.end(nil)
	intruder.ifc.end(nil)
}
