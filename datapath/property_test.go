package datapath

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
)

// Whatever befalls the hosts and the network, only whole packets arrive, and at
// the right host. Afterwards all pairs talk again, and then everything is given back.
func TestAnyHistoryHeals(t *testing.T) {
	t.Run("RoCE", func(t *testing.T) { anyHistoryHeals(t, newRig) })
	t.Run("InfiniBand", func(t *testing.T) { anyHistoryHeals(t, newSubnetRig) })
}

func anyHistoryHeals(t *testing.T, newRig func(seed uint64) *rig) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(rapid.Uint64().Draw(t, "seed"))
		defer r.close()
		r.lag = rapid.SampledFrom([]time.Duration{0, time.Microsecond, 100 * time.Microsecond}).Draw(t, "lag")
		count := rapid.SampledFrom([]func(*settings){workers(1), workers(2), workers(4), classless})
		for range 3 {
			r.add(append(rapid.SliceOfN(rapid.SampledFrom([]func(*settings){
				asIs, inBand, slowSetup, fixedSRQ(2), wholeWindows, pushingBack, func(s *settings) { s.PathMTU = verbs.MTU1024 }, func(s *settings) { s.RNRRetry, s.Retry = 0, 0 },
			}), 0, 2).Draw(t, "settings"), count.Draw(t, "workers"))...)
		}
		r.run(10 * ms)
		for i, n := range r.nodes {
			r.meet(n, r.nodes[(i+1)%3])
			r.run(10 * ms)
		}
		anyNode := rapid.Custom(func(t *rapid.T) int { return rapid.IntRange(0, 2).Draw(t, "host") })
		chance := rapid.SampledFrom([]float64{0, 0, 0.01, 0.2, 1})
		var sent []packet.IP
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				at := anyNode.Draw(t, "from")
				from, to := r.nodes[at], r.nodes[(at+rapid.IntRange(1, 2).Draw(t, "to"))%3]
				size := rapid.SampledFrom([]int{28, 4092, 4093, 20000}).Draw(t, "size")
				for range rapid.IntRange(1, 10).Draw(t, "count") {
					sent = append(sent, from.flowPacket(to.ip, r.random.IntN(manyFlows), len(sent), size))
					from.sendIP(from.neighbors[to.ip], sent[len(sent)-1])
				}
			},
			"wait": func(t *rapid.T) {
				r.run(rapid.SampledFrom([]time.Duration{0, 30 * time.Microsecond, ms, 50 * ms, time.Second, 3 * time.Minute}).Draw(t, "for"))
			},
			"faults": func(t *rapid.T) {
				if r.subnet != nil {
					r.subnet.upset(t, r.nodes[anyNode.Draw(t, "host")].plug)
					return
				}
				r.Faults = netsim.Faults{Delay: r.Delay, Jitter: 3 * ms, Loss: chance.Draw(t, "loss"), Duplicate: chance.Draw(t, "duplicate") / 2, Reorder: chance.Draw(t, "reorder")}
			},
			"freeze or thaw": func(t *rapid.T) {
				n := r.nodes[anyNode.Draw(t, "host")]
				n.frozen = !n.frozen
			},
			"run out of QPs, or recover": func(t *rapid.T) {
				c := r.nodes[anyNode.Draw(t, "host")].card
				c.exhausted = !c.exhausted
			},
			"restart": func(t *rapid.T) {
				n := r.nodes[anyNode.Draw(t, "host")]
				n.kill()
				count.Draw(t, "workers")(&n.settings)
				n.start(rapid.IntRange(0, 1).Draw(t, "earlier QPs"))
			},
			"": func(t *rapid.T) {
				for _, n := range r.nodes {
					for _, p := range n.inbox {
						const icmp = 1
						if p[9] != icmp && (p.Dst() != n.ip || !isPartOf(p, sent)) {
							t.Fatalf("%v got a packet that was not sent to it: % x", n.ip, p[:24])
						}
					}
					n.inbox = nil
					if s := n.status(); s.Drops[drop.BadCredit.String()] > 0 || s.SRQ.Policy == srq.Credits && *s.Counters.RNRNaksSent > 0 {
						t.Fatalf("credits have failed %v: %+v, %v", n.ip, s.Counters, s.Drops)
					}
				}
			},
		})

		r.Faults = netsim.Faults{Delay: r.Delay}
		if r.subnet != nil {
			r.subnet.heal()
		}
		for _, n := range r.nodes {
			n.frozen, n.card.exhausted = false, false
		}
		r.run(time.Minute)
		for i, from := range r.nodes {
			to := r.nodes[(i+1)%3]
			for tries := 0; !arrives(r, from, to); tries++ {
				if tries == 10 {
					t.Fatalf("%v does not reach %v: %+v", from.ip, to.ip, from.status().Peers)
				}
			}
		}
		if err := r.settle(); err != nil {
			t.Fatal(err)
		}
	})
}

// isPartOf reports whether p is one of sent, or a fragment of one.
func isPartOf(p packet.IP, sent []packet.IP) bool {
	const more, offsetMask = 0x2000, 0x1fff
	field := binary.BigEndian.Uint16(p[6:])
	if field&(more|offsetMask) == 0 {
		return bytes.Equal(p, sent[serialOf(p)])
	}
	at := 20 + 8*int(field&offsetMask)
	return slices.ContainsFunc(sent, func(whole packet.IP) bool {
		return whole.Dst() == p.Dst() && at < len(whole) && bytes.HasPrefix(whole[at:], p[20:])
	})
}

// arrives reports whether a packet of every flow, too large for a datagram, gets through whole in half a second.
func arrives(r *rig, from, to *node) bool {
	to.inbox = nil
	missing := map[int]bool{}
	for flow := range manyFlows {
		missing[flow] = true
		from.sendIP(from.neighbors[to.ip], from.flowPacket(to.ip, flow, 0, 9000))
	}
	r.run(500 * ms)
	for _, p := range to.inbox {
		if len(p) == 9000 {
			delete(missing, flowOf(p))
		}
	}
	return len(missing) == 0
}

// FuzzPackets gives a connected host any frame from its TAP, and any datagram from its peer.
func FuzzPackets(f *testing.F) {
	s := stack{ip: netip.MustParseAddr("198.51.100.1")}
	s.sendARP(arpRequest, packet.Broadcast, s.ip)
	f.Add(uint16(packet.ARP), s.outbox[0].payload, true)
	f.Add(uint16(packet.IPv4), []byte(s.datagram(s.ip, 0, 5000, 0)), true)
	f.Add(uint16(packet.IPv6), append([]byte{0x60}, make([]byte, 39)...), false)
	f.Add(uint16(packet.InBandCM), append([]byte{1, 7, 2, 3, 16: 0, 0x10}, make([]byte, 238)...), false)
	f.Fuzz(func(t *testing.T, etherType uint16, payload []byte, multicast bool) {
		r, a, b := pair(t, workers(2), workers(2))
		eth := packet.Ethernet{Dst: b.mac, Src: a.mac, Type: packet.EtherType(etherType)}
		if multicast {
			eth.Dst = packet.Broadcast
		}
		a.outbox = append(a.outbox, frame{eth, payload})
		a.ifc.team.Send(eth, payload[:min(len(payload), 4092)])
		r.run(ms)
		r.meet(a, b)
		r.until(t, a, b)
	})
}
