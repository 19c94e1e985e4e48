package srq

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"pgregory.net/rapid"
)

const (
	clampLimit  = 32 << 20
	clampShared = 384 // of its 512 slots
	widest      = 65535
	fullSegment = testMSS - 20 // what IPv6 leaves
)

func clampRig(t fataler) *rig {
	return newRig(t, oldestFirst, false, Config{Policy: Clamp, MemoryLimit: clampLimit})
}

// seal has gopacket fill in the TCP checksum of what build made, and returns the window.
func seal(packet []byte) (window uint16) {
	first, at := layers.LayerTypeIPv4, 20
	if packet[0]>>4 == 6 {
		first, at = layers.LayerTypeIPv6, 40
	}
	clear(packet[at+16:][:2])
	p := gopacket.NewPacket(packet, first, gopacket.Default)
	tcp := p.TransportLayer().(*layers.TCP)
	if err := tcp.SetNetworkLayerForChecksum(p.NetworkLayer()); err != nil {
		panic(err)
	}
	sum, err := tcp.ComputeChecksum()
	if err != nil {
		panic(err)
	}
	binary.BigEndian.PutUint16(packet[at+16:], sum)
	return tcp.Window
}

// show sends a segment of the host's, and returns the window that the peer sees.
// The packet must be just what a host with that window would have sent.
func (c *conn) show(h header) uint16 {
	c.r.t.Helper()
	got := c.hostPacket(h)
	seal(got)
	if !c.r.out(got) {
		for c.r.Growing() {
			c.r.dev.finishJob(0)
		}
	}
	offered := h.window
	h.window = seal(slices.Clone(got))
	want := c.hostPacket(h)
	if seal(want); !bytes.Equal(got, want) || h.window > offered {
		c.r.t.Fatalf("a window of %d left as\n%x, want\n%x", offered, got, want)
	}
	if c.edge = c.theirs + h.ack + uint32(h.window)<<max(c.scale, 0); h.flags&flagSYN != 0 {
		c.edge = c.theirs + uint32(h.window)
	}
	return h.window
}

// ack acknowledges all that has come, and returns the bytes that the peer may send.
func (c *conn) ack(window uint16) int64 {
	c.r.t.Helper()
	c.show(header{flags: flagACK, window: window})
	return c.open()
}

func (c *conn) synAck(mss, window uint16) uint16 {
	c.peer(header{flags: flagSYN, seq: minusOne, options: offer(mss, 3)})
	return c.show(header{flags: flagSYN | flagACK, seq: minusOne, window: window, options: offer(mss, c.scale)})
}

// stream has each connection receive a full segment and acknowledge it, many times.
func stream(rounds int, windows map[*conn]uint16, conns ...*conn) {
	for range rounds {
		for _, c := range conns {
			c.receive(int(min(c.open(), fullSegment)))
			if window, ok := windows[c]; ok {
				c.ack(window)
			} else {
				c.ack(widest)
			}
		}
	}
}

// hasSegments checks a window to within a segment.
func (c *conn) hasSegments(want int64) {
	c.r.t.Helper()
	if got := c.open(); got < (want-1)*fullSegment || got > (want+1)*fullSegment {
		c.r.t.Fatalf("a window of %.1f segments, want %d: %+v", float64(got)/fullSegment, want, c.r.Stats())
	}
}

func (r *rig) accepted(first, count int) (conns []*conn) {
	for n := range count {
		conns = append(conns, r.conn(first+n).accept())
	}
	return conns
}

func TestClampLeavesWindowsThatFit(t *testing.T) {
	r := clampRig(t)
	for _, c := range r.accepted(0, 4) {
		if got := c.ack(1024); got != 1<<20 {
			t.Fatalf("1 MiB became %d", got)
		}
	}
	if s := r.Stats(); s.ClampedFlows != 0 || s.ExcessBytes != 0 {
		t.Errorf("got %+v", s)
	}
}

func TestClampSharesMaxMinFairly(t *testing.T) {
	r := clampRig(t)
	conns := r.accepted(0, 1)
	stream(100, nil, conns...)
	conns[0].hasSegments(clampShared)

	// Three more want all that they can get, and two only eight segments each.
	conns = append(conns, r.accepted(1, 5)...)
	modest := map[*conn]uint16{conns[4]: 8 * fullSegment >> testScale, conns[5]: 8 * fullSegment >> testScale}
	stream(300, modest, conns...)
	for n, want := range []int64{92, 92, 92, 92, 8, 8} {
		conns[n].hasSegments(want)
	}
	if s := r.Stats(); s.ClampedFlows != 4 || s.ExcessBytes != 0 {
		t.Errorf("got %+v", s)
	}

	conns[0].peer(header{flags: flagRST})
	stream(3, modest, conns[1:]...)
	conns[1].hasSegments(122)
}

