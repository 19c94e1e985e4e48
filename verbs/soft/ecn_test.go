package soft

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
)

func withECN(p *verbs.RCParams) {
	asEngine(p)
	p.ECN = true
}

func TestMarkingBottleneckIsFilledWithoutADrop(t *testing.T) {
	for _, c := range []struct {
		mtu                verbs.MTU
		rate, senders      int
		oneWay, lasts      time.Duration
		markAbove, holding int
	}{
		{verbs.MTU4096, 10 * hundredMbit, 1, 50 * time.Microsecond, 100 * ms, 32 << 10, 256 << 10},
		{verbs.MTU1024, 10 * hundredMbit, 1, 400 * time.Microsecond, 100 * ms, 32 << 10, 512 << 10},
		{verbs.MTU4096, 10 * hundredMbit, 4, 50 * time.Microsecond, 200 * ms, 100 << 10, 1 << 20},
		{verbs.MTU1024, hundredMbit, 1, 2 * ms, time.Second, 16 << 10, 256 << 10},
		{verbs.MTU4096, hundredMbit, 1, 20 * ms, 2 * time.Second, 64 << 10, 600 << 10},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			run := func(markAbove int, adjust func(*verbs.RCParams)) (rates []float64, hop *netsim.Bottleneck) {
				b := newBulk(1, netsim.Faults{Delay: c.oneWay}, netsim.Bottleneck{Rate: c.rate, Queue: c.holding, MarkAbove: markAbove})
				for range c.senders {
					b.join(c.mtu, func(p *verbs.RCParams) { adjust(p); p.Handshake = 2 * c.oneWay })
				}
				b.flow(c.lasts / 4)
				return b.flow(c.lasts), &b.Link(addrA).Ingress
			}
			rates, hop := run(c.markAbove, withECN)
			filled, fairness := total(rates)/float64(c.rate), slices.Min(rates)/slices.Max(rates)
			t.Logf("filled %.3f, with %d marks and %d drops; the slowest sender has %.2f of the fastest", filled, hop.Marked, hop.Dropped, fairness)
			if filled < 0.9 || hop.Dropped > 0 || hop.Marked == 0 || fairness < 0.5 {
				t.Error("too little or too much")
			}
			if _, hop := run(c.markAbove, asEngine); hop.Dropped == 0 || hop.Marked > 0 {
				t.Errorf("without ECN there were %d drops and %d marks", hop.Dropped, hop.Marked)
			}
		})
	}
}

// The traffic class of a request may come from anybody, with any ECN field.
func TestPeerWithoutECNIsSentNone(t *testing.T) {
	b := newBulk(1, netsim.Faults{Delay: ms}, netsim.Bottleneck{Rate: hundredMbit, Queue: 64 << 10})
	packets := 0
	b.Filter = func(p underlay.Packet) bool {
		var h roce.Header
		must(h.Parse(p.Data))
		if packets++; p.ECN != verbs.NotECT || h.BECN {
			t.Fatalf("sent %+v with ECN field %d", h, p.ECN)
		}
		p.ECN = verbs.CE
		b.Inject(b.now, p)
		return false
	}
	b.join(verbs.MTU4096, func(p *verbs.RCParams) { p.Path.TrafficClass = 0x6a })
	if rate := b.flow(100 * ms)[0]; rate == 0 || packets == 0 {
		t.Error("nothing was delivered")
	}
}

func TestPathThatMistreatsECNGetsNone(t *testing.T) {
	for name, treat := range map[string]func(*underlay.Packet) (passes bool){
		"drops": func(*underlay.Packet) bool { return false },
		"marks": func(p *underlay.Packet) bool { p.ECN = verbs.CE; return true },
	} {
		t.Run(name, func(t *testing.T) {
			b := newBulk(1, netsim.Faults{Delay: ms}, netsim.Bottleneck{Rate: hundredMbit, Queue: 256 << 10})
			b.Filter = func(p underlay.Packet) bool {
				if p.ECN == verbs.NotECT || treat(&p) {
					b.Inject(b.now, p)
				}
				return false
			}
			s := b.join(verbs.MTU1024, withECN)
			b.flow(2 * time.Second)
			if filled := b.flow(time.Second / 2)[0] / hundredMbit; filled < 0.8 || s.qp.ecn.capable || s.failure != verbs.Success {
				t.Errorf("filled %.2f, and ended with %v and %+v", filled, s.failure, s.qp.ecn)
			}
		})
	}
}

func TestLossAndMarksKeepECN(t *testing.T) {
	for seed := range uint64(8) {
		faults := netsim.Faults{Delay: ms, Loss: 0.01, Duplicate: 0.01, Reorder: 0.01, Jitter: ms}
		b := newBulk(seed, faults, netsim.Bottleneck{Rate: hundredMbit, Queue: 512 << 10, MarkAbove: 32 << 10})
		s := b.join(verbs.MTU4096, withECN)
		filled := b.flow(time.Second / 2)[0] / hundredMbit
		if drops := b.Link(addrA).Ingress.Dropped; filled < 0.7 || drops > 4 || !s.qp.ecn.capable || s.failure != verbs.Success {
			t.Errorf("seed %d: filled %.2f with %d drops, and ended with %v and %+v", seed, filled, drops, s.failure, s.qp.ecn)
		}
	}
}
