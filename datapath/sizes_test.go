package datapath

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/gso"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// deliver sends one packet that may not be fragmented, and returns in how many pieces all of it has come after a wait, or 0.
func (r *rig) deliver(from, to *node, dst netip.Addr, size int, wait time.Duration) (pieces int) {
	p, mac := from.datagram(dst, r.random.Uint32(), size, dontFragment), to.mac
	if dst.IsMulticast() {
		mac = packet.MulticastMAC(dst)
	}
	to.inbox = nil
	from.sendIP(mac, p)
	r.run(wait)
	var data []byte
	for _, piece := range to.inbox {
		data = append(data, piece[packet.IPv4HeaderLen:]...)
	}
	if !bytes.Equal(data, p[packet.IPv4HeaderLen:]) {
		return 0
	}
	return len(to.inbox)
}

// inBandPayload returns what a packet carries in-band, if anything.
func inBandPayload(p underlay.Packet) []byte {
	var h roce.Header
	wire, err := h.Parse(p.Data)
	if err != nil || h.Opcode != roce.UDSend || h.DestQPN == verbs.GSIQPN || tx.Type(wire) != packet.InBandCM {
		return nil
	}
	return wire[tx.HeaderLen:]
}

// isProbe reports whether a packet is a probe or its reply.
func isProbe(p underlay.Packet) bool { return inBandPayload(p) != nil && inBandPayload(p)[0] >= 0x80 }

// flow sends a large packet each 100 ms, and requires that all arrive. It returns the longest that one took.
func (r *rig) flow(t *testing.T, a, b *node, d time.Duration) (slowest time.Duration) {
	t.Helper()
	b.take()
	for end := r.now.Add(d); r.now.Before(end); r.run(100 * ms) {
		start := r.now
		for a.send(b, 0, 1, 9000); len(b.inbox) == 0 && r.now.Sub(start) < 2*time.Second; {
			r.run(ms)
		}
		expect(t, b, series(0, 1))
		slowest = max(slowest, r.now.Sub(start))
	}
	return slowest
}

func TestPathMTUStepsDownAndUpAgain(t *testing.T) {
	for cause, told := range map[string]bool{"silently drops": false, "the kernel knows": true} {
		r, a, b := pair(t, asIs, asIs)
		r.until(t, a, b)
		for range 4 {
			r.MTU, r.TellsMTU = 1500, told
			r.flow(t, a, b, time.Second)
			if p := a.peer(b); p.PathMTU != 1024 || !strings.Contains(p.LastError, cause) || !strings.Contains(p.LastError, "4176") {
				t.Fatalf("the peer is %+v", p)
			}
			for _, c := range []struct{ hop, want int }{{1500, 1024}, {3000, 2048}, {0, 4096}} {
				r.MTU = c.hop
				if slowest, p := r.flow(t, a, b, 8*time.Second), a.peer(b); slowest > 2*ms || p.PathMTU != c.want {
					t.Fatalf("a packet took %v; want a path MTU of %d: %+v", slowest, c.want, p)
				}
			}
		}
	}
}

// With ECMP, a connection may go by a narrow hop that the probes do not.
func TestProbesThatMisleadCostEverLess(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	r.Filter = func(p underlay.Packet) bool { return len(p.Data) < 1500 || isProbe(p) }
	r.flow(t, a, b, 130*time.Second)
	if stalls := a.status().Counters.RetryExceeded; stalls < 2 || stalls > 7 {
		t.Errorf("the full size has failed %d times", stalls)
	}
}

func TestPeerThatIgnoresProbes(t *testing.T) {
	r, a, b := pair(t, asIs, inDatagramMode)
	probes := 0
	r.Filter = func(p underlay.Packet) bool {
		if isProbe(p) {
			probes++
		}
		return !isProbe(p)
	}
	r.until(t, a, b)
	if pieces := r.deliver(a, b, b.ip, 4000, 30*ms); pieces != 4 {
		t.Errorf("the first came in %d pieces", pieces)
	}
	for range 120 {
		if pieces := r.deliver(a, b, b.ip, 4000, ms); pieces != 4 {
			t.Fatalf("a later one came in %d pieces", pieces)
		}
		r.run(time.Second)
	}
	if probes > 2*12 {
		t.Errorf("it was sent %d probes", probes)
	}
}

func TestConnectionTriesTheFullSizeWhereProbesAreIgnored(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.Filter, r.MTU = func(p underlay.Packet) bool { return !isProbe(p) }, 1500
	r.until(t, a, b)
	r.flow(t, a, b, time.Second)
	narrow := a.peer(b).PathMTU
	r.MTU = 0
	for range 22 {
		r.run(30 * time.Second)
		r.flow(t, a, b, ms)
	}
	if wide := a.peer(b).PathMTU; narrow != 1024 || wide != 4096 {
		t.Errorf("the path MTU went from %d to %d", narrow, wide)
	}
}

// With so few retries the engine is like a card, which cannot tell why its packets are lost.
func TestProbesFindTheHopThatAConnectionCannot(t *testing.T) {
	r, a, b := pair(t, func(s *settings) { s.Retry = 1 }, asIs)
	r.until(t, a, b)
	r.MTU = 1500
	a.send(b, 0, 1, 9000)
	r.run(time.Second)
	if r.flow(t, a, b, time.Second); a.peer(b).PathMTU != 1024 || strings.Contains(a.peer(b).LastError, "path MTU") {
		t.Errorf("the peer is %+v", a.peer(b))
	}
}

