package datapath

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	wire "github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/netsim"
)

// carried returns the EtherType in a datagram, or [packet.InBandCM] for any MAD, or 0 for RC.
func carried(p underlay.Packet) packet.EtherType {
	var h wire.Header
	switch payload := must(h.Parse(p.Data)); {
	case !h.Opcode.IsDatagram():
		return 0
	case h.DestQPN == 1:
		return packet.InBandCM
	default:
		return packet.EtherType(payload[0])<<8 | packet.EtherType(payload[1])
	}
}

// keepSending has a send b a packet every 100 ms, for d or until done, and returns how long that took.
func (r *rig) keepSending(a, b *node, size int, d time.Duration, done func() bool) time.Duration {
	began := r.now
	for r.now.Sub(began) < d && (done == nil || !done()) {
		a.send(b, 0, 1, size)
		r.run(100 * ms)
	}
	return r.now.Sub(began)
}

// The traffic goes one way, so the peer never dials.
func TestDatagramsEndWithTheirCause(t *testing.T) {
	for name, c := range map[string]struct {
		set     func(r *rig, a, b *node, on bool)
		within  time.Duration
		tooBigs bool // the host may be told the datagram MTU
	}{
		"paused":      {func(_ *rig, _, b *node, on bool) { b.frozen = on }, 1200 * ms, false},
		"cut off":     {func(r *rig, _, _ *node, on bool) { r.Filter = func(underlay.Packet) bool { return !on } }, 1200 * ms, false},
		"no QP here":  {func(_ *rig, a, _ *node, on bool) { a.card.exhausted = on }, 4200 * ms, true},
		"no QP there": {func(_ *rig, _, b *node, on bool) { b.card.exhausted = on }, 4200 * ms, true},
		"its control loop stands": {func(r *rig, _, b *node, on bool) {
			b.loops[0].runsAt = r.now
			if on {
				b.loops[0].runsAt = r.now.Add(time.Hour)
			}
		}, 1200 * ms, true},
	} {
		for _, lasts := range []time.Duration{1500 * ms, 7 * time.Second, 2 * time.Minute} {
			t.Run(name+" for "+lasts.String(), func(t *testing.T) {
				r, a, b := pair(t, inBand, inBand)
				c.set(r, a, b, true)
				r.keepSending(a, b, 5000, lasts, nil)
				if state := a.peer(b).State; state != PeerDatagram || len(a.inbox) > 0 && !c.tooBigs {
					t.Errorf("the peer is %s, and the host has had %d answers", state, len(a.inbox))
				}
				c.set(r, a, b, false)
				if took := r.keepSending(a, b, 5000, 10*time.Minute, func() bool { return a.peer(b).State == PeerConnected }); took > c.within {
					t.Errorf("connected after %v", took)
				}
			})
		}
	}
}

func TestAKernelIsSeldomAskedAgain(t *testing.T) {
	r, a, b := pair(t, inBand, inDatagramMode)
	requests := 0
	r.Filter = func(p underlay.Packet) bool {
		if carried(p) == packet.InBandCM {
			requests++
			return false
		}
		return true
	}
	if took := r.keepSending(a, b, 5000, time.Minute, func() bool { return len(a.inbox) > 0 }); took > 3200*ms {
		t.Errorf("the host learned the datagram MTU after %v", took)
	}
	r.keepSending(a, b, 100, 5*time.Minute, nil)
	if requests > 7*8 {
		t.Errorf("it got %d MADs", requests)
	}
}

// TCP has backed off, and sends nothing more.
func TestTheFirstAndTheLastSegmentOutliveAnOutage(t *testing.T) {
	for _, size := range []int{100, 60000} {
		for _, outage := range []time.Duration{3 * time.Second, 25 * time.Second, 50 * time.Second} {
			r, a, b := pair(t, workers(2), workers(2))
			r.until(t, a, b)
			r.Filter = func(underlay.Packet) bool { return false }
			sender := scripted(a, b)
			var sent []packet.IP
			for range 4 {
				sent = append(sent, sender.segment(layers.TCP{ACK: true}, size))
				r.run(500 * ms)
			}
			sender.segment(layers.TCP{ACK: true}, 0)
			a.send(b, 0, 1, size)
			r.run(outage)
			r.Filter, b.inbox = nil, nil
			r.run(600 * ms)
			var want []packet.IP
			if outage < 30*time.Second {
				want = []packet.IP{sent[0], sent[3]}
			}
			if !slices.EqualFunc(b.inbox, want, slices.Equal) || a.slotsOut() > 0 {
				t.Errorf("after %v, %d packets came of those with %d bytes, and %d are kept", outage, len(b.inbox), size, a.slotsOut())
			}
		}
	}
}

