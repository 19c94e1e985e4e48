package datapath

import (
	"encoding/binary"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// One worker sees the router forward a packet. Flows that never answer must find it on the others too.
func TestEveryWorkerLearnsOfARouter(t *testing.T) {
	const flows, packets = 8, 300
	r, a, b := pair(t, workers(4), workers(4))
	br := a.bridged()
	router, far := br.add(1), netip.MustParseAddr("203.0.113.1")
	router.sendARP(arpRequest, packet.Broadcast, b.ip)
	br.forward()
	r.run(50 * ms)

	p := (&stack{ip: far}).flowPacket(b.ip, 0, 0, 100)
	p[8], p[10], p[11] = 63, 0, 0 // the TTL, and the checksum
	binary.BigEndian.PutUint16(p[10:], packet.Checksum(p[:20]))
	router.sendIP(b.mac, p)
	br.forward()
	r.run(50 * ms)

	for flow := range flows {
		router.inbox = nil
		for n := range packets {
			b.sendIP(a.mac, b.flowPacket(far, flow, n, 100))
			r.run(ms)
		}
		if len(router.inbox) != packets {
			t.Errorf("flow %d: the router got %d of %d", flow, len(router.inbox), packets)
		}
	}
}

// Each peer without classes is pinned, which pauses the first worker.
func TestAStreamOfPinsLetsTrafficPass(t *testing.T) {
	const steps, sendEvery = 3000, 25
	c, old := crowdAround(t, workers(4))
	c.terms = cm.Interface{}
	flow := 0
	for c.hub.flowPacket(old.ip, flow, 0, 100).FlowHash()%4 != 0 {
		flow++
	}
	c.hub.sendIP(old.mac, c.hub.flowPacket(old.ip, flow, 0, 100))
	c.run(10 * ms)
	old.inbox, c.lag = nil, 200*time.Microsecond
	for n := range steps {
		if n%2 == 0 {
			c.add()
		}
		if n%sendEvery == 0 {
			c.hub.sendIP(old.mac, c.hub.flowPacket(old.ip, flow, n, 100))
		}
		c.step()
	}
	if sent := steps / sendEvery; len(old.inbox) < sent*9/10 {
		t.Errorf("%d of %d packets have passed", len(old.inbox), sent)
	}
}
