package datapath

import (
	"net/netip"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
)

// ledgers returns the flows and the open windows that each of n's workers has.
func (n *node) ledgers() (all [4][2]int64) {
	for at, l := range n.ifc.team.Links() {
		s := l.Stats().SRQ
		all[at] = [2]int64{int64(s.Flows), s.OpenWindowBytes}
	}
	return all
}

// socket is the receiving side of a scripted connection that has announced a window.
func (e *tcpEnd) socket(window int) srq.Socket {
	return srq.Socket{
		Local: netip.AddrPortFrom(e.ip, uint16(e.port)), Remote: netip.AddrPortFrom(e.other.ip, uint16(e.other.port)),
		Next: e.other.next, Edge: e.other.next + uint32(window), MSS: segmentSize, Scale: windowScale,
	}
}

// openWindows opens many connections to b, each with another window.
func (r *rig) openWindows(a, b *node) (senders []*tcpEnd, sockets []srq.Socket) {
	for flow := range manyFlows {
		sender, receiver := r.handshakeFrom(a, b, layers.TCPPort(40000+flow))
		receiver.announce((4 + flow) << 18)
		senders, sockets = append(senders, sender), append(sockets, receiver.socket((4+flow)<<18))
	}
	r.run(10 * ms)
	return senders, sockets
}

func (n *node) expectLedgers(t *testing.T, when string, sockets []srq.Socket, pinned bool) {
	t.Helper()
	var want [4][2]int64
	for _, s := range sockets {
		at := int(packet.FlowHash(s.Local, s.Remote)) % n.Workers
		if pinned {
			at = 0
		}
		want[at][0]++
		want[at][1] += int64(s.Edge - s.Next)
	}
	if got := n.ledgers(); got != want {
		t.Fatalf("%s, the workers have these flows and windows: %v, want %v", when, got, want)
	}
}

func TestDataArrivesWhereItsWindowWasSeen(t *testing.T) {
	eachPairing(t, func(t *testing.T, adjustA, adjustB func(*settings)) {
		r, a, b := pair(t, adjustA, adjustB)
		b.expectAtHome(t, a)
		senders, sockets := r.openWindows(a, b)
		b.expectLedgers(t, "at first", sockets, a.classless)
		b.frozen = true
		const segments = 16
		for at, sender := range senders {
			sender.write(segments)
			sockets[at].Next += segments * segmentSize
		}
		r.run(50 * ms)
		b.frozen = false
		r.run(10 * ms)
		if len(b.inbox) != segments*manyFlows {
			t.Errorf("%d segments have come", len(b.inbox))
		}
		b.expectLedgers(t, "after the data", sockets, a.classless)
		unharmed(t, a, b)
	})
}

func TestLedgerFollowsAPeerThatIsPinnedAndUnpinned(t *testing.T) {
	r, a, b := pair(t, workers(2), workers(4))
	_, sockets := r.openWindows(a, b)
	for _, adjust := range []func(*settings){classless, workers(4), classless, workers(1)} {
		a.kill()
		adjust(&a.settings)
		a.start(0)
		r.until(t, a, b)
		b.expectLedgers(t, "after a restart", sockets, a.classless)
		if s := b.status().SRQ; s.UncoveredBytes != 0 || b.tap.pins[a.mac] != a.classless {
			t.Fatalf("the pins are %v, with %+v", b.tap.pins, s)
		}
		b.census(sockets)
		b.expectLedgers(t, "after a census", sockets, a.classless)
		sockets = sockets[1:]
		b.census(sockets)
		b.expectLedgers(t, "after a socket has gone", sockets, a.classless)
	}
}

func (n *node) census(sockets []srq.Socket) {
	n.rig.run(ms)
	must(0, n.ifc.ApplyCensus(n.rig.now, sockets, func(srq.Socket) bool { return true }))
	n.rig.run(ms)
}

// After a restart, only a census tells the scale of the host's windows.
func TestCensusGivesEachSocketToOneWorker(t *testing.T) {
	for _, adjust := range []func(*settings){workers(2), classless} {
		r, a, b := pair(t, adjust, workers(4))
		senders, sockets := r.openWindows(a, b)
		b.kill()
		b.start(0)
		b.census(sockets)
		b.expectLedgers(t, "before any packet", sockets, false)
		r.until(t, b, a)
		for at, sender := range senders {
			sender.other.announce(int(sockets[at].Edge - sockets[at].Next))
		}
		b.census(sockets)
		b.expectLedgers(t, "once the peer is known", sockets, a.classless)
		b.census(nil)
	}
}

func TestWorkersShareTheMemoryLimitAndGiveItBack(t *testing.T) {
	const limit, window = 128 << 20, 60 << 20
	r, a, b := pair(t, workers(4), func(s *settings) { s.Workers, s.SRQ.MemoryLimit, s.SRQ.Policy = 4, limit, srq.Windows })
	seen := map[int]bool{}
	for port := layers.TCPPort(40000); len(seen) < 4; port++ {
		_, receiver := r.handshakeFrom(a, b, port)
		seen[b.home(a, receiver.announce(window/2))] = true
		r.run(10 * ms)
		if s := b.status().SRQ; s.UncoveredBytes != 0 || s.MemoryBytes <= limit/2 || s.MemoryBytes > limit || s.MemoryLimitBytes != limit {
			t.Fatalf("with one window of more than a worker's share: %+v", s)
		}
		receiver.segment(layers.TCP{RST: true}, 0)
		r.run(20 * time.Second)
	}
}
