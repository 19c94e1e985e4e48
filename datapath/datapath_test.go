package datapath

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/conn"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const ms = time.Millisecond

// The limits that the parts keep to themselves.
const (
	peerQueue, maxUnresolved         = 768, 64
	maxClaims, maxSnooped, paceSlots = 256, 1024, 64
	evictionTries                    = 16
	questionEvery                    = 250 * time.Microsecond
	minRefusal, maxRepair            = time.Second, 2 * time.Second
	minPathMTUHold, handleLife       = 10 * time.Minute, time.Minute
	snoopLife, leaveLife             = 260 * time.Second, 5 * time.Second
)

func asIs(*settings)             {}
func inDatagramMode(s *settings) { s.Mode = Datagram }
func inBand(s *settings)         { s.cm = InBand }
func slowSetup(s *settings)      { s.slow = true }

func classless(s *settings) { s.Workers, s.classless = 1, true }

func workers(count int) func(*settings) {
	return func(s *settings) { s.Workers, s.classless = count, false }
}

func wholeWindows(s *settings) { s.SRQ.Policy = srq.Windows }

func fixedSRQ(size int) func(*settings) {
	return func(s *settings) { s.SRQ = srq.Config{Policy: srq.Fixed, Size: size} }
}

// pair returns two hosts that know each other's MAC. When the test ends, all their buffers must come back.
func pair(t *testing.T, adjustA, adjustB func(*settings)) (r *rig, a, b *node) {
	r = newRig(1)
	a, b = r.add(adjustA), r.add(adjustB)
	r.meet(a, b)
	t.Cleanup(func() {
		defer r.close()
		if err := r.settle(); err != nil {
			t.Error(err)
		}
	})
	return r, a, b
}

func expect(t *testing.T, n *node, want []int) {
	t.Helper()
	if got := n.take(); !slices.Equal(got, want) {
		t.Fatalf("%v got packets %v, want %v", n.ip, got, want)
	}
}

func TestLargePacketsGoOverRC(t *testing.T) {
	for name, c := range map[string][2]func(*settings){
		"qp1": {asIs, asIs}, "slow set-up": {slowSetup, slowSetup},
		"in-band": {inBand, inBand}, "mixed transports": {inBand, asIs},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, c[0], c[1])
			a.send(b, 0, 100, MaxMTU)
			b.send(a, 100, 100, MaxMTU)
			r.run(50 * ms)
			if want := a.datagram(b.ip, 0, MaxMTU, dontFragment); len(b.inbox) == 0 || !bytes.Equal(b.inbox[0], want) {
				t.Fatal("the first packet did not arrive whole")
			}
			expect(t, b, series(0, 100))
			expect(t, a, series(100, 100))
			if p := a.peer(b); p.Transport != RC || p.State != PeerConnected || p.MTU != MaxMTU || p.PathMTU != 4096 {
				t.Errorf("peer is %+v", p)
			}
			if got, want := a.ifc.Address().RC(), a.cm != InBand; got != want {
				t.Errorf("RC flag is %v with transport %q", got, a.cm)
			}
		})
	}
}

func TestSmallPacketsDoNotWaitForTheConnection(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	a.send(b, 0, 1, 100)
	r.run(r.Delay)
	expect(t, b, []int{0})
}

func TestDatagramPeer(t *testing.T) {
	r, a, b := pair(t, asIs, inDatagramMode)
	a.send(b, 0, 1, 4092)
	r.run(time.Second)
	expect(t, b, []int{0})
	if p := a.peer(b); p.Transport != UD || p.State != PeerDatagram || p.MTU != 4092 {
		t.Errorf("peer is %+v", p)
	}

	a.send(b, 1, 1, 4093)
	r.run(ms)
	const icmp, unreachable, needsFragmenting = 1, 3, 4
	if len(a.inbox) != 1 || len(b.inbox) != 0 {
		t.Fatalf("%d answers to a packet that is too big, and %d deliveries", len(a.inbox), len(b.inbox))
	}
	if p := a.inbox[0]; p[9] != icmp || p[20] != unreachable || p[21] != needsFragmenting || binary.BigEndian.Uint16(p[26:]) != 4092 {
		t.Errorf("the answer is % x", p[:28])
	}

	whole := a.datagram(b.ip, 2, 20000, 0)
	a.sendIP(b.mac, whole)
	r.run(ms)
	if got := reassemble(b.inbox); len(b.inbox) != 5 || !bytes.Equal(got, whole[20:]) {
		t.Errorf("%d fragments, with %d bytes", len(b.inbox), len(got))
	}
}

