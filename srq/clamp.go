package srq

import "encoding/binary"

// minSegments is the window that no flow is held below. The host believes that
// it has advertised more than the sender saw, so it sends no window update; but
// it acknowledges every second full segment at once (RFC 5681, 4.2), and each
// ACK then makes room for two more.
const minSegments = 2

// allowance is the buffers that the Clamp policy has to promise.
type allowance struct {
	capacity int64 // all that can be posted
	reserve  int64 // the part that is kept from active flows
}

// allowance keeps the floor for what no window bounds, and for the first segments
// of new flows, but never lets it take more than a quarter: many flows need the
// rest for speed, and with an eighth their probes and retransmissions drew RNR NAKs.
func (q *Queue) allowance() allowance {
	capacity := q.capacity
	if p := q.pool; !p.retry.until.IsZero() {
		// Memory has run out short of the limit. One chunk more keeps the pool trying.
		capacity = min(capacity, p.allocated+chunkSlots)
	}
	return allowance{capacity: int64(capacity), reserve: int64(min(q.floor, capacity/4))}
}

// shared returns the slots that the active flows share. The others are not
// sending, so they draw on the reserve first.
func (l *ledger) shared(b allowance) int64 {
	return b.capacity - max(b.reserve, l.slots()-l.lists[active].total.slots)
}

// excess returns how many slots are promised beyond the allowance.
func (l *ledger) excess(b allowance) int64 {
	return max(l.lists[active].total.slots-l.shared(b), l.total().slots-b.capacity)
}

// room returns how many slots of window f may have: its fair share, as far as
// that is not promised to others.
//
// The share is what the flows that are content leave, divided among those that
// are clamped and f. As every flow is judged anew at each of its segments, the
// shares settle at the max-min fair ones.
func (l *ledger) room(f *flow, b allowance) int64 {
	l.recount(f, share{})
	others, shared := &l.lists[active].total, l.shared(b)
	fair := (shared - (others.slots - others.clampedSlots)) / (others.clamped + 1)
	free := shared - others.slots
	if !f.confirmed {
		free -= l.lists[tentative].total.slots
	}
	return max(min(fair, free)-int64(f.acksDue), 0)
}

// clamp lowers the window of s, which f has just taken in, to what f has room
// for. advanced says whether s acknowledges anything new.
func (l *ledger) clamp(f *flow, s *segment, b allowance, advanced bool) {
	// A duplicate ACK counts as one only if its window is the same (RFC 5681, 2).
	duplicate := f.clamped && !advanced && s.length == 0
	if f.clamped = false; f.scale == noScale {
		return
	}
	scale := f.scale
	if s.has(flagSYN) {
		scale = 0
	}

	// What is owed is rounded up to the scale, and what is granted down.
	owed := max(int64(int32(f.promised-s.ack)), minSegments*int64(max(f.mss, f.largest, minMSS)))
	window := (owed + 1<<scale - 1) >> scale
	if !duplicate {
		window = max(window, l.room(f, b)*int64(f.segmentSize())>>scale)
	}
	if window < int64(s.window) && !s.signed() {
		s.setWindow(uint16(window))
		if f.clamped = true; !f.reset {
			f.window, f.edge = s.window, s.ack+seq(s.window)<<scale
		}
	}
	if edge := s.ack + seq(s.window)<<scale; !f.promised.within(edge, edge+maxWindow) {
		f.promised = edge
	}
}

// signed reports whether a change to the header would make the peer drop the segment.
func (s *segment) signed() bool {
	const md5, authentication = 19, 29 // RFC 2385, RFC 5925
	for kind := range s.options {
		if kind == md5 || kind == authentication {
			return true
		}
	}
	return s.underAH
}

// setWindow rewrites the packet. The checksum is adjusted (RFC 1624, 3), which
// serves a first fragment too, and leaves a wrong one wrong.
func (s *segment) setWindow(window uint16) {
	sum := uint32(^binary.BigEndian.Uint16(s.header[16:])) + uint32(^s.window) + uint32(window)
	sum = sum&0xffff + sum>>16
	sum += sum >> 16
	s.window = window
	binary.BigEndian.PutUint16(s.header[14:], window)
	if s.unfinished == 0 {
		binary.BigEndian.PutUint16(s.header[16:], ^uint16(sum))
	}
}
