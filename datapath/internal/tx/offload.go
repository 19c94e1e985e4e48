package tx

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// The host may leave TCP's checksum and segmentation to us. On a connection whose
// ends have agreed to it, that work is passed on to the other host, and is never
// done unless the packet is forwarded. For any other way out it is done here, as
// late as can be, since the way can change.

// trailerLen is the size of the [packet.Offload] that follows a packet with work left on it.
// In the IPoIB header's reserved field it would keep Wireshark from decoding the packet.
const trailerLen = 2

// A message that lacks up to maxPadding bytes of a whole slot is filled up with zeros. It is
// too long for one of the embedded engine's segmented sends, and a short packet ends such a
// send. With all its packets of one size, the rest of it can leave with the next message.
const maxPadding = 256

// offload is the work that is left on a message. The zero value is none.
type offload struct {
	work     packet.Offload
	largest  uint16 // the size of the largest packet that it stands for
	segments uint16 // how many those are
	cut      uint16 // and how many of them have been made
}

// Segments returns how many packets a message with work left on it stands for, and otherwise 0.
func (m *Message) Segments() int { return int(m.segments) }

// Largest returns the size that has to fit the MTU of m's way.
func (m *Message) Largest() int {
	if m.segments == 0 {
		return m.Size
	}
	return int(m.largest)
}

// CanOffload reports whether m can go on a connection with its work left undone.
func (m *Message) CanOffload() bool { return m.cut == 0 && HeaderLen+m.Size+trailerLen <= srq.SlotSize }

// WithTrailer returns what a connection carries for m.
func (m *Message) WithTrailer() verbs.Buffer {
	b := m.Wire()
	if m.work == packet.NoOffload {
		return b
	}
	b.Data = binary.BigEndian.AppendUint16(b.Data, uint16(m.work))
	if n := len(b.Data); srq.SlotSize-n <= maxPadding {
		b.Data = b.Data[:srq.SlotSize]
		clear(b.Data[n:])
	}
	return b
}

// FromVirtio takes over the work that the host has left on a frame, and reports
// whether that makes sense. All but unicast TCP's is done at once.
func (m *Message) FromVirtio(h *tuntap.Header) bool {
	v, body := h.Virtio, m.Body()[:m.Size]
	segmented := v.GSOType != unix.VIRTIO_NET_HDR_GSO_NONE
	if v.Flags&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM == 0 {
		return !segmented
	}
	start, at, work := int(v.ChecksumStart)-packet.EthernetLen, int(v.ChecksumOffset), packet.ChecksumPartial
	if segmented {
		work = packet.Offload(v.GSOSize)
	}
	if ip, err := packet.ParseIP(h.Type, body); err == nil && at == packet.TCPChecksumAt && !h.Dst.IsMulticast() {
		if u, ok := ip.Offloaded(work); ok && u.Header == start {
			m.offload = offload{work: u.Offload, largest: uint16(u.Largest()), segments: uint16(u.Segments())}
			return true
		}
	}
	if segmented || start < 0 || start+at+2 > len(body) {
		return false
	}
	packet.FinishChecksum(body[start:], at)
	return true
}

// Finish makes an ordinary packet of a message that stands for one segment.
func (m *Message) Finish() {
	u, _ := m.IP().Offloaded(m.work) // as FromVirtio has checked
	packet.FinishChecksum(u.IP[u.Header:], packet.TCPChecksumAt)
	m.offload = offload{}
}

// Cut returns the next segment of a message that stands for several, as an ordinary packet. Segments are cut one
// at a time, so that they take few slots. If there is no slot, that is counted, and m is to be freed.
func (m *Message) Cut(now time.Time) (segment Message, ok bool) {
	u, _ := m.IP().Offloaded(m.work) // as FromVirtio has checked
	segment, ok = m.account.New(now)
	if !ok {
		m.account.Drops[drop.QueueFull]++
		return segment, false
	}
	segment.Seal(u.Type(), len(u.Segment(segment.Body(), int(m.cut))))
	segment.Born, segment.From, segment.Hash, segment.Resent = m.Born, m.From, m.Hash, m.Resent
	m.cut++
	return segment, true
}

// Spent reports whether Cut has made all of m's segments.
func (m *Message) Spent() bool { return m.cut == m.segments }

// ToVirtio returns how to tell the host of the work that a peer has left on ip.
func ToVirtio(ip packet.IP, trailer []byte) (v tuntap.Virtio, ok bool) {
	if len(trailer) < trailerLen || len(trailer) > trailerLen+maxPadding {
		return v, len(trailer) == 0
	}
	u, ok := ip.Offloaded(packet.Offload(binary.BigEndian.Uint16(trailer)))
	if !ok {
		return v, false
	}
	v = tuntap.Virtio{
		Flags: unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, HeaderLen: uint16(packet.EthernetLen + u.Data),
		ChecksumStart: uint16(packet.EthernetLen + u.Header), ChecksumOffset: packet.TCPChecksumAt,
	}
	if u.Offload == packet.ChecksumPartial {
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
