package srq

import "time"

const (
	// initialBurst is what a sender may send after a pause, in segments: Linux's
	// initial window (RFC 6928), to which it returns (RFC 5681, 4.1).
	initialBurst = 10
	// unscaledAllowance is the slots for a flow whose window scale is unknown.
	unscaledAllowance = 64
	// maxAcksDue bounds what one flow's own sends add, should its ACKs go unseen.
	maxAcksDue = 1024
	// maxWindow is above any window that TCP can announce (RFC 7323, 2.3).
	maxWindow = 1 << 30
)

// flowKey names a connection. Local is the end on the host's side, which for a
// forwarded flow is another machine.
type flowKey struct{ local, remote endpoint }

// stage says how a flow counts toward the target, and which list holds it.
type stage uint8

const (
	// tentative: the host has spoken and the peer has not answered. Anybody can
	// cause these, so they share a small budget.
	tentative stage = iota
	active
	idle
	// closed flows linger, so that neither a last ACK nor a stale census is taken for a new flow.
	closed
	stages
)

// flow is the ledger's entry for one TCP connection.
type flow struct {
	key flowKey
	connection

	peer   Peer
	stage  stage
	census uint32    // the latest census that listed it, or 0
	heard  time.Time // its latest packet
	since  time.Time // when it went to the back of its stage's list
	share  share     // what it adds to the ledger's totals

	credited bool // its peer sends only what it is granted, so its window calls for no buffer

	older, newer       *flow // in its stage's list
	prevPeer, nextPeer *flow // among its peer's flows
}

// connection follows the headers of one incarnation of a flow. The host's
// segments are believed. The peer's count only where they fit what the host has said.
type connection struct {
	// The peer's data: the host has acknowledged up to acked, the daemon has
	// seen up to next, and the window ends at edge.
	acked, next, edge seq
	fin               seq    // the place of the peer's FIN, if finSeen
	window            uint16 // the host's latest window field
	scale             int8   // the host's, or noScale while unknown
	mss               uint16 // the smaller of the two ends'; 0 while unknown
	mean              int32  // of the peer's recent segments
	largest           uint16 // of all its segments

	// Under Clamp, window and edge are those that the peer was shown.
	promised seq  // the furthest edge so far
	clamped  bool // the host's latest window was larger

	// The host's data: una to sent is unacknowledged, in about acksDue segments.
	una, sent seq
	acksDue   int32

	synSent   bool // the host's SYN is unanswered, and scale only an offer
	sending   bool // una and sent are known
	confirmed bool // the peer or a census has shown that the connection exists
	finSeen   bool
	finSent   bool
	reset     bool
}

// share is what flows add to the ledger.
type share struct {
	open    int64 // bytes of open window
	counted int64 // those of them that slots stands for
	slots   int64

	clamped, clampedSlots int64 // the flows that are clamped, and their part of slots
}

func (s *share) add(t share, sign int64) {
	s.open += sign * t.open
	s.counted += sign * t.counted
	s.slots += sign * t.slots
	s.clamped += sign * t.clamped
	s.clampedSlots += sign * t.clampedSlots
}

// bytesIn returns the bytes of window that some of the slots stand for, on average.
func (s *share) bytesIn(slots int64) int64 {
	if slots <= 0 {
		return 0
	}
	return int64(float64(s.counted) * float64(slots) / float64(s.slots))
}

// peerDone reports whether all of the peer's data has come. A stray FIN is
// forgotten as soon as data passes it.
func (c *connection) peerDone() bool { return c.finSeen && c.next.within(c.fin, c.fin+1) }

// stageNow returns the stage of a connection that has just had a packet.
func (c *connection) stageNow() stage {
	switch {
	case c.reset || c.finSent && c.peerDone():
		return closed
	case c.confirmed:
		return active
	}
	return tentative
}

// segmentSize is how many bytes of window one slot is taken to cover.
func (c *connection) segmentSize() int32 { return max(c.mean, int32(c.mss/2), minMSS/2) }

// shareAt returns what the flow adds to the ledger in a stage. Where the
// scale is unknown, open is the least that the window can be.
func (f *flow) shareAt(st stage) share {
	var s share
	if st == closed {
		return s
	}
	size := f.segmentSize()
	if !f.peerDone() {
		open := max(int32(f.edge-f.next), 0)
		s.open, s.counted = int64(open), int64(open)
		s.slots = int64((uint32(open) + uint32(size) - 1) / uint32(size))
		if f.scale == noScale && f.window != 0 {
			s.slots = unscaledAllowance
		}
		if f.clamped {
			s.clamped, s.clampedSlots = 1, s.slots+int64(f.acksDue)
		}
	}
	if f.credited {
		return share{open: s.open}
	}
	if st != idle {
		s.slots += int64(f.acksDue)
	} else if s.slots > initialBurst {
		s.slots, s.counted = initialBurst, min(s.counted, initialBurst*int64(size))
	}
	return s
}

