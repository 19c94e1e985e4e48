package datapath

import (
	"encoding/binary"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// scene is a hub with TCP flows spread over its peers.
type scene struct {
	*crowd
	flows []sceneFlow
	order []int // of the flows' turns
	next  int
}

type sceneFlow struct {
	*visitor
	id, seq uint32
}

const (
	sceneData     = 100 // bytes in a segment
	flowsEachStep = 8

	flagSYN, flagACK = 0x02, 0x10
)

// segment returns one from the flow's visitor or, if ours, from the hub's host, which sends no data.
func (f *sceneFlow) segment(ours bool, flags byte, length int) packet.IP {
	p := make([]byte, tcpHeadersLen+length)
	near, far, seq, ack := 12, 16, f.seq, uint32(1)
	if ours {
		near, far, seq, ack = far, near, ack, seq
	}
	if flags&flagSYN != 0 {
		seq--
	}
	p[0], p[6], p[8], p[9], p[32], p[33], p[34] = 0x45, dontFragment>>8, 64, byte(packet.TCP), 5<<4, flags, 0x10
	binary.BigEndian.PutUint16(p[2:], uint16(len(p)))
	binary.BigEndian.PutUint32(p[near:], 10<<24|f.id)
	copy(p[far:], f.crowd.hub.ip.AsSlice())
	binary.BigEndian.PutUint32(p[24:], seq)
	binary.BigEndian.PutUint32(p[28:], ack)
	return p
}

// newScene connects each peer both ways, and opens the flows.
func newScene(tb testing.TB, peers, flows int) *scene {
	r := newRig(1)
	s := &scene{crowd: newCrowd(r, r.add()), order: r.random.Perm(flows)}
	tb.Cleanup(r.close)
	s.admit(peers)
	for id := range flows {
		s.flows = append(s.flows, sceneFlow{visitor: s.visitors[id%peers], id: uint32(id), seq: 1})
		f := &s.flows[id]
		if f.answer(f.segment(true, flagSYN|flagACK, 0)); id%flowsEachStep == 0 {
			s.step()
		}
		if id >= 1000 { // before the ledger has too many that are unanswered
			s.exchange(&s.flows[id-1000])
		}
	}
	s.run(10 * ms)
	s.cost(tb, flows)
	status := s.hub.status()
	connected := len(slices.DeleteFunc(status.Peers, func(p PeerStatus) bool { return p.State != PeerConnected || p.Inbound == nil }))
	if connected != peers || status.SRQ.Flows != flows {
		tb.Fatalf("%d peers are connected, with %d flows: %v", connected, status.SRQ.Flows, status.Drops)
	}
	return s
}

// exchange passes a segment to the hub's host, and from it the ACK of the one before.
func (s *scene) exchange(f *sceneFlow) {
	f.answer(f.segment(true, flagACK, 0))
	f.send(f.segment(false, flagACK, sceneData))
	f.seq += sceneData
}

func (s *scene) delivered() (n int) {
	for _, v := range s.visitors {
		n += v.received
	}
	return n + len(s.hub.inbox)
}

// cost gives so many flows their turn, and returns the hub's nanoseconds for each packet.
func (s *scene) cost(tb testing.TB, turns int) float64 {
	s.hub.inbox, s.spent = nil, 0
	before := s.delivered()
	for n := range turns {
		s.next = (s.next + 1) % len(s.order)
		if s.exchange(&s.flows[s.order[s.next]]); n%flowsEachStep == 0 {
			s.step()
		}
	}
	s.run(2 * ms)
	if got := s.delivered() - before; got != 2*turns {
		tb.Fatalf("%d packets of %d have arrived: %v", got, 2*turns, s.hub.status().Drops)
	}
	return float64(s.spent/time.Nanosecond) / float64(2*turns)
}

// compareScenes runs both in turn, and fails if a packet's median cost in the large one is over twice that in the small.
func compareScenes(b *testing.B, small, large *scene) {
	var costs [2][]float64
	for b.Loop() {
		for n, s := range []*scene{small, large} {
			runtime.GC() // the visitors' garbage is not the hub's
			costs[n] = append(costs[n], s.cost(b, 100_000))
		}
	}
	median := func(all []float64) float64 { slices.Sort(all); return all[len(all)/2] }
	few, many := median(costs[0]), median(costs[1])
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(few, "ns/packet-few")
	b.ReportMetric(many, "ns/packet-many")
	if b.ReportMetric(many/few, "ratio"); many > 2*few {
		b.Errorf("a packet costs %.0f ns against %.0f, a ratio of %.2f", many, few, many/few)
	}
}

func BenchmarkScaleOfPeers(b *testing.B) {
	compareScenes(b, newScene(b, 1000, 10_000), newScene(b, 10_000, 10_000))
}

func BenchmarkScaleOfFlows(b *testing.B) {
	compareScenes(b, newScene(b, 100, 10_000), newScene(b, 100, 100_000))
}