// The peer is frozen, and so ignores an in-band request as a kernel does.
func TestLargePacketDoesNotWaitOutAProbe(t *testing.T) {
	r, a, b := pair(t, inBand, inDatagramMode)
	b.frozen = true
	a.send(b, 0, 1, 20000)
	r.run(conn.ProbeWait - ms)
	if sent := a.status().Traffic[UD].Sent.Packets; sent != 1 {
		t.Errorf("%d datagrams left before an ipoibd had its time to answer", sent)
	}
	r.run(2 * ms)
	b.frozen = false
	r.run(ms)
	if whole := a.datagram(b.ip, 0, 20000, dontFragment); !bytes.Equal(reassemble(b.inbox), whole[20:]) || len(a.inbox) > 0 {
		t.Errorf("the peer got %d fragments, and the host %d answers", len(b.inbox), len(a.inbox))
	}
}

func reassemble(fragments []packet.IP) (payload []byte) {
	for _, f := range fragments {
		payload = append(payload, f[20:]...)
	}
	return payload
}

func TestConnectionTakesTheReceiversMTU(t *testing.T) {
	r, a, b := pair(t, asIs, func(s *settings) { s.mtu = 9000 })
	a.send(b, 0, 1, 9000)
	a.send(b, 1, 1, 9001)
	r.run(ms)
	expect(t, b, []int{0})
	if len(a.inbox) != 1 || binary.BigEndian.Uint16(a.inbox[0][26:]) != 9000 || a.dropped(drop.TooBig) != 1 {
		t.Errorf("the sender was told %v", a.inbox)
	}
}

func TestLargeMulticastReachesOthersAlone(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	c, stranger := r.add(inDatagramMode), r.add(func(s *settings) { s.PKey = 0x8001 })
	group := netip.MustParseAddr("239.1.2.3")
	whole := a.datagram(group, 0, 30000, dontFragment)
	a.sendIP(packet.MulticastMAC(group), whole)
	r.run(ms)
	for _, n := range []*node{b, c} {
		if !bytes.Equal(reassemble(n.inbox), whole[20:]) {
			t.Errorf("%v did not get it whole", n.ip)
		}
	}
	if len(a.inbox)+len(stranger.inbox) > 0 {
		t.Errorf("the sender got %d packets, and another partition %d", len(a.inbox), len(stranger.inbox))
	}
}

func TestRNRExhaustionReplacesTheQP(t *testing.T) {
	r, a, b := pair(t, asIs, fixedSRQ(4))
	a.send(b, 0, 1, 9000)
	r.run(10 * ms)
	b.frozen = true
	a.send(b, 1, 20, 9000)
	r.run(100 * ms)
	if c := a.status().Counters; c.RNRRetryExceeded != 1 || *c.RNRNaksReceived != 7 {
		t.Fatalf("%d QPs ran out, after %d RNR NAKs", c.RNRRetryExceeded, *c.RNRNaksReceived)
	}
	b.frozen = false
	r.run(200 * ms)
	expect(t, b, series(0, 21))
	if p := a.peer(b); a.status().Counters.Reconnects != 1 || p.State != PeerConnected || p.LastError != "IBV_WC_RNR_RETRY_EXC_ERR" {
		t.Errorf("after %d reconnects the peer is %+v", a.status().Counters.Reconnects, p)
	}
}

func TestSilentPeerHoldsNeitherOthersNorMemory(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	c := r.add()
	r.meet(a, c)
	a.send(b, 0, 1, 9000)
	r.run(10 * ms)
	r.Filter = func(p underlay.Packet) bool { return p.Dst != b.underlay }
	a.send(b, 1, 3000, 9000)
	a.send(c, 0, 200, 9000)
	r.run(20 * ms)
	expect(t, c, series(0, 200))
	if held, refused := a.slotsOut(), a.dropped(drop.QueueFull); held != peerQueue || refused != 3000-peerQueue {
		t.Errorf("%d packets held and %d refused", held, refused)
	}
	r.run(2 * time.Second)
	if held, expired := a.slotsOut(), a.dropped(drop.Expired); held != 0 || expired != peerQueue || a.status().Counters.RetryExceeded != 1 {
		t.Errorf("%d packets held, %d expired, %d QPs ran out", held, expired, a.status().Counters.RetryExceeded)
	}
}

