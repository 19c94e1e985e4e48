package srq

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestConfig(t *testing.T) {
	for want, cfg := range map[string]Config{
		"windows, clamp or fixed": {Policy: "biggest"},
		"at least 64KiB":          {MemoryLimit: 1000},
		"use 1 to 4096":           {Size: -1},
		"raise the memory limit":  {Policy: Fixed, Size: 5000},
		"use at most 16383":       {Policy: Fixed, Size: 20000, MemoryLimit: 4 << 30},
	} {
		cfg.Setup = inline
		if _, err := New(epoch, newFakeDevice(t, oldestFirst, false), cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", cfg, err, want)
		}
	}
	dev := newFakeDevice(t, oldestFirst, true)
	dev.failAlloc = true
	if _, err := New(epoch, dev, Config{Setup: dev.setup}); !errors.Is(err, errDevice) {
		t.Errorf("without memory: %v", err)
	}
	for limit, depth := range map[int64]int{0: 4096, 1 << 20: 16, 4 << 30: 16383} {
		r := newRig(t, oldestFirst, true, Config{MemoryLimit: limit})
		if r.dev.depth != depth || len(r.dev.buffers) != min(depth, DefaultSize) || !r.Deadline().IsZero() {
			t.Errorf("limit %d: depth %d, %d posted, deadline %v", limit, r.dev.depth, len(r.dev.buffers), r.Deadline())
		}
	}
}

func TestQueueChecksOwnership(t *testing.T) {
	r := plainRig(t)
	r.arrive(udpPacket)
	c := r.dev.completions[0]
	c.Status = verbs.Flushed
	slot, data := r.Take(c)
	if data != nil || !panics(func() { r.Take(c) }) {
		t.Error("a failed receive has data, or can be taken twice")
	}
	r.Release(r.now, slot)
	if !panics(func() { r.Release(r.now, slot) }) {
		t.Error("a slot can be released twice")
	}
	for _, c := range []verbs.Completion{{Kind: verbs.SRQLimit, ID: 1}, {Kind: verbs.Received}, {Kind: verbs.PortChanged}} {
		if r.Handle(r.now, c) {
			t.Errorf("the Queue claims %+v", c)
		}
	}
}

// bulk opens eight flows with windows of 8 MiB.
func (r *rig) bulk() []*conn {
	var conns []*conn
	for n := range 8 {
		c := r.conn(n).accept()
		for range 30 {
			c.announce(8192)
			r.settle()
			c.receive(65000)
		}
		c.announce(8192)
		conns = append(conns, c)
	}
	r.settle()
	return conns
}

func TestStalledDelivery(t *testing.T) {
	for _, cfg := range []Config{{Policy: Windows}, {Policy: Fixed, Size: 16}} {
		r := newRig(t, oldestFirst, false, cfg)
		conns := r.bulk()
		s, packet := r.Stats(), make([]byte, 65040)
		for range len(conns) * (8 << 20) / 65000 {
			r.arrive(packet)
		}
		if cfg.Policy == Windows && (r.dev.rnr > 0 || s.UncoveredBytes > 0) ||
			cfg.Policy == Fixed && (r.dev.rnr == 0 || s.Target != 16 || s.MemoryBytes != 1<<20 || s.UncoveredBytes>>20 != 63) ||
			s.OpenWindowBytes != 64<<20 {
			t.Errorf("%d RNRs with %+v", r.dev.rnr, s)
		}
	}
}

func TestMemoryLimit(t *testing.T) {
	r := newRig(t, oldestFirst, true, Config{MemoryLimit: 32 << 20})
	conns := r.bulk()
	if s := r.Stats(); s.Posted != 512 || s.MemoryBytes != 32<<20 || s.UncoveredBytes>>20 != 32 || !conns[0].announce(9000) {
		t.Errorf("got %+v, or a packet is held for buffers that will never come", s)
	}
}

func TestPacketWaitsForItsBuffers(t *testing.T) {
	r := newRig(t, oldestFirst, true, Config{})
	c := r.conn(0).accept()
	if !c.announce(512) {
		t.Fatal("the chunk ahead did not serve")
	}
	if c.announce(32768) || !r.Growing() || !r.out(udpPacket) {
		t.Fatal("only the packet that opens the window should wait")
	}
	for r.Growing() {
		r.dev.finishJob(0)
	}
	if want := DefaultSize + slotsFor(32<<20, halfMSS); len(r.dev.buffers) != want {
		t.Fatalf("%d posted, want %d", len(r.dev.buffers), want)
	}

	r.dev.failAlloc = true
	c.announce(65535)
	r.settle()
	if r.Growing() || !errors.Is(r.Err(), errDevice) || r.Stats().UncoveredBytes == 0 {
		t.Fatalf("after a failed allocation: %+v, error %v", r.Stats(), r.Err())
	}
	r.dev.failAlloc = false
	r.wait(time.Second)
	if s := r.Stats(); s.Posted != s.Target || r.Err() != nil {
		t.Fatalf("after recovery: %+v, error %v", s, r.Err())
	}
}

func TestFloorFollowsAFlood(t *testing.T) {
	for _, name := range []string{"UDP", "small writes"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, likeSoft, false, Config{})
			c := r.conn(0).accept()
			pileUp := func() {
				c.announce(1024)
				for range 1000 {
					if name == "UDP" {
						r.arrive(udpPacket)
					} else if r.arrive(c.peerPacket(header{flags: flagACK, length: 200})) {
						c.theirs += 200
					}
				}
				r.wait(500 * time.Millisecond)
			}
			for range 3 {
				pileUp()
			}
			r.dev.rnr = 0
			for range 30 {
				pileUp()
			}
			if s := r.Stats(); r.dev.rnr > 0 || s.Floor < 1000 || s.Floor > 2500 {
				t.Fatalf("%d RNRs in a steady flood, with %+v", r.dev.rnr, s)
			}
			c.host(header{flags: flagRST})
			r.wait(9 * time.Second)
			r.expectRest()
		})
	}
}

