package worker

import (
	"encoding/binary"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// segment is what the send queues know of a TCP segment.
type segment struct {
	seq, length uint32
}

// segmentOf reports whether m is a whole TCP segment that does no harm if it comes late.
func segmentOf(m *tx.Message) (_ segment, ok bool) {
	const headerLen, seqAt, offsetAt, flagsAt, finSynRst = 20, 4, 12, 13, 0x07
	if m.Control {
		return segment{}, false
	}
	ip := m.IP()
	t, ok := ip.Transport()
	tcp := ip[t.Offset:]
	if !ok || t.Protocol != packet.TCP || t.Fragment || len(tcp) < headerLen {
		return segment{}, false
	}
	headers := min(t.Offset+4*int(tcp[offsetAt]>>4), len(ip))
	cut := m.Made() * (m.Largest() - headers)
	return segment{binary.BigEndian.Uint32(tcp[seqAt:]) + uint32(cut), uint32(len(ip) - headers - cut)}, tcp[flagsAt]&finSynRst == 0
}

// data reports whether it is more than an ACK.
func (s segment) data() bool { return s.length > 0 }

// minus returns by how much s comes after other in sequence.
func (s segment) minus(other segment) int { return int(int32(s.seq - other.seq)) }

// sequences has how far the latest TCP flows have sent, by their hash. A flow that has lost its place to another starts anew.
type sequences [1024]struct{ hash, next uint32 }

// note takes a packet from the host, and marks it if it is a retransmission. Those are not dropped for their wait. If one is
// lost while an earlier segment arrives late, Linux takes its timeout for spurious (RFC 5682), and does not send it again before the next.
func (all *sequences) note(m *tx.Message) {
	const maxWindow = 1 << 27
	f := &all[m.Hash/verbs.MaxQueues%uint32(len(all))]
	s, ok := segmentOf(m)
	if !ok {
		if f.hash == m.Hash { // a SYN starts another sequence
			f.hash = 0
		}
		return
	}
	if behind := f.next - s.seq; f.hash == m.Hash && behind > 0 && behind <= maxWindow {
		m.Retransmission = s.data()
		s.length = max(s.length, behind)
	}
	f.hash, f.next = m.Hash, s.seq+s.length
}
