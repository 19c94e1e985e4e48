package datapath

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/test/netsim"
)

func TestBrokenSegmentationIsFoundByRequestAndReply(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	r.until(t, b, a)
	r.Runs = netsim.RunsVanish
	var took time.Duration
	for range 30 {
		start := r.now
		for _, ends := range [][2]*node{{a, b}, {b, a}} {
			ends[1].take()
			for ends[0].send(ends[1], 0, 1, 100); len(ends[1].inbox) == 0; r.run(ms / 10) {
				if r.now.Sub(start) > time.Second {
					t.Fatal("a packet is lost")
				}
			}
		}
		took = r.now.Sub(start)
	}
	if why := a.peer(b).LastError + b.peer(a).LastError; took > ms || !strings.Contains(why, "tx-udp-segmentation") {
		t.Errorf("a round trip still takes %v; the errors are %q", took, why)
	}
}

func slowPair(t *testing.T) (r *rig, a, b *node) {
	r, a, b = pair(t, asIs, asIs)
	r.Link(b.underlay).Ingress = netsim.Bottleneck{Rate: 100e6 / 8, Queue: 64 << 10}
	r.until(t, a, b)
	b.take()
	return r, a, b
}

func TestPingPassesAFloodOnASlowPath(t *testing.T) {
	r, a, b := slowPair(t)
	a.send(b, 0, 2*peerQueue, 30000)
	r.run(100 * ms)
	a.send(b, 2*peerQueue, 100, 30000)
	a.send(b, 3*peerQueue, 1, 100) // of the same flow
	ping := a.datagram(b.ip, 4*peerQueue, 100, 0)
	ping[9]++
	a.sendIP(b.mac, ping)
	r.run(40 * ms)
	got := b.take()
	if !slices.Contains(got, 4*peerQueue) || slices.Contains(got, 3*peerQueue) {
		t.Errorf("got %v", got)
	}
}

func TestSmallPacketsKeepTheirOrderInEachFlow(t *testing.T) {
	r, a, b := slowPair(t)
	for serial := range uint32(3000) {
		p := a.datagram(b.ip, serial, []int{40, 1000, 2000, 20000}[r.random.IntN(4)], 0)
		p[9] = byte(200 + r.random.IntN(20))
		a.sendIP(b.mac, p)
		r.run(time.Duration(r.random.IntN(850)) * time.Microsecond)
	}
	r.run(time.Second)
	last, passed := map[byte]uint32{}, false
	for n, p := range b.inbox {
		if serialOf(p) < last[p[9]] {
			t.Fatalf("%d came after %d", serialOf(p), last[p[9]])
		}
		last[p[9]], passed = serialOf(p), passed || n > 0 && serialOf(p) < serialOf(b.inbox[n-1])
	}
	if !passed {
		t.Error("no packet passed another")
	}
}

func TestOnlyAStandingQueueLosesPackets(t *testing.T) {
	for waiting, drops := range map[int]bool{15: false, 60: true} { // about 70 and 290 ms
		r, a, b := slowPair(t)
		for range 400 {
			a.send(b, 0, waiting-a.slotsOut(), 60000)
			b.take()
			r.run(5 * ms)
		}
		if n := a.dropped(drop.Expired); n > 0 != drops {
			t.Errorf("with %d waiting, %d were dropped", waiting, n)
		}
	}
}