// until sends a large packet every 10 ms, and returns how long it took for one to arrive.
func (r *rig) until(t *testing.T, from, to *node) time.Duration {
	t.Helper()
	start := r.now
	for to.take(); len(to.inbox) == 0; r.run(10 * ms) {
		if r.now.Sub(start) > time.Minute {
			t.Fatalf("nothing gets through: %+v", from.status().Peers)
		}
		from.send(to, 0, 1, min(9000, from.ifc.DefaultMTU(), to.ifc.DefaultMTU()))
	}
	return r.now.Sub(start)
}

func TestRestart(t *testing.T) {
	for name, c := range map[string]struct {
		adjust  func(*settings)
		earlier int
		within  time.Duration
	}{
		"same address":           {asIs, 0, 700 * ms},
		"new QPN":                {asIs, 1, time.Second},
		"new QPN, in-band":       {inBand, 1, 2500 * ms},
		"new QPN, datagram mode": {inDatagramMode, 1, 2500 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, c.adjust, c.adjust)
			r.until(t, a, b)
			r.until(t, b, a)
			oldMAC, heard := b.mac, a.arpsHeard
			b.kill()
			b.start(c.earlier)
			r.run(ms)
			if a.arpsHeard != heard || (b.mac == oldMAC) != (c.earlier == 0) {
				t.Fatalf("%d ARP packets at the start; MAC %v became %v", a.arpsHeard-heard, oldMAC, b.mac)
			}
			if took := r.until(t, a, b); took > c.within {
				t.Errorf("traffic is back after %v", took)
			}
			if n := a.dropped(drop.TooBig); n > 0 {
				t.Errorf("the host was told %d times to lower its path MTU", n)
			}
		})
	}
}

func TestFrameForAForgottenMACLeadsToARequest(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.run(neigh.PeerLife + time.Second)
	if n := len(a.peers().All()); n != 0 {
		t.Fatalf("%d peers are remembered", n)
	}
	a.send(b, 0, 3, MaxMTU)
	r.run(5 * ms)
	expect(t, b, series(0, 3))
}

func TestPeerWithoutAQPGetsDatagrams(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	c := r.add()
	r.meet(a, c)
	r.until(t, a, c)
	a.card.exhausted = true
	a.send(b, 0, 2, 1000)
	r.run(ms)
	expect(t, b, series(0, 2))
	if p := a.peer(b); p.State != PeerDatagram || !strings.Contains(p.LastError, "out of QPs") || a.peer(c).State != PeerConnected {
		t.Errorf("peers are %+v", a.status().Peers)
	}
	a.card.exhausted = false
	if took := r.until(t, a, b); took < minRefusal-10*ms || a.peer(b).State != PeerConnected {
		t.Errorf("after %v the peer is %+v", took, a.peer(b))
	}
}

func TestPeerTableIsBounded(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	for n := range neigh.MaxPeers + 1000 {
		address := a.ifc.Address()
		address.QPN, address.GID = verbs.QPN(100+n), b.ifc.Address().GID
		a.peers().Learn(r.now, address)
	}
	if n := len(a.peers().All()); n != neigh.MaxPeers || a.peer(b).State != PeerConnected {
		t.Errorf("%d peers, of which the real one is %v", n, a.peer(b).State)
	}
}

func TestStatusCountsWhatCannotBeCarried(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	const lldp = 0x88cc
	a.outbox = append(a.outbox,
		frame{packet.Ethernet{Dst: b.mac, Type: lldp}, make([]byte, 50)},
		frame{packet.Ethernet{Dst: b.mac, Type: packet.IPv4}, []byte{0x45}})
	a.sendIP(packet.MAC{2, 0, 0, 0, 0, 9}, a.datagram(b.ip, 0, 100, 0))
	r.run(2 * time.Second)
	for _, why := range []drop.Reason{drop.UnsupportedProtocol, drop.BadFrame, drop.UnknownNeighbor} {
		if n := a.dropped(why); n != 1 {
			t.Errorf("%v is %d", why, n)
		}
	}
}
