package srq

import (
	"net/netip"
	"testing"
	"time"
)

// With these, a window field counts KiB, and a slot covers halfMSS bytes at first.
const (
	testScale = 10
	testMSS   = 65480
	halfMSS   = testMSS / 2
)

func slotsFor(open int64, segment int64) int { return int((open + segment - 1) / segment) }

// conn plays both ends of a TCP connection, and knows its true window.
type conn struct {
	r             *rig
	local, remote netip.AddrPort
	ours, theirs  uint32 // the next sequence numbers
	edge          uint32
	scale         int
	peerClosed    bool
}

// conn returns connection number n, whose sequence numbers are about to wrap.
func (r *rig) conn(n int) *conn {
	c := &conn{r: r, local: local4, ours: 1<<32 - 5000, theirs: 1<<32 - 70000, scale: testScale}
	addr := netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})
	if n%2 == 1 {
		c.local, addr = local6, netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 13: byte(n >> 16), byte(n >> 8), byte(n)})
	}
	c.remote, c.edge = netip.AddrPortFrom(addr, 40000), c.theirs
	return c
}

func (c *conn) hostPacket(h header) []byte {
	h.seq, h.ack = h.seq+c.ours, h.ack+c.theirs
	return build(c.local, c.remote, h)
}

func (c *conn) peerPacket(h header) []byte {
	h.seq, h.ack = h.seq+c.theirs, h.ack+c.ours
	return build(c.remote, c.local, h)
}

// host and peer send a segment whose numbers are relative to the next ones.
func (c *conn) host(h header) bool { return c.r.out(c.hostPacket(h)) }
func (c *conn) peer(h header)      { c.r.in(c.peerPacket(h)) }

const minusOne = 1<<32 - 1

func (c *conn) answerSYN(peerMSS uint16) {
	c.peer(header{flags: flagSYN, seq: minusOne, options: offer(peerMSS, 3)})
	c.host(header{flags: flagSYN | flagACK, seq: minusOne, window: 60000, options: offer(testMSS, c.scale)})
	c.edge = c.theirs + 60000
}

func (c *conn) accept() *conn {
	c.answerSYN(testMSS)
	c.peer(header{flags: flagACK})
	return c
}

func (c *conn) dial(peerScale int) {
	c.host(header{flags: flagSYN, seq: minusOne, ack: -c.theirs, window: 60000, options: offer(testMSS, c.scale)})
	c.peer(header{flags: flagSYN | flagACK, seq: minusOne, options: offer(testMSS, peerScale)})
	if c.edge = c.theirs + 60000; peerScale == noScale {
		c.scale = 0
	}
}

func (c *conn) announce(window uint16) bool {
	c.edge = c.theirs + uint32(window)<<max(c.scale, 0)
	return c.host(header{flags: flagACK, window: window})
}

func (c *conn) receive(length int) {
	c.peer(header{flags: flagACK, length: length})
	c.theirs += uint32(length)
}

func (c *conn) peerFIN() {
	c.peer(header{flags: flagACK | flagFIN})
	c.theirs++
	c.peerClosed = true
}

func (c *conn) hostFIN(window uint16) {
	c.host(header{flags: flagACK | flagFIN, window: window})
	c.ours++
	c.edge = c.theirs + uint32(window)<<max(c.scale, 0)
}

func (c *conn) open() int64 {
	if c.peerClosed {
		return 0
	}
	return int64(c.edge - c.theirs)
}

func (c *conn) socket() Socket {
	return Socket{Local: c.local, Remote: c.remote, Next: c.theirs, Edge: c.edge, MSS: testMSS, Scale: uint8(max(c.scale, 0)), PeerClosed: c.peerClosed}
}

func TestWindowScaleComesFromBothSYNs(t *testing.T) {
	for name, tc := range map[string]struct {
		open func(*conn)
		want int64
	}{
		"accepted":             {func(c *conn) { c.accept() }, 4096 << testScale},
		"accepted, unscaled":   {func(c *conn) { c.scale = noScale; c.accept() }, 4096},
		"dialled":              {func(c *conn) { c.dial(2) }, 4096 << testScale},
		"dialled, peer cannot": {func(c *conn) { c.dial(noScale) }, 4096},
	} {
		for family := range 2 {
			t.Run(name, func(t *testing.T) {
				r := plainRig(t)
				c := r.conn(family)
				tc.open(c)
				r.expect(60000, 2)
				c.announce(4096)
				r.expect(tc.want, slotsFor(tc.want, halfMSS))
			})
		}
	}
}