// The socket shows a window that is still in the TAP's queue, so the peer has not been promised it.
func TestCensusPromisesNothingUnderClamp(t *testing.T) {
	r := clampRig(t)
	c := r.accepted(0, 1)[0]
	c.ack(64)
	r.wait(time.Millisecond)
	ahead := c.socket()
	ahead.Edge = ahead.Next + widest<<testScale
	r.ApplyCensus(r.now, r.now, []Socket{ahead}, allOurs)
	if got := c.ack(widest); got > clampShared*SlotSize {
		t.Errorf("a window of %d, with buffers for %d", got, clampShared*SlotSize)
	}
}

// Sixty-three flows start while the first still has all that there is to share.
func TestClampStaysWithinTheLimitAtStartUp(t *testing.T) {
	r := clampRig(t)
	conns := r.accepted(0, 1)
	stream(100, nil, conns...)
	conns = append(conns, r.accepted(1, 63)...)
	for round := range clampShared + 50 {
		stream(1, nil, conns...)
		s := r.Stats()
		if s.OpenWindowBytes > clampLimit || round == 0 && s.ExcessBytes == 0 || round > 60 && s.UncoveredBytes > 0 {
			t.Fatalf("round %d: %+v", round, s)
		}
	}
	for _, c := range conns {
		c.hasSegments(clampShared / 64)
	}
}

func TestClampGivesTwoSegmentsPastTheLimit(t *testing.T) {
	const flows = 400
	r := clampRig(t)
	conns := r.accepted(0, flows)
	stream(100, nil, conns...)
	for _, c := range conns {
		if got := c.open(); got != 128<<10 {
			t.Fatalf("a window of %d bytes, want two segments rounded up to the scale", got)
		}
	}
	// Each takes three slots.
	if s := r.Stats(); s.ExcessBytes != (3*flows-clampShared)*(128<<10)/3 || s.UncoveredBytes != (3*flows-512)*(128<<10)/3 {
		t.Errorf("got %+v", s)
	}
}

// The peer's MSS says what it takes, and it may send more than that.
func TestClampFitsTwoOfTheSegmentsThatCome(t *testing.T) {
	r := newRig(t, oldestFirst, false, Config{Policy: Clamp, MemoryLimit: 2 * SlotSize})
	c := r.conn(0)
	c.answerSYN(1460)
	c.show(header{flags: flagACK, window: 100, options: signature(19)})
	c.receive(30000)
	c.receive(30000)
	if got := c.ack(widest); got < 60000 {
		t.Errorf("a window of %d bytes", got)
	}
}

func TestIdleFlowLendsItsShare(t *testing.T) {
	r := clampRig(t)
	sleeper := r.conn(0).accept()
	stream(100, nil, sleeper)
	r.wait(lifetime[active])
	busy := r.conn(1).accept()
	stream(100, nil, busy)
	busy.hasSegments(clampShared)

	// It wakes to the window that it had, and both work their way down to half.
	edge := sleeper.edge
	if sleeper.ack(widest); sleeper.edge != edge || r.Stats().ExcessBytes < 15<<20 {
		t.Fatalf("the edge moved by %d: %+v", int32(sleeper.edge-edge), r.Stats())
	}
	stream(200, nil, sleeper, busy)
	sleeper.hasSegments(clampShared / 2)
	busy.hasSegments(clampShared / 2)
}

func TestFloodLeavesMostToTheWindows(t *testing.T) {
	r := newRig(t, oldestFirst, false, Config{Policy: Clamp, Size: 16, MemoryLimit: clampLimit})
	c := r.conn(0).accept()
	stream(100, nil, c)
	c.hasSegments(512 - 16)
	for r.arrive(udpPacket) {
	}
	r.poll()
	stream(300, nil, c)
	if c.hasSegments(clampShared); r.Stats().Floor != 512 {
		t.Errorf("got %+v", r.Stats())
	}
}

func TestClampPromisesNoMemoryThatCannotBeHad(t *testing.T) {
	r := newRig(t, oldestFirst, false, Config{Policy: Clamp})
	r.dev.failAlloc = true
	c := r.conn(0).accept()
	c.ack(256) // finds out
	stream(100, nil, c)
	if s := r.Stats(); s.Posted != DefaultSize || c.open() < 8<<20 || s.UncoveredBytes > 0 {
		t.Fatalf("got %+v", s)
	}
	r.dev.failAlloc = false
	r.wait(time.Second)
	if stream(1, nil, c); c.open() != widest<<testScale {
		t.Errorf("once there is memory: %+v", r.Stats())
	}
}

