package soft

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/advice"
)

const (
	ms          = time.Millisecond
	messageSize = 65524
	hundredMbit = 100e6 / 8
)

// asEngine is what the connection manager tells a QP whose peer is an engine.
func asEngine(p *verbs.RCParams) { p.Burst = 1 << 20 }

// bulk keeps senders busy toward one receiver.
type bulk struct {
	*rig
	receiver *node
	senders  []*sender
	message  verbs.Buffer
}

type sender struct {
	*node
	qp        *rc
	delivered int // bytes
	failure   verbs.Status
	findings  []advice.Finding
}

func newBulk(seed uint64, faults netsim.Faults, narrows netsim.Bottleneck) *bulk {
	b := &bulk{rig: newRig(seed), message: buffer(messageSize)}
	b.Filter, b.Faults = nil, faults
	b.receiver = b.add(addrA)
	b.Link(addrA).Ingress = narrows
	return b
}

func (b *bulk) join(mtu verbs.MTU, adjust func(*verbs.RCParams)) *sender {
	s := &sender{node: b.add(netip.AddrFrom4([4]byte{198, 51, 100, byte(len(b.nodes))}))}
	q, _ := connect(s.node, b.receiver, func(p *verbs.RCParams) { p.Path.MTU = mtu; adjust(p) })
	s.qp, b.senders = q.(*rc), append(b.senders, s)
	return s
}

// flow lets d pass, and returns each sender's bytes a second.
func (b *bulk) flow(d time.Duration) (rates []float64) {
	for _, s := range b.senders {
		s.delivered = 0
	}
	for end := b.now.Add(d); b.now.Before(end); b.run(ms / 4) {
		for b.receiver.srq.PostRecv(0, b.message) == nil {
			b.receiver.done = nil
		}
		for _, s := range b.senders {
			for _, c := range s.done {
				if f := s.qp.Advice(); f != nil {
					s.findings = append(s.findings, *f)
				}
				if c.Status == verbs.Success {
					s.delivered += len(b.message.Data)
				} else if s.failure == verbs.Success {
					s.failure = c.Status
				}
			}
			for s.done = nil; s.qp.state == connected && !s.qp.Backlogged() && s.qp.sends.Len() < s.qp.depth; {
				check(s.qp.PostSend(0, b.message))
			}
		}
	}
	for _, s := range b.senders {
		rates = append(rates, float64(s.delivered)/d.Seconds())
	}
	return rates
}

// resent returns the part of all transmissions that were not the first.
func (s *sender) resent() float64 { return float64(s.retransmits) / float64(s.qp.flight.serial) }

func total(rates []float64) (sum float64) {
	for _, r := range rates {
		sum += r
	}
	return sum
}

func TestStrayLossCostsOnlyWhatWasLost(t *testing.T) {
	for _, mtu := range []verbs.MTU{verbs.MTU1024, verbs.MTU4096} {
		for _, c := range []struct {
			rate          int
			oneWay, lasts time.Duration
		}{{10 * hundredMbit, 100 * time.Microsecond, 200 * ms}, {hundredMbit, 20 * ms, 3 * time.Second}} {
			b := newBulk(1, netsim.Faults{Delay: c.oneWay, Loss: 0.01}, netsim.Bottleneck{Rate: c.rate, Queue: 1 << 20})
			s := b.join(mtu, asEngine)
			filled := b.flow(c.lasts)[0] / float64(c.rate)
			t.Logf("MTU %v, %v each way: filled %.2f, resent %.3f", mtu, c.oneWay, filled, s.resent())
			if filled < 0.5 || s.resent() > 0.02 || s.failure != verbs.Success || s.findings != nil {
				t.Errorf("too little or too much; ended with %v, found %v", s.failure, s.findings)
			}
		}
	}
}