func TestSegmentSize(t *testing.T) {
	const window = 4096 << testScale
	r := plainRig(t)
	c := r.conn(0).accept()
	for _, tc := range []struct{ length, size int }{{60000, 60000}, {200, halfMSS}} {
		for range 100 {
			c.receive(tc.length)
			c.announce(4096)
		}
		r.expect(window, slotsFor(window, int64(tc.size)))
	}

	r = plainRig(t)
	c = r.conn(0)
	c.answerSYN(1460)
	c.peer(header{flags: flagACK})
	c.announce(1024)
	r.expect(1<<20, slotsFor(1<<20, 730))
}

func TestWindowShrinksByWhatHasCome(t *testing.T) {
	r := plainRig(t)
	c := r.conn(0).accept()
	c.announce(1024)
	expectOpen := func(received int64) {
		t.Helper()
		r.expect(1<<20-received, slotsFor(1<<20-received, halfMSS))
	}
	c.receive(40000)
	c.receive(40000) // across the wrap
	expectOpen(80000)
	c.peer(header{flags: flagACK, seq: 1<<32 - 40000, length: 40000})
	expectOpen(80000)
	c.peer(header{flags: flagACK, seq: 1000, length: 1000}) // after a hole
	expectOpen(80000)

	// A first fragment counts for its own bytes, and its FIN lies beyond them.
	r.in(patch(c.peerPacket(header{flags: flagACK | flagFIN, length: 1000}), 6, 0x20))
	expectOpen(81000)
}

func TestAcksDue(t *testing.T) {
	r := plainRig(t)
	c := r.conn(0).accept()
	for i := range uint32(100) {
		c.host(header{flags: flagACK, seq: i * 500, length: 500})
	}
	c.host(header{flags: flagACK, length: 500}) // sent again
	r.expect(0, 100)
	c.peer(header{flags: flagACK, ack: 30000})
	r.expect(0, 40)
	c.peer(header{flags: flagACK, ack: 50001}) // never sent
	r.expect(0, 40)
	c.peer(header{flags: flagACK, ack: 50000})
	r.expect(0, 0)
}

func TestIdleFlowCountsAsOneBurst(t *testing.T) {
	const window = 8192 << testScale
	r := plainRig(t)
	c := r.conn(0).accept()
	c.announce(8192)
	r.wait(4900 * time.Millisecond)
	r.expect(window, slotsFor(window, halfMSS))
	r.wait(5 * time.Second)
	r.expect(window, initialBurst)
	if s := r.Stats(); s.Posted != s.Target || s.MemoryBytes != 18<<20 || s.UncoveredBytes != 0 {
		t.Fatalf("after 10 s: %+v", s)
	}
	c.receive(1)
	r.expect(window-1, slotsFor(window, halfMSS))
	if s := r.Stats(); s.Posted != s.Target {
		t.Fatalf("awake: %+v", s)
	}
	r.wait(lifetime[active] + lifetime[idle])
	r.expect(0, 0)
}