func TestDatagramsFollowThePath(t *testing.T) {
	group := netip.MustParseAddr("239.1.2.3")
	rapid.Check(t, func(rt *rapid.T) {
		r := newRig(1)
		defer r.close()
		a, b := r.add(inDatagramMode), r.add(inDatagramMode)
		r.meet(a, b)
		r.Delay = rapid.SampledFrom([]time.Duration{20 * time.Microsecond, 5 * ms, 100 * ms}).Draw(rt, "delay")
		wait := 100*ms + r.Delay
		for range 3 {
			r.MTU = rapid.SampledFrom([]int{0, 400, 576, 1280, 1500, 3000, 4100}).Draw(rt, "hop")
			dst := rapid.SampledFrom([]netip.Addr{b.ip, group}).Draw(rt, "to")
			// Only a hop that narrows under a flow, or is below the base, loses any.
			if r.MTU != 0 && r.MTU < 1280 {
				r.run(30 * time.Second)
			} else if rapid.Bool().Draw(rt, "idle") {
				r.run(4 * time.Second)
				if r.deliver(a, b, dst, 4092, wait) == 0 {
					rt.Fatal("the first is lost")
				}
			}
			for end := r.now.Add(2500 * ms); r.now.Before(end); {
				r.deliver(a, b, dst, 4092, wait)
			}
			for range 5 {
				size := rapid.IntRange(24, 4092).Draw(rt, "size")
				if pieces := r.deliver(a, b, dst, size, wait); pieces == 0 || r.MTU == 0 && dst == b.ip && pieces != 1 {
					rt.Fatalf("%d bytes came in %d pieces", size, pieces)
				}
			}
		}
		if n := a.dropped(drop.TooBig); n != 0 {
			rt.Fatalf("the host was told %d times", n)
		}
	})
}

func TestFirstDatagramCrossesAHopBelowTheBase(t *testing.T) {
	r, a, b := pair(t, inDatagramMode, inDatagramMode)
	r.MTU = 576
	if pieces := r.deliver(a, b, b.ip, 900, 10*ms); pieces != 2 {
		t.Errorf("it came in %d pieces", pieces)
	}
}

func TestLossIsNoNarrowPath(t *testing.T) {
	r, a, b := pair(t, inDatagramMode, inDatagramMode)
	r.until(t, a, b)
	r.Loss, r.Duplicate, r.Reorder, r.Jitter = 0.03, 0.03, 0.03, ms
	for range 1000 {
		r.deliver(a, b, b.ip, 4092, 200*ms)
		if p := a.peer(b); p.PathMTU != 4096 {
			t.Fatalf("the peer is %+v", p)
		}
	}
}

func TestTCPIsSegmentedForANarrowPath(t *testing.T) {
	r, a, b := pair(t, inDatagramMode, func(s *settings) { s.Mode, s.NoOffload = Datagram, true })
	r.MTU = 1500
	r.until(t, a, b)
	host, p := b.offload(tuntap.Virtio{}), gso.Shape{}.Build(4000, 60000)
	a.sendOffloaded(b.mac, p)
	r.run(100 * ms)
	headers := len(p.Segments[0]) - 4000
	if want := (gso.Shape{}).Build(1020-headers, 60000).Segments; !samePackets(host.packets, want) {
		t.Errorf("%d packets came, and not gopacket's %d", len(host.packets), len(want))
	}
}

// The host sends nothing once it has been told, since its large packets fail at once.
func TestHostForgetsTooBigWhenItsCauseEnds(t *testing.T) {
	for name, c := range map[string]struct {
		before func(*settings)
		mtu    int
	}{
		"datagram mode": {inDatagramMode, 4092},
		"a lower MTU":   {func(s *settings) { s.mtu = 9000 }, 9000},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, asIs, c.before)
			r.until(t, a, b)
			r.run(2 * time.Second)
			a.inbox, a.forgettings = nil, 0
			a.send(b, 0, 1, 30000)
			r.run(20 * time.Second)
			told := slices.ContainsFunc(a.inbox, func(p packet.IP) bool { return int(binary.BigEndian.Uint16(p[26:])) == c.mtu })
			if !told || a.forgettings != 0 {
				t.Fatalf("the host was told: %v, and has forgotten %d times", told, a.forgettings)
			}
			b.port.control.leave()
			r.run(ms)
			b.kill()
			b.Mode, b.mtu = Connected, MaxMTU
			b.start(0)
			if r.run(time.Minute); a.forgettings != 1 {
				t.Errorf("it has forgotten %d times, and the peer is %+v", a.forgettings, a.peer(b))
			}
			if err := r.settle(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestHostForgetsThatAPeerWasTakenForAKernel(t *testing.T) {
	inBand := func(s *settings) { s.cm = InBand }
	r, a, b := pair(t, inBand, inBand)
	r.Filter, a.forgettings = func(p underlay.Packet) bool { return inBandPayload(p) == nil }, 0
	for end := r.now.Add(10 * time.Second); a.dropped(drop.TooBig) == 0; r.run(100 * ms) {
		if a.send(b, 0, 1, 30000); r.now.After(end) {
			t.Fatalf("the host was not told: %+v", a.peer(b))
		}
		b.send(a, 0, 1, 100)
	}
	r.Filter = nil
	if r.run(time.Minute); a.forgettings != 1 || r.deliver(a, b, b.ip, 30000, 10*ms) != 1 {
		t.Errorf("it has forgotten %d times, and the peer is %+v", a.forgettings, a.peer(b))
	}
}