func TestClampedHandshake(t *testing.T) {
	r := clampRig(t)
	first := r.conn(0)
	if got := first.synAck(1460, 64240); got != 64240 {
		t.Fatalf("with room, the window is %d", got)
	}
	stream(100, nil, r.conn(1).accept())
	if got := first.synAck(1460, 64240); got != 64240 {
		t.Errorf("a repeated SYN-ACK has a window of %d", got)
	}
	if got := r.conn(2).synAck(1460, 64240); got != 2*1460 {
		t.Errorf("without room, a SYN-ACK has a window of %d", got)
	}
	c := r.conn(3)
	if got := c.show(header{flags: flagSYN, seq: minusOne, ack: -c.theirs, window: 64240, options: offer(1460, 7)}); got != 2*1460 {
		t.Errorf("without room, a SYN has a window of %d", got)
	}
}

func TestDuplicateAckKeepsItsWindow(t *testing.T) {
	r := clampRig(t)
	conns := r.accepted(0, 2)
	stream(200, nil, conns...)
	conns[1].peer(header{flags: flagRST})
	c := conns[0]
	c.peer(header{flags: flagACK, seq: fullSegment, length: fullSegment})
	if before := c.open(); c.ack(widest) != before {
		t.Errorf("%d became %d", before, c.open())
	}
	stream(1, nil, c)
	c.hasSegments(clampShared)
}

func signature(kind layers.TCPOptionKind) []layers.TCPOption {
	return []layers.TCPOption{{OptionType: layers.TCPOptionKindNop}, {OptionType: kind, OptionData: make([]byte, 16)}}
}

func TestWhatClampLeavesAlone(t *testing.T) {
	wide := header{flags: flagACK, window: widest}
	signed := func(kind layers.TCPOptionKind) func(*conn) []byte {
		return func(c *conn) []byte {
			return c.accept().hostPacket(header{flags: flagACK, window: widest, options: signature(kind)})
		}
	}
	for name, tc := range map[string]struct {
		packet func(*conn) []byte
		alone  bool
	}{
		"TCP MD5":        {signed(19), true},
		"TCP-AO":         {signed(29), true},
		"another option": {signed(253), false},
		"AH":             {func(c *conn) []byte { return extend(c.accept().hostPacket(wide), protoAH, make([]byte, 8)...) }, true},
		"another header": {func(c *conn) []byte { return extend(c.accept().hostPacket(wide), protoRouting, make([]byte, 8)...) }, false},
		"unknown scale":  {func(c *conn) []byte { return c.hostPacket(wide) }, true},
		"reset":          {func(c *conn) []byte { return c.accept().hostPacket(header{flags: flagRST | flagACK, window: widest}) }, true},
	} {
		r := clampRig(t)
		sent := tc.packet(r.conn(1))
		got := slices.Clone(sent)
		if r.out(got); bytes.Equal(got, sent) != tc.alone {
			t.Errorf("%s: %x left as %x", name, sent, got)
		}
	}
}

func TestClampAllocatesNothing(t *testing.T) {
	r := clampRig(t)
	c := r.conn(0).accept()
	sent := c.hostPacket(header{flags: flagACK, window: widest, options: signature(253)})
	packet := slices.Clone(sent)
	if n := testing.AllocsPerRun(100, func() { copy(packet, sent); r.out(packet) }); n > 0 || bytes.Equal(packet, sent) {
		t.Errorf("%v allocations, and %x", n, packet)
	}
}

// clamped is a connection, with the edge that its host believes in.
type clamped struct {
	*conn
	mss      int64
	hostEdge uint32
	furthest uint32 // of the edges that the peer has seen
	unacked  uint32
}

// announce acknowledges all but the last lag bytes, with at least the given
// window, and checks what the peer is shown.
func (c *clamped) announce(window uint16, lag uint32) {
	r, unit := c.r, int64(1)<<c.scale
	ack := c.theirs - lag
	c.unacked = lag
	window = uint16(min(max(int64(window), (int64(c.hostEdge-ack)+unit-1)/unit), widest))
	c.hostEdge = ack + uint32(window)<<c.scale

	shown := int64(c.show(header{flags: flagACK, ack: -lag, window: window})) * unit
	owed, s := max(int64(c.furthest-ack), 2*c.mss), r.Stats()
	if shown < min(owed, int64(window)*unit) {
		r.t.Fatalf("a window of %d bytes, with %d owed and %d offered", shown, owed, int64(window)*unit)
	}
	if active := r.ledger.lists[active].total.slots; shown >= owed+unit &&
		(active > int64(r.depth-min(s.Floor, r.depth/4)) || r.ledger.slots() > int64(len(r.dev.buffers))) {
		r.t.Fatalf("the window grew to %d bytes, with %d slots promised: %+v", shown, r.ledger.slots(), s)
	}
	c.furthest = c.edge
}

