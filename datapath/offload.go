package datapath

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// The host may leave TCP's checksum and segmentation to us. On a connection whose
// ends have agreed to it, that work is passed on to the other host, and is never
// done unless the packet is forwarded. For any other way out it is done here, as
// late as can be, since the way can change.

// trailerLen is the size of the [packet.Offload] that follows an unfinished packet.
// In the IPoIB header's reserved field it would keep Wireshark from decoding the packet.
const trailerLen = 2

// A message that lacks up to mostPadding bytes of a whole slot is filled up with zeros. It is
// too long for one of the embedded engine's segmented sends, and a short packet ends such a
// send. With all its packets of one size, the rest of it can leave with the next message.
const mostPadding = 256

// unfinished is what a message has of that work. The zero value has none.
type unfinished struct {
	offload  packet.Offload
	largest  uint16 // the size of the largest packet that it stands for
	segments uint16 // how many those are
	cut      uint16 // and how many of them have been made
}

// largestPacket is what has to fit the MTU of m's way.
func (m *message) largestPacket() int {
	if m.segments == 0 {
		return m.size
	}
	return int(m.largest)
}

// withTrailer returns what a connection carries for m.
func (p *Port) withTrailer(m message) verbs.Buffer {
	b := p.wire(m)
	if m.offload == packet.Finished {
		return b
	}
	b.Data = binary.BigEndian.AppendUint16(b.Data, uint16(m.offload))
	if n := len(b.Data); srq.SlotSize-n <= mostPadding {
		b.Data = b.Data[:srq.SlotSize]
		clear(b.Data[n:])
	}
	return b
}

// adopt takes over the work that the host has left on a frame, and reports
// whether that makes sense. All but unicast TCP is finished at once.
func (p *Port) adopt(h *tuntap.Header, m *message) bool {
	v, body := h.Virtio, p.body(m.slot)[:m.size]
	segmented := v.GSOType != unix.VIRTIO_NET_HDR_GSO_NONE
	if v.Flags&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM == 0 {
		return !segmented
	}
	start, at, offload := int(v.ChecksumStart)-packet.EthernetLen, int(v.ChecksumOffset), packet.ChecksumLeft
	if segmented {
		offload = packet.Offload(v.GSOSize)
	}
	if ip, err := packet.ParseIP(h.Type, body); err == nil && at == packet.TCPChecksumAt && !h.Dst.IsMulticast() {
		if u, ok := ip.Unfinished(offload); ok && u.Header == start {
			m.unfinished = unfinished{offload: u.Offload, largest: uint16(u.Largest()), segments: uint16(u.Segments())}
			return true
		}
	}
	if segmented || start < 0 || start+at+2 > len(body) {
		return false
	}
	packet.FinishChecksum(body[start:], at)
	return true
}

// arrivesAs returns how many messages an unfinished one will probably be for the peer, or 0 for a finished one.
func (p *peer) arrivesAs(m *message) int {
	if p.out != nil && p.out.offload {
		return min(int(m.segments), 1)
	}
	return int(m.segments)
}

// mustFinish reports whether an unfinished message can leave now, but not as it is.
func (p *peer) mustFinish(now time.Time, m *message) bool {
	if c := p.out; c != nil && c.ready {
		return !c.offload || m.cut > 0 || m.largestPacket() > c.mtu || headerLen+m.size+trailerLen > srq.SlotSize
	}
	// Datagrams have no window, and a backlog cut into them would overrun every queue
	// on its way. So what is more than one datagram's worth waits for the next connection,
	// unless that has failed too.
	return p.goesAsDatagram(now, m) || p.failures > 1 && m.largestPacket() <= p.datagramMTU(now)
}

// finishFront leaves an ordinary packet at the front of q in place of an unfinished
// one. Segments are cut one at a time, so that they take few slots and stay in order.
func (i *Interface) finishFront(now time.Time, q *ring.Ring[message]) {
	p, m := i.port, q.At(0)
	u, _ := p.ip(*m).Unfinished(m.offload) // as adopt has checked
	if m.segments == 1 {
		packet.FinishChecksum(u.IP[u.Header:], packet.TCPChecksumAt)
		m.unfinished = unfinished{}
		return
	}
	slot, ok := p.pool.Get(now)
	if !ok {
		i.discard(q.Pop(), drop.QueueFull)
		return
	}
	segment := p.seal(m.born, slot, u.Type(), len(u.Segment(p.body(slot), int(m.cut))))
	segment.from, segment.resent = m.from, m.resent
	if m.cut++; m.cut == m.segments {
		p.pool.Put(q.Pop().slot)
	}
	q.PushFront(segment)
}

// handOver returns how to tell the host of the work that a peer has left on ip.
func handOver(ip packet.IP, trailer []byte) (v tuntap.Virtio, ok bool) {
	if len(trailer) < trailerLen || len(trailer) > trailerLen+mostPadding {
		return v, len(trailer) == 0
	}
	u, ok := ip.Unfinished(packet.Offload(binary.BigEndian.Uint16(trailer)))
	if !ok {
		return v, false
	}
	v = tuntap.Virtio{
		Flags: unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, HeaderLen: uint16(packet.EthernetLen + u.Data),
		ChecksumStart: uint16(packet.EthernetLen + u.Header), ChecksumOffset: packet.TCPChecksumAt,
	}
	if u.Offload == packet.ChecksumLeft {
		return v, true
	}
	v.GSOType, v.GSOSize = unix.VIRTIO_NET_HDR_GSO_TCPV6, uint16(u.Offload)
	if ip.Is4() {
		v.GSOType = unix.VIRTIO_NET_HDR_GSO_TCPV4
	}
	if u.ReducesWindow() {
		v.GSOType |= unix.VIRTIO_NET_HDR_GSO_ECN
	}
	return v, true
}