func TestEnds(t *testing.T) {
	const window = 1024 << testScale
	full := slotsFor(window, halfMSS)
	for name, tc := range map[string]struct {
		end          func(*conn)
		open         int64
		slots, flows int
	}{
		"host's FIN":   {func(c *conn) { c.hostFIN(1024) }, window, full + 1, 1},
		"peer's FIN":   {func(c *conn) { c.peerFIN(); c.announce(1024) }, 0, 0, 1},
		"host first":   {func(c *conn) { c.hostFIN(1024); c.peerFIN(); c.announce(1024) }, 0, 0, 0},
		"peer first":   {func(c *conn) { c.peerFIN(); c.hostFIN(1024); c.peer(header{flags: flagACK}) }, 0, 0, 0},
		"early FIN":    {func(c *conn) { c.peer(header{flags: flagACK | flagFIN, seq: 10}) }, window, full, 1},
		"hole filled":  {func(c *conn) { c.peer(header{flags: flagACK | flagFIN, seq: 10}); c.receive(10) }, 0, 0, 1},
		"host's RST":   {func(c *conn) { c.host(header{flags: flagRST}); c.receive(100) }, 0, 0, 0},
		"peer's RST":   {func(c *conn) { c.peer(header{flags: flagRST}); c.announce(1024) }, 0, 0, 0},
		"stray RST":    {func(c *conn) { c.peer(header{flags: flagRST, seq: 5000}) }, window, full, 1},
		"stray FIN":    {func(c *conn) { c.peer(header{flags: flagFIN, seq: 1 << 30}) }, window, full, 1},
		"stray SYN":    {func(c *conn) { c.peer(header{flags: flagSYN, options: offer(100, 1)}) }, window, full, 1},
		"ignored RST":  {func(c *conn) { c.peer(header{flags: flagRST}); c.receive(100); c.announce(1024) }, window, full, 1},
		"ignored FIN":  {func(c *conn) { c.peer(header{flags: flagFIN}); c.receive(100); c.announce(1024) }, window, full, 1},
		"peer is gone": {func(c *conn) { c.r.ForgetPeer(1) }, 0, 0, 0},
		"another is":   {func(c *conn) { c.r.ForgetPeer(2) }, window, full, 1},
		"flow moved": {func(c *conn) {
			c.r.Outbound(c.r.now, 2, c.hostPacket(header{flags: flagACK, window: 1024}))
			c.r.ForgetPeer(1)
		}, window, full, 1},
		"port reused": {func(c *conn) { c.peerFIN(); c.theirs, c.scale = 1<<31, 2; c.accept().announce(1024) }, 4096, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := plainRig(t)
			c := r.conn(0).accept()
			c.announce(1024)
			tc.end(c)
			r.expect(tc.open, tc.slots)
			if got := r.Stats().Flows; got != tc.flows {
				t.Errorf("%d flows, want %d", got, tc.flows)
			}
		})
	}
}

func TestFloodsAreBounded(t *testing.T) {
	r := plainRig(t)
	r.conn(0).accept().announce(1024)
	before := r.Stats()
	for n := 1; n < 1000; n++ {
		for _, flags := range []tcpFlags{flagSYN, flagSYN | flagACK, flagACK, flagACK | flagFIN, flagRST} {
			r.conn(n).peer(header{flags: flags, window: 65535, length: 10})
		}
	}
	if got := r.Stats(); got != before {
		t.Fatalf("stray segments changed %+v to %+v", before, got)
	}

	for n := 1; n <= maxTentative+500; n++ {
		r.conn(n).answerSYN(minMSS)
	}
	if s := r.Stats(); s.Target != before.Target+tentativeSlots || s.Flows != 1+maxTentative || s.FlowsRefused != 500 {
		t.Fatalf("in a SYN flood: %+v", s)
	}
	r.wait(lifetime[tentative])
	r.expect(1<<20, initialBurst)
}

func TestFullLedger(t *testing.T) {
	r := plainRig(t)
	sockets := make([]Socket, maxFlows+1)
	for n := range sockets {
		sockets[n] = r.conn(n).socket()
	}
	r.ApplyCensus(r.now, r.now, sockets, allOurs)
	c := r.conn(maxFlows + 1)
	step := func(what string, open int64, refused uint64) {
		t.Helper()
		if s := r.Stats(); s.Flows != maxFlows || s.OpenWindowBytes != open || s.FlowsRefused != refused {
			t.Fatalf("%s: %+v", what, s)
		}
	}
	c.accept()
	step("all active", 0, 2)
	r.conn(0).host(header{flags: flagRST})
	c.accept()
	step("one closed", 60000, 2)
	r.wait(lifetime[active])
	r.conn(maxFlows + 2).accept()
	step("all idle", 120000, 3)
	r.ForgetPeer(UnknownPeer)
	r.expect(120000, 4)
}
