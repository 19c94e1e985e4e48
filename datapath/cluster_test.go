package datapath

import (
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// Each host sends a large packet every 250 ms, and resolves as Linux does. The server stands still for 4 s once all have
// found it, as one does that is overrun. What the hosts send meanwhile must not grow, least of all their broadcasts, which each reach all.
func TestAClusterConnectsWithoutAStorm(t *testing.T) {
	const hosts, step = 250, 250 * ms
	r := newRig(1)
	defer r.close()
	server := r.add(workers(2))
	for range hosts {
		r.add(workers(1))
	}
	mads, broadcasts := 0, 0
	r.Filter = func(p underlay.Packet) bool {
		if carried(p) == packet.InBandCM {
			mads++
		} else if p.Dst.IsMulticast() {
			broadcasts++
		}
		return r.random.IntN(100) > 0
	}
	waiting, began := slices.Clone(r.nodes[1:]), r.now
	for n := 0; len(waiting) > 0; n++ {
		if r.now.Sub(began) > 10*time.Second {
			t.Fatalf("%d hosts have not reached the server", len(waiting))
		}
		server.frozen = n >= 1 && n <= 16
		for _, h := range waiting {
			if _, resolved := h.neighbors[server.ip]; resolved {
				h.send(server, 0, 1, 5000)
			} else if n%4 == 0 {
				h.sendARP(arpRequest, packet.Broadcast, server.ip)
			}
		}
		r.run(step)
		for _, ip := range server.inbox {
			waiting = slices.DeleteFunc(waiting, func(h *node) bool { return h.ip == ip.Src() })
		}
		server.inbox = nil
	}
	t.Logf("all had reached it after %v, with %d MADs and %d broadcasts", r.now.Sub(began), mads, broadcasts)
	if mads > 40*hosts || broadcasts > 6*hosts {
		t.Error("that is a storm")
	}
}
