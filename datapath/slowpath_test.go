package datapath

import (
	"fmt"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/netsim"
)

// Light traffic teaches the QPs the round trip of an empty path. Then bulk comes in bursts, one way and both, and flows of other classes wait behind it.
func TestSlowAndLongPathsKeepTheirQPs(t *testing.T) {
	const megabit = 1_000_000 / 8
	type path struct {
		roundTrip   time.Duration
		rate, queue int
	}
	paths := []path{{ms, megabit, 64 << 10}, {ms, megabit, 256 << 10}, {50 * ms, megabit, 128 << 10}, {800 * ms, megabit, 128 << 10}}
	for _, roundTrip := range []time.Duration{135 * ms, 270 * ms, 403 * ms, 540 * ms, 675 * ms, 800 * ms} { // just past each repeat of the REQ
		paths = append(paths, path{roundTrip: roundTrip})
	}
	for _, p := range paths {
		for _, count := range []int{1, 4} {
			t.Run(fmt.Sprint(p, count), func(t *testing.T) {
				r, a, b := pair(t, workers(count), workers(count))
				r.Delay = p.roundTrip / 2
				for _, n := range r.nodes {
					r.Link(n.underlay).Ingress = netsim.Bottleneck{Rate: p.rate, Queue: p.queue}
				}
				for step := range 200 {
					for _, way := range [][2]*node{{a, b}, {b, a}} {
						from, to := way[0], way[1]
						from.sendIP(to.mac, from.flowPacket(to.ip, step%manyFlows, step, 100))
						if step >= 50 && step%50 < 20 && (from == a || step >= 100) {
							from.sendIP(to.mac, from.flowPacket(to.ip, step/50, step, 60000))
						}
					}
					r.run(100 * ms)
				}
				r.run(10 * time.Second)
				for _, n := range r.nodes {
					s, bytes := n.status(), 0
					for _, ip := range n.inbox {
						bytes += len(ip)
					}
					t.Logf("%v got %d bytes, and sent %d packets again", n.ip, bytes, *s.Counters.Retransmits)
					if s.Counters.RetryExceeded+s.Counters.Reconnects > 0 || bytes < 8*60000 {
						t.Errorf("%v got %d bytes and lost %d QPs: %s", n.ip, bytes, s.Counters.RetryExceeded, s.Peers[0].LastError)
					}
				}
			})
		}
	}
}
