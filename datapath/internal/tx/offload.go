package tx

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/dhcp4"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// The host may leave checksums and segmentation to us. On a connection whose
// ends have agreed to it, that work is passed on to the other host, and is never
// done unless the packet is forwarded. For any other way out it is done here, as
// late as can be, since the way can change.

// A [packet.Offload] follows a packet with work left on it: its size, and behind UDP its inner offset too.
// In the IPoIB header's reserved field it would keep Wireshark from decoding the packet.
const tcpTrailerLen, udpTrailerLen = 2, 4

func trailerLen(kinds packet.Offloads) int {
	if kinds == packet.OffloadTCP {
		return tcpTrailerLen
	}
	return udpTrailerLen
}

// maxDatagrams is the most that one packet may stand for when it is written to a TAP. Later kernels take 128.
const maxDatagrams = 64

// crosses reports whether a connection that has agreed on some offloads carries such work.
func crosses(agreed, kinds packet.Offloads, segments int) bool {
	return agreed.Has(kinds) && (kinds == packet.OffloadTCP || segments > 1) && (!kinds.Has(packet.OffloadUDP) || segments <= maxDatagrams)
}

// A message that lacks up to maxPadding bytes of a whole slot is filled up with zeros. It is
// too long for one of the embedded engine's segmented sends, and a short packet ends such a
// send. With all its packets of one size, the rest of it can leave with the next message.
const maxPadding = 256

// offload is the work that is left on a message. The zero value is none.
type offload struct {
	work     packet.Offload
	kinds    packet.Offloads
	largest  uint16 // the size of the largest packet that it stands for
	segments uint16 // how many those are
	cut      uint16 // and how many of them have been made
}

func offloadOf(u *packet.Offloaded) offload {
	return offload{work: u.Offload, kinds: u.Kinds, largest: uint16(u.Largest()), segments: uint16(u.Segments())}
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

// CanOffload reports whether m can go with its work left undone, on a connection that has agreed on some offloads.
func (m *Message) CanOffload(agreed packet.Offloads) bool {
	return m.cut == 0 && crosses(agreed, m.kinds, m.Segments()) && HeaderLen+m.Size+trailerLen(m.kinds) <= srq.SlotSize
}

// WithTrailer returns what a connection carries for m.
func (m *Message) WithTrailer() verbs.Buffer {
	b := m.Wire()
	if m.work == packet.NoOffload {
		return b
	}
	b.Data = binary.BigEndian.AppendUint16(b.Data, m.work.Size())
	if trailerLen(m.kinds) == udpTrailerLen {
		b.Data = binary.BigEndian.AppendUint16(b.Data, m.work.Inner())
	}
	if n := len(b.Data); srq.SlotSize-n <= maxPadding {
		b.Data = b.Data[:srq.SlotSize]
		clear(b.Data[n:])
	}
	return b
}

// FromVirtio takes over the work that the host has left on a frame, and reports
// whether that makes sense. A lone checksum is made at once, unless it is unicast TCP's.
func (m *Message) FromVirtio(h *tuntap.Header) bool {
	v, body := &h.Virtio, m.Body()[:m.Size]
	segmented := v.GSOType != unix.VIRTIO_NET_HDR_GSO_NONE
	if v.Flags&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM == 0 {
		return !segmented
	}
	if segmented || v.ChecksumOffset == packet.TCPChecksumAt {
		switch u, ok := offloadedBy(v, h.Type, body); {
		case ok && u.Segments() == 1 && (u.Kinds != packet.OffloadTCP || h.Dst.IsMulticast()):
			u.Finish()
			return true
		case ok:
			m.offload = offloadOf(&u)
			return true
		}
	}
	start, at := int(v.ChecksumStart)-packet.EthernetLen, int(v.ChecksumOffset)
	if segmented || start < 0 || start+at+2 > len(body) {
		return false
	}
	packet.FinishChecksum(body[start:], at)
	return true
}

// Finish makes an ordinary packet of a message that stands for one segment.
func (m *Message) Finish() {
	u, _ := m.IP().Offloaded(m.work) // as FromVirtio has checked
	u.Finish()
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
	segment.Holds, segment.Retransmission = m.Holds, m.Retransmission
	m.cut++
	return segment, true
}

// Made returns how many segments Cut has made.
func (m *Message) Made() int { return int(m.cut) }

// Spent reports whether Cut has made all of m's segments.
func (m *Message) Spent() bool { return m.cut == m.segments }

// CutAll passes all of m's segments to send at once, each with a slot of its own to grow in, and frees m.
func (m Message) CutAll(now time.Time, send func(Message)) {
	for !m.Spent() {
		segment, ok := m.Cut(now)
		if !ok {
			break
		}
		send(segment)
	}
	m.Free()
}

// ToVirtio returns how to tell the host of the work that a peer has left on ip, on a connection that has agreed on some offloads.
func ToVirtio(ip packet.IP, trailer []byte, agreed packet.Offloads) (v tuntap.Virtio, ok bool) {
	if len(trailer) == 0 || agreed == 0 {
		return v, true
	}
	t, _ := ip.Transport() // Offloaded refuses what has none
	var work packet.Offload
	switch {
	case t.Protocol == packet.TCP && len(trailer) >= tcpTrailerLen:
		work = packet.GSO(binary.BigEndian.Uint16(trailer), 0)
	case len(trailer) >= udpTrailerLen && !dhcp4.IsMessage(ip): // DHCP has to be translated, and so never crosses whole
		work = packet.GSO(binary.BigEndian.Uint16(trailer), binary.BigEndian.Uint16(trailer[2:]))
	}
	u, ok := ip.Offloaded(work)
	if !ok || !crosses(agreed, u.Kinds, u.Segments()) || len(trailer) > trailerLen(u.Kinds)+maxPadding {
		return v, false
	}
	return Virtio(&u), true
}