func TestBottleneckIsFilled(t *testing.T) {
	for _, mtu := range []verbs.MTU{verbs.MTU1024, verbs.MTU4096} {
		for _, oneWay := range []time.Duration{50 * time.Microsecond, 20 * ms} {
			for _, queue := range []int{32 << 10, 600 << 10} {
				b := newBulk(1, netsim.Faults{Delay: oneWay}, netsim.Bottleneck{Rate: hundredMbit, Queue: queue})
				s := b.join(mtu, asEngine)
				b.flow(50 * oneWay)
				filled := b.flow(time.Second + 100*oneWay)[0] / hundredMbit
				t.Logf("MTU %v, %v each way, queue %d: filled %.2f, resent %.3f", mtu, oneWay, queue, filled, s.resent())
				if filled < 0.8 || s.resent() > 0.1 || s.failure != verbs.Success || s.findings != nil {
					t.Errorf("too little or too much; ended with %v, found %v", s.failure, s.findings)
				}
			}
		}
	}
}

func TestLatecomerGetsItsShare(t *testing.T) {
	for _, oneWay := range []time.Duration{50 * time.Microsecond, 20 * ms} {
		for _, queue := range []int{64 << 10, 300 << 10} {
			b := newBulk(1, netsim.Faults{Delay: oneWay}, netsim.Bottleneck{Rate: hundredMbit, Queue: queue})
			b.join(verbs.MTU4096, asEngine)
			b.flow(time.Second)
			b.join(verbs.MTU4096, asEngine)
			b.flow(2 * time.Second)
			rates := b.flow(3 * time.Second)
			t.Logf("%v each way, queue %d: %.2f and %.2f", oneWay, queue, rates[0]/hundredMbit, rates[1]/hundredMbit)
			if slices.Min(rates) < hundredMbit/4 || total(rates) < 0.8*hundredMbit {
				t.Error("not shared")
			}
		}
	}
}

// The queue stands for the receiver's socket, which holds somewhat more than its burst.
func TestManySendersShareTheReceiversSocket(t *testing.T) {
	for _, senders := range []int{8, 32} {
		const rate = 10 * hundredMbit
		b := newBulk(1, netsim.Faults{Delay: 50 * time.Microsecond}, netsim.Bottleneck{Rate: rate, Queue: 5 << 18})
		for range senders {
			b.join(verbs.MTU4096, asEngine)
			b.flow(5 * ms)
		}
		b.flow(100 * ms)
		before := b.Link(addrA).Ingress.Dropped
		rates := b.flow(500 * ms)
		least, dropped := slices.Min(rates)*float64(senders)/rate, b.Link(addrA).Ingress.Dropped-before
		t.Logf("%d senders: the slowest has %.2f of its share; %d dropped as they joined, and %d since", senders, least, before, dropped)
		if least < 0.5 || dropped > 0 {
			t.Error("not shared")
		}
	}
}

// Hosts that wait for a CPU lengthen round trips and miss their time to send, with no queue in the network.
func TestBusyHostsFillALongPath(t *testing.T) {
	for _, mtu := range []verbs.MTU{verbs.MTU1024, verbs.MTU4096} {
		b := newBulk(1, netsim.Faults{Delay: 20 * ms}, netsim.Bottleneck{Rate: hundredMbit, Queue: 600 << 10})
		s, random := b.join(mtu, asEngine), rand.New(rand.NewPCG(1, 1))
		const lasts = 2 * time.Second
		delivered := 0
		for start := b.now; b.now.Sub(start) < time.Second+lasts; b.now = b.now.Add(time.Duration(random.Int64N(int64(16 * ms)))) {
			if b.flow(ms); b.now.Sub(start) > time.Second {
				delivered += s.delivered
			}
		}
		filled := float64(delivered) / lasts.Seconds() / hundredMbit
		if t.Logf("MTU %v: filled %.2f, resent %.3f", mtu, filled, s.resent()); filled < 0.8 {
			t.Error("that is too little")
		}
	}
}