// Its ACK wakes the sender, and any other would only pass for a long round trip.
func TestASegmentSentAgainIsHeldAlone(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	r.Filter = func(underlay.Packet) bool { return false }
	sender := scripted(a, b)
	first := sender.segment(layers.TCP{ACK: true}, 60000)
	sender.segment(layers.TCP{ACK: true}, 60000)
	r.run(500 * ms)
	a.sendIP(b.mac, first)
	r.run(3 * time.Second)
	r.Filter, b.inbox = nil, nil
	r.run(600 * ms)
	if !slices.EqualFunc(b.inbox, []packet.IP{first}, slices.Equal) {
		t.Errorf("%d packets came", len(b.inbox))
	}
}

func TestASlowPathLosesNoRetransmission(t *testing.T) {
	const size = 60000
	r, a, b := pair(t, asIs, asIs)
	r.Link(b.underlay).Ingress = netsim.Bottleneck{Rate: 4e6 / 8, Queue: 64 << 10}
	r.until(t, a, b)
	sender := scripted(a, b)
	var again []packet.IP
	for n := range 60 {
		if sent := sender.segment(layers.TCP{}, size+n); n%10 == 0 {
			again = append(again, slices.Clone(sent))
			again[len(again)-1][size] = 1 // which tells it from the original
			a.sendIP(b.mac, again[len(again)-1])
		}
	}
	r.run(20 * time.Second)
	came := slices.DeleteFunc(b.inbox, func(p packet.IP) bool { return len(p) < size || p[size] == 0 })
	if !slices.EqualFunc(came, again, slices.Equal) || a.dropped(drop.Expired) < 30 {
		t.Errorf("%d of %d came, and %d other segments expired", len(came), len(again), a.dropped(drop.Expired))
	}
}

// routedFrom returns a packet that has passed a router.
func routedFrom(src, dst netip.Addr) packet.IP {
	p := (&stack{ip: src}).datagram(dst, 0, 100, 0)
	p[8], p[10], p[11] = 63, 0, 0 // the TTL, and the checksum
	sum := packet.Checksum(p[:20])
	p[10], p[11] = byte(sum>>8), byte(sum)
	return p
}

// The far host only answers, so nothing comes from the new MAC until a packet has reached it.
func TestRoutedTrafficFollowsANewMAC(t *testing.T) {
	far, newMAC := netip.MustParseAddr("203.0.113.1"), guestMAC(9)
	for name, change := range map[string]func(a *node, router *stack) *stack{
		"the bridge's": func(_ *node, router *stack) *stack {
			router.mac = newMAC
			return router
		},
		"out of the bridge": func(a *node, router *stack) *stack {
			a.ip, router.ip, router.mac = router.ip, netip.Addr{}, newMAC
			a.setMaster("")
			return &a.stack
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, workers(2), workers(2))
			br := a.bridged()
			router := br.add(1)
			router.sendARP(arpRequest, packet.Broadcast, b.ip)
			router.sendIP(b.mac, routedFrom(far, b.ip))
			br.forward()
			r.run(50 * ms)

			router = change(a, router)
			for began := r.now; len(router.inbox) == 0; r.run(100 * ms) {
				b.sendIP(a.mac, b.datagram(far, 0, 100, 0))
				if r.now.Sub(began) > time.Second {
					t.Fatal("the packets still go to the old MAC")
				}
			}
		})
	}
}

func TestTheHostIsAloneAgainWhenItsStationsHaveGone(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	br := a.bridged()
	guest := br.add(1)
	guest.sendARP(arpRequest, packet.Broadcast, b.ip)
	br.forward()
	shared := func(after time.Duration) bool {
		r.run(after)
		br.written = nil
		b.sendARP(arpRequest, packet.Broadcast, a.ip)
		r.run(ms)
		return !slices.ContainsFunc(br.written, func(f frame) bool { return f.Src == b.mac })
	}
	br.guests = nil
	if !shared(time.Hour) {
		t.Error("a bridge may have silent guests")
	}
	br.guests = []*stack{guest}
	a.setMaster("")
	if !shared(time.Hour) || len(a.status().Guests) != 1 {
		t.Error("a macvlan that answers has been forgotten")
	}
	br.guests = nil
	if shared(11*time.Second) || len(a.status().Guests) != 0 {
		t.Errorf("the guests are %v", a.status().Guests)
	}
}