// burst returns the buffers that the window of a flow with credits would fill. It is 0 for one that has shown itself to be of small segments, which get packed.
func (f *flow) burst() int {
	if f == nil || !f.credited || f.mean > 0 && f.largest < f.mss/2 {
		return 0
	}
	return int(f.share.open / SlotSize)
}

// opened returns the connection that the host's SYN begins. The window of a SYN
// is never scaled, and a SYN-ACK offers a scale only if the SYN did (RFC 7323, 2.2).
func opened(s *segment) connection {
	c := connection{
		window: s.window, scale: max(s.scale, 0), mss: s.mss,
		una: s.seq + 1, sent: s.seq + 1 + seq(s.length), sending: true,
		synSent: !s.has(flagACK),
	}
	c.startAt(s.ack)
	return c
}

func (c *connection) startAt(next seq) {
	c.acked, c.next, c.edge = next, next, next+seq(c.window)
	c.promised = c.edge
}

// hostSent takes in one of the host's segments that has an ACK and neither SYN nor RST.
func (c *connection) hostSent(s *segment) {
	if c.synSent {
		// The answer went unseen, and with it whether the peer scales.
		c.synSent, c.scale = false, noScale
		c.startAt(s.ack)
	}
	if c.reset {
		// ACKs that were queued before the reset prove nothing. Progress does.
		if !s.ack.after(c.next) {
			return
		}
		c.reset = false
	}
	if !s.ack.within(c.acked, c.next) {
		c.next = s.ack
	}
	c.acked, c.window = s.ack, s.window
	c.placeEdge()

	if !c.sending || !s.seq.within(c.una-maxWindow, c.una+maxWindow) {
		c.una, c.sent, c.acksDue, c.sending = s.seq, s.seq, 0, true
	}
	end := s.seq + seq(s.length)
	if s.has(flagFIN) {
		c.finSent = true
		end++
	}
	if end.after(c.sent) {
		c.sent = end
		c.acksDue = min(c.acksDue+max(s.unfinished, 1), maxAcksDue)
	}
}

func (c *connection) placeEdge() { c.edge = c.acked + seq(c.window)<<max(c.scale, 0) }

// peerSent takes in one of the peer's segments, other than a bare SYN, and
// reports whether it belongs to the connection.
func (c *connection) peerSent(s *segment) bool {
	acks := s.has(flagACK) && c.sending && s.ack.within(c.una, c.sent)
	switch {
	case c.reset:
		return false
	case s.has(flagRST):
		// Only a reset at the next sequence number is obeyed (RFC 5961, 3.2).
		c.reset = c.synSent && acks || !c.synSent && s.seq.within(c.acked-1, c.next+1)
		return c.reset
	case c.synSent != s.has(flagSYN), c.synSent && !acks:
		return false
	case c.synSent:
		c.synSent, c.confirmed, c.mss = false, true, min(c.mss, s.mss)
		if s.scale == noScale {
			c.scale = 0
		}
		c.startAt(s.seq + 1)
		return true
	}

	edge := c.edge
	if c.scale == noScale {
		edge = c.acked + seq(c.window)<<maxScale
	}
	end := s.seq + seq(s.length)
	fits := !c.next.after(edge) && end.within(c.next, edge)
	if acks {
		c.confirmed = true
		c.acknowledged(s.ack)
	}
	if !fits {
		return acks
	}
	// Data beyond a hole is left for the host's ACK to count: the hole is still to come.
	if !s.seq.after(c.next) {
		c.next = end
	}
	if s.partial {
		return true
	}
	if s.length > 0 {
		// A moving mean that reaches a steady size, from below.
		c.mean += (int32(s.length) - c.mean + 7) >> 3
		c.largest = max(c.largest, uint16(s.length))
	}
	if s.has(flagFIN) {
		c.fin, c.finSeen = end, true
	}
	return true
}

// acknowledged lowers acksDue in proportion to the bytes that ack covers.
func (c *connection) acknowledged(ack seq) {
	if ack == c.una {
		return
	}
	before, left := int64(c.sent-c.una), int64(c.sent-ack)
	c.una = ack
	c.acksDue = int32(max((int64(c.acksDue)*left+before/2)/before, min(left, 1)))
}