// Whatever well-behaved connections do, no edge moves back, none moves further
// than it must unless buffers are posted for it, and the rest is counted.
func TestClampKeepsItsPromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		slots := rapid.SampledFrom([]int64{1, 8, 33, 512}).Draw(t, "limit")
		r := newRig(t, oldestFirst, rapid.Bool().Draw(t, "slow"), Config{
			Policy: Clamp, MemoryLimit: slots * SlotSize, Size: rapid.SampledFrom([]int{1, 16, 256}).Draw(t, "size"),
		})
		var conns [6]*clamped
		live := func(yield func(*clamped) bool) {
			for _, c := range conns {
				if c != nil && !yield(c) {
					return
				}
			}
		}
		some := func(t *rapid.T) *clamped {
			n := rapid.IntRange(0, len(conns)-1).Draw(t, "conn")
			if conns[n] == nil {
				c := &clamped{conn: r.conn(n), mss: rapid.SampledFrom([]int64{536, 1460, 8960, fullSegment}).Draw(t, "mss")}
				c.theirs, c.scale = -rapid.Uint32().Draw(t, "isn"), rapid.IntRange(0, 12).Draw(t, "scale")
				c.synAck(uint16(c.mss), 60000)
				c.peer(header{flags: flagACK})
				c.hostEdge, c.furthest, conns[n] = c.theirs+60000, c.edge, c
			}
			return conns[n]
		}
		t.Repeat(map[string]func(*rapid.T){
			"announce": func(t *rapid.T) {
				c := some(t)
				c.announce(rapid.Uint16().Draw(t, "window"), rapid.Uint32Range(0, c.unacked).Draw(t, "lag"))
			},
			"receive": func(t *rapid.T) {
				c := some(t)
				for range rapid.IntRange(1, 20).Draw(t, "segments") {
					if n := min(int64(int32(c.edge-c.theirs)), c.mss-rapid.Int64Range(0, c.mss-1).Draw(t, "short by")); n > 0 {
						c.receive(int(n))
						c.unacked += uint32(n)
					}
				}
			},
			"close": func(t *rapid.T) {
				c := some(t)
				c.peer(header{flags: flagRST})
				conns[slices.Index(conns[:], c)] = nil
			},
			"census": func(*rapid.T) {
				r.wait(time.Millisecond)
				var all []Socket
				for c := range live {
					s := c.socket()
					s.Edge, s.MSS = c.hostEdge, uint16(c.mss)
					all = append(all, s)
					c.unacked = 0 // a host acknowledges all that its socket has
				}
				r.ApplyCensus(r.now, r.now, all, allOurs)
			},
			"wait": func(t *rapid.T) { r.wait(pauses.Draw(t, "pause")) },
			"": func(t *rapid.T) {
				r.settle()
				r.audit()
				var open, promised int64
				for c := range live {
					left := max(int64(int32(c.edge-c.theirs)), 0)
					open += left
					if r.ledger.flows[flowKey{endpointOf(c.local), endpointOf(c.remote)}].stage == idle {
						left = min(left, initialBurst*c.mss/2)
					}
					promised += left
				}
				if s := r.Stats(); s.OpenWindowBytes != open || promised > int64(len(r.dev.buffers))*SlotSize+s.ExcessBytes {
					t.Fatalf("%d bytes open and %d promised, with %d buffers: %+v", open, promised, len(r.dev.buffers), s)
				}
			},
		})
		r.finish()
	})
}

// onesSum adds 16-bit words modulo 65535, which is all that a checksum can tell apart.
func onesSum(p []byte) (sum int) {
	for i, b := range p {
		sum += int(b) << (8 * (1 - i%2))
	}
	return sum % 0xffff
}

// On a known connection, any packet leaves with the same sum and no larger a window.
func FuzzClamp(f *testing.F) {
	for n := range 2 {
		c := new(rig).conn(n)
		f.Add(c.hostPacket(header{flags: flagACK, window: widest, length: 3}))
		f.Add(c.hostPacket(header{flags: flagACK, window: widest, options: signature(19)}))
		f.Add(c.hostPacket(header{flags: flagSYN, window: widest, options: offer(100, 14)}))
	}
	f.Fuzz(func(t *testing.T, sent []byte) {
		r := newRig(t, oldestFirst, false, Config{Policy: Clamp, MemoryLimit: 8 * SlotSize})
		r.accepted(0, 2)
		got := slices.Clone(sent)
		r.out(got)
		r.audit()
		var before, after segment
		if onesSum(got) != onesSum(sent) || before.parse(sent) != after.parse(got) || after.window > before.window {
			t.Fatalf("%x left as %x", sent, got)
		}
		if before.header != nil {
			copy(after.header[14:18], before.header[14:])
		}
		if !bytes.Equal(got, sent) {
			t.Fatalf("more than the window and checksum of %x changed: %x", sent, got)
		}
	})
}