// The socket of a receiver that is short of CPU holds more delay than a new connection's retries add up to.
func TestNewConnectionOutwaitsASlowReceiversQueue(t *testing.T) {
	const rate, burst = 8e6, 4 << 20
	b := newBulk(1, netsim.Faults{Delay: 50 * time.Microsecond}, netsim.Bottleneck{Rate: rate, Queue: 2 * burst})
	b.receiver.port.Burst = burst
	for range 32 {
		b.join(verbs.MTU4096, func(p *verbs.RCParams) { p.Burst = burst })
		b.flow(ms)
	}
	for n, got := range b.flow(3 * time.Second) {
		if s := b.senders[n]; got == 0 || s.failure != verbs.Success {
			t.Errorf("sender %d delivered %.0f bytes a second, and ended with %v", n, got, s.failure)
		}
	}
}

// A host that stands still finds every ACK late. Were that taken for the round trip, the next loss would cost several times as long.
func TestStallIsNoRoundTrip(t *testing.T) {
	for _, stall := range []time.Duration{2 * time.Second, time.Minute} {
		for phase := range 12 { // of the round trip
			b := newBulk(1, netsim.Faults{Delay: ms}, netsim.Bottleneck{Rate: 10 * hundredMbit, Queue: 1 << 20})
			s := b.join(verbs.MTU4096, asEngine)
			b.flow(30*ms + time.Duration(phase)*ms/2)
			b.now = b.now.Add(stall)
			b.flow(ms)
			b.Filter = func(underlay.Packet) bool { return false }
			b.flow(50 * ms)
			b.Filter = nil
			if rate := b.flow(200 * ms)[0]; rate == 0 || s.failure != verbs.Success {
				t.Fatalf("after a stall of %v and a loss, nothing came for 200 ms: the timeout is %v, and the QP ended with %v", stall, s.qp.rtt.timeout(), s.failure)
			}
		}
	}
}

func TestTimeoutFollowsAPathThatSlowsDown(t *testing.T) {
	b := newBulk(1, netsim.Faults{Delay: ms}, netsim.Bottleneck{})
	s := b.join(verbs.MTU4096, asEngine)
	for _, b.Delay = range []time.Duration{ms, 100 * ms, 200 * ms, 400 * ms} {
		b.flow(5 * time.Second)
	}
	if timeout := s.qp.rtt.timeout(); timeout < 2*b.Delay || s.failure != verbs.Success {
		t.Errorf("the timeout is %v, and the QP ended with %v", timeout, s.failure)
	}
}

func TestSlowHandshakeDelaysNoRepair(t *testing.T) {
	b := newBulk(1, netsim.Faults{Delay: ms}, netsim.Bottleneck{})
	b.join(verbs.MTU4096, func(p *verbs.RCParams) { asEngine(p); p.Handshake = 2 * time.Second })
	b.Filter = func(underlay.Packet) bool { return false }
	b.flow(50 * ms)
	b.Filter = nil
	if b.flow(200 * ms)[0] == 0 {
		t.Error("nothing came for 200 ms after a loss")
	}
}

func TestSparseTrafficMeasuresALongPath(t *testing.T) {
	r := newRig(0)
	r.Filter, r.Delay = nil, 400*ms
	a, b := r.add(addrA), r.add(addrB)
	qa, _ := connect(a, b, func(p *verbs.RCParams) { asEngine(p); p.Handshake = 2 * r.Delay })
	for id := range uint64(20) {
		check(b.srq.PostRecv(id, buffer(100)))
		check(qa.PostSend(id, buffer(100)))
		r.run(time.Second)
	}
	if got := len(b.completed(verbs.Received)); got != 20 || a.retransmits > 3 {
		t.Errorf("%d messages arrived, and %d were sent again", got, a.retransmits)
	}
}

// The first flight leaves in one burst, since nothing says yet how to pace it.
func TestLongPathIsForgivenItsFirstBurst(t *testing.T) {
	const oneWay = 80 * ms
	b := newBulk(1, netsim.Faults{Delay: oneWay}, netsim.Bottleneck{Rate: hundredMbit, Queue: 32 << 10})
	b.join(verbs.MTU1024, func(p *verbs.RCParams) { asEngine(p); p.Handshake = 2 * oneWay })
	if filled := b.flow(30 * oneWay)[0] / hundredMbit; filled < 0.25 {
		t.Errorf("its first 15 round trips fill %.2f of the path", filled)
	}
}