func TestShrinks(t *testing.T) {
	for _, o := range orders {
		for _, slow := range []bool{false, true} {
			t.Run(fmt.Sprint(o, " slow=", slow), func(t *testing.T) {
				r := newRig(t, o, slow, Config{})
				conns := r.bulk()
				// Leave the buffers in an order that has nothing to do with their chunks.
				r.dev.rand.Shuffle(len(r.dev.buffers), func(i, j int) { r.dev.buffers[i], r.dev.buffers[j] = r.dev.buffers[j], r.dev.buffers[i] })
				for _, c := range conns {
					c.peer(header{flags: flagRST})
				}
				surplus := len(r.dev.buffers) - DefaultSize
				r.dev.fewestAfterUse = DefaultSize
				r.wait(lifetime[closed])

				if o != newestFirst {
					r.expectRest()
				}
				if s := r.Stats(); s.Posted != DefaultSize || s.Floor != DefaultSize || !r.Deadline().IsZero() {
					t.Errorf("got %+v, with deadline %v", s, r.Deadline())
				}
				most := surplus + compactionEffort*DefaultSize
				if o == oldestFirst || o == likeSoft {
					most = surplus + DefaultSize + loopbackDepth
				}
				if r.dev.emptySends > most || r.dev.fewestAfterUse < DefaultSize*7/8 {
					t.Errorf("%d sends of %d allowed; dipped to %d", r.dev.emptySends, most, r.dev.fewestAfterUse)
				}
			})
		}
	}
}

func TestSwingingWindowsDoNotThrash(t *testing.T) {
	r := plainRig(t)
	c := r.conn(0).accept()
	for i := range 100 {
		c.announce(uint16(100 + i%2*20000))
		r.wait(700 * time.Millisecond)
	}
	if len(r.dev.qps) > 0 || r.dev.frees > 0 {
		t.Errorf("%d loopback QPs, %d chunks freed", len(r.dev.qps), r.dev.frees)
	}
}

func TestLoopbackSurvivesFailure(t *testing.T) {
	for name, fault := range map[string]func(*fakeDevice) *bool{
		"create":  func(d *fakeDevice) *bool { return &d.failCreate },
		"connect": func(d *fakeDevice) *bool { return &d.failConnect },
		"send":    func(d *fakeDevice) *bool { return &d.failSend },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, oldestFirst, true, Config{})
			r.bulk()
			r.ForgetPeer(1)
			*fault(r.dev), r.dev.attempts = true, 0
			r.wait(2 * time.Minute)
			if r.Err() == nil || r.dev.attempts > 15 {
				t.Fatalf("%d attempts, error %v", r.dev.attempts, r.Err())
			}
			*fault(r.dev) = false
			r.wait(maxBackoff + reviewPeriod)
			if r.expectRest(); r.Err() != nil {
				t.Error(r.Err())
			}
		})
	}
}

// hotPath returns a step in which one of many flows receives a segment and acknowledges it.
func hotPath(t fataler, flows int) func() {
	const length, seqAt, ackAt = 1000, 24, 28
	r := newRig(t, newestFirst, false, Config{})
	sockets := make([]Socket, flows)
	for n := range sockets {
		c := r.conn(2 * n)
		c.edge += 1 << 20
		sockets[n] = c.socket()
	}
	r.ApplyCensus(r.now, r.now, sockets, allOurs)
	c := r.conn(0)
	data, ack := c.peerPacket(header{flags: flagACK, length: length}), c.hostPacket(header{flags: flagACK, window: 1024})
	i := 0
	return func() {
		i++
		s := &sockets[i*7919%flows]
		addr := s.Remote.Addr().As4()
		copy(data[12:], addr[:])
		copy(ack[16:], addr[:])
		binary.BigEndian.PutUint32(data[seqAt:], s.Next)
		s.Next += length
		binary.BigEndian.PutUint32(ack[ackAt:], s.Next)

		r.dev.arrive(peerQPN, len(data))
		slot, _ := r.Take(r.dev.completions[0])
		r.dev.completions = r.dev.completions[:0]
		r.Inbound(r.now, 1, data)
		r.Release(r.now, slot)
		r.Outbound(r.now, 1, ack)
		if r.loose != i || r.ledger.total().open != int64(flows)<<20 || r.Deadline().IsZero() {
			t.Fatalf("step %d went astray: %+v", i, r.Stats())
		}
	}
}

func TestNoAllocationPerPacket(t *testing.T) {
	pool, flooded := newPoolRig(t, 64, false), plainRig(t)
	synAck, port := flooded.conn(0).hostPacket(header{flags: flagSYN | flagACK, window: 1000}), uint16(0)
	for name, step := range map[string]func(){
		"flow":      hotPath(t, 10),
		"pool":      func() { pool.get(40); pool.putAll() },
		"SYN flood": func() { port++; binary.BigEndian.PutUint16(synAck[22:], port); flooded.out(synAck) },
	} {
		for range 2 * maxTentative {
			step()
		}
		if n := testing.AllocsPerRun(1000, step); n > 0 {
			t.Errorf("%s: %v allocations a step", name, n)
		}
	}
}

func BenchmarkSegmentAndAck(b *testing.B) {
	for _, flows := range []int{8, 10_000, 100_000} {
		b.Run(fmt.Sprint(flows, " flows"), func(b *testing.B) {
			step := hotPath(b, flows)
			b.ReportAllocs()
			for b.Loop() {
				step()
			}
		})
	}
}
