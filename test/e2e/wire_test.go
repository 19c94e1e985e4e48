package e2e

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/docker/go-units"
)

func TestTsharkDecodesAllTraffic(t *testing.T) {
	t.Parallel()
	for _, u := range underlays {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			nodes := u.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			c := startCapture(a, b)
			a.start("--peer " + b.outer)
			b.start("--path-mtu 512")
			for _, size := range []string{"0", "57", "58", "59", "3000", "65000"} {
				a.ping("-s " + size + " " + b.v4)
				a.ping("-s " + size + " " + b.v6)
			}
			a.ping("-L -s 8000 ff02::1%ibcm0")
			transfer(a, b, b.v4, 256*units.KiB)
			a.stop()
			b.stop()
			c.stop()

			const opcode, attribute, protocols = "infiniband.bth.opcode", "infiniband.mad.attributeid", "frame.protocols"
			seen := map[string]bool{}
			all := c.decode(t, "frame", "frame.number", opcode, attribute, protocols, "_ws.malformed")
			for _, r := range all {
				_, inner, ok := strings.Cut(r[protocols], ":udp:infiniband")
				if !ok || r["_ws.malformed"] != "" {
					t.Errorf("not InfiniBand, or malformed: %v", r)
				}
				seen["opcode "+r[opcode]], seen["MAD "+r[attribute]] = true, true
				for name := range strings.SplitSeq(inner, ":") {
					seen[name] = true
				}
			}
			t.Logf("%d packets", len(all))
			for _, want := range []string{
				"opcode 0", "opcode 1", "opcode 2", "opcode 4", "opcode 17", "opcode 100", // SEND first, middle, last and only; ACK; UD
				"MAD 0x0010", "MAD 0x0012", "MAD 0x0013", "MAD 0x0014", "MAD 0x0015", // REQ, REJ, REP, RTU, DREQ
				"arp", "icmp", "icmpv6", "ipv6.fraghdr", "tcp",
			} {
				if !seen[want] {
					t.Errorf("no %s among %v", want, slices.Sorted(maps.Keys(seen)))
				}
			}
		})
	}
}
