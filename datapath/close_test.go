package datapath

import (
	"context"
	"encoding/binary"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	wire "github.com/ipoibd/ipoibd/internal/wire/roce"
)

func TestEveryPeerIsToldWhenAllConnectionsEnd(t *testing.T) {
	const peers = 3000
	for name, end := range map[string]func(*crowd){
		"exit": func(c *crowd) {
			ctx, stop := context.WithCancel(t.Context())
			stop()
			c.hub.card.live = true
			must(0, c.hub.port.Run(ctx))
			c.close()
		},
		"removal": func(c *crowd) { c.hub.ifc.end(nil); c.run(20 * ms); c.close() },
		"a new MTU": func(c *crowd) {
			link := c.hub.ifc.link.state
			link.MTU = 9000
			c.hub.ifc.SetLink(link)
			c.run(20 * ms)
			c.close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(1)
			c := newCrowd(r, r.add(slowSetup))
			c.admit(peers)
			c.run(10 * ms)
			if got := c.hub.card.qps(); got != peers {
				t.Fatalf("%d connections", got)
			}
			c.now = c.now.Add(handleLife) // so that each DREQ needs a new address handle
			c.run(ms)
			c.now = c.now.Add(handleLife + time.Second)
			c.run(ms)

			told, wake := map[netip.Addr]bool{}, r.Filter
			r.Filter = func(p underlay.Packet) bool {
				const attributeAt, dreq = 16, 0x15
				var h wire.Header
				if mad, err := h.Parse(p.Data); err == nil && len(mad) > attributeAt+2 && binary.BigEndian.Uint16(mad[attributeAt:]) == dreq {
					told[p.Dst] = true
				}
				return wake(p)
			}
			end(c)
			if len(told) != peers {
				t.Errorf("%d of %d peers were told", len(told), peers)
			}
		})
	}
}
