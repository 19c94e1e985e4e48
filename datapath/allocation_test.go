package datapath

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	wire "github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/tuntap"
)

// directLink allocates nothing once it has been joined to another, which then gets its packets at once.
type directLink struct {
	*netsim.Link
	queues []*directLink
	to     *directLink

	incoming ring.Ring[underlay.Packet]
	buffers  [256][4200]byte
	next     int
}

func (l *directLink) OpenQueue(index int) (underlay.Link, error) {
	queue := &directLink{Link: must(l.Link.OpenQueue(index)).(*netsim.Link)}
	l.queues = append(l.queues, queue)
	return queue, nil
}

func (l *directLink) Send(dst netip.Addr, h *wire.Header, payload []byte) {
	if l.to == nil {
		l.Link.Send(dst, h, payload)
		return
	}
	l.next = (l.next + 1) % len(l.buffers)
	data := append(h.Append(l.buffers[l.next][:0], len(payload)), payload...)
	data = data[:len(data)+wire.Pad(len(payload))]
	l.to.queues[netsim.Steer(data, len(l.to.queues))].incoming.Push(underlay.Packet{Src: l.Endpoint().Addr, Dst: dst, Data: data})
}

func (l *directLink) SendAlone(dst netip.Addr, h *wire.Header, payload []byte) {
	l.Send(dst, h, payload)
}
func (l *directLink) Bundled() bool { return l.to == nil && l.Link.Bundled() }

func (l *directLink) Receive(now time.Time, p *underlay.Packet) bool {
	if l.incoming.Len() == 0 {
		return l.Link.Receive(now, p)
	}
	*p = l.incoming.Pop()
	return true
}

// steady is two hosts whose workers alone get turns, so all that is allocated is theirs.
type steady struct {
	*rig
	frames  [2][]frame // that each host sends in a round
	written int
}

func newSteady(tb testing.TB, adjustA, adjustB func(*settings), guests bool) *steady {
	s := &steady{rig: newRig(1)}
	tb.Cleanup(s.close)
	var links []*directLink
	s.wrap = func(inner underlay.Link) underlay.Link {
		l := &directLink{Link: inner.(*netsim.Link)}
		l.queues, links = []*directLink{l}, append(links, l)
		return l
	}
	a, b := s.add(adjustA), s.add(adjustB)
	if guests {
		a.mac, a.ip = guestMAC(1), guestIP(1)
	}
	s.meet(b, a)
	tx, rx := s.handshake(a, b)
	tx.segment(layers.TCP{Window: 1000}, 1000)
	rx.announce(1 << 20)
	a.sendFlows(b, 0, 3000)
	b.sendFlows(a, 0, 3000)
	if guests { // one is a router too
		a.sendIP(b.mac, (&stack{ip: guestIP(9)}).datagram(b.ip, 0, 100, 0))
		b.sendIP(b.neighbors[a.ip], b.datagram(guestIP(9), 0, 100, 0))
	}
	s.frames = [2][]frame{slices.Clone(a.outbox), slices.Clone(b.outbox)}
	s.run(2 * time.Second)
	for at, n := range s.nodes {
		n.outbox = append(n.outbox, s.frames[at]...)
	}
	s.run(10 * ms)
	for at, n := range s.nodes {
		for _, queue := range links[at].queues {
			queue.to = links[1-at]
		}
		n.tap.write = func(*tuntap.Header, []byte) error { s.written++; return nil }
	}
	for range 2000 { // until the pools have the size that this traffic needs
		s.round()
		for _, n := range s.nodes {
			n.port.control.turn(false)
		}
	}
	s.written = 0
	return s
}

func (s *steady) round() {
	for at, n := range s.nodes {
		n.outbox = append(n.outbox, s.frames[at]...)
	}
	for range 6 {
		s.now = s.now.Add(ms / 2)
		for _, n := range s.nodes {
			for at, w := range n.port.workers {
				n.card.queues[at].fds[1].Revents = unix.POLLIN
				must(0, w.Step())
			}
		}
	}
}

func TestSteadyTrafficCostsAWorkerNoAllocation(t *testing.T) {
	for name, c := range map[string]struct {
		a, b   func(*settings)
		guests bool
	}{
		"one worker":            {asIs, asIs, false},
		"two and four":          {workers(2), workers(4), false},
		"a pinned peer":         {workers(4), classless, false},
		"guests":                {workers(2), asIs, true},
		"datagram mode":         {inDatagramMode, inDatagramMode, false},
		"to a host in that one": {workers(4), inDatagramMode, false},
	} {
		t.Run(name, func(t *testing.T) {
			const rounds = 100 // in which each peer and guest is sampled several times
			s := newSteady(t, c.a, c.b, c.guests)
			allocations := testing.AllocsPerRun(5, func() {
				s.written = 0
				for range rounds {
					s.round()
				}
			})
			if want := rounds * (len(s.frames[0]) + len(s.frames[1])); allocations != 0 || s.written != want {
				t.Errorf("%v allocations for %d packets of %d", allocations, s.written, want)
			}
		})
	}
}

func BenchmarkPacket(b *testing.B) {
	for name, guests := range map[string]bool{"plain": false, "guests": true} {
		b.Run(name, func(b *testing.B) {
			s := newSteady(b, asIs, asIs, guests)
			for b.Loop() {
				s.round()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(s.written), "ns/packet")
		})
	}
}
