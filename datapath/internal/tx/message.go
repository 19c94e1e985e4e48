package tx

import (
	"encoding/binary"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// HeaderLen is the size of the IPoIB header: an EtherType and two reserved bytes (RFC 4391 §6).
	HeaderLen = 4
	// MaxMTU is the largest IP packet of connected mode.
	MaxMTU = 65520
	// Lifetime is how long a packet is worth sending.
	Lifetime = time.Second
)

// Type returns the EtherType in an IPoIB header.
func Type(wire []byte) packet.EtherType { return packet.EtherType(binary.BigEndian.Uint16(wire)) }

// Append appends a packet behind its IPoIB header.
func Append(wire []byte, t packet.EtherType, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint32(wire, uint32(t)<<16), payload...)
}

// Message is a send slot with an IPoIB header and a packet in it.
type Message struct {
	State
	account *Account
	slot    srq.Slot
	buffer  verbs.Buffer
}

// State is all that is known of a message beside its bytes.
type State struct {
	Size int // without the header
	Born time.Time
	From packet.MAC // the station that sent it
	Hash uint32     // of its flow
	// MTU, unless 0, is the size of the fragments in which a longer message is to leave as datagrams.
	MTU uint16
	offload

	Control bool  // ARP or NDP, which must go over UD (RFC 4755 §7)
	Gated   bool  // it announces a window whose buffers were not all posted
	Resent  bool  // it was on a QP that failed
	Holds   uint8 // how often it has been held for the next connection

	Retransmission bool // by TCP
}

// Body returns the room behind the IPoIB header.
func (m *Message) Body() []byte { return m.buffer.Data[HeaderLen:] }

// Seal writes the IPoIB header before the first size bytes of the body.
func (m *Message) Seal(t packet.EtherType, size int) {
	binary.BigEndian.PutUint32(m.buffer.Data, uint32(t)<<16)
	m.Size = size
}

// Type returns the message's EtherType.
func (m *Message) Type() packet.EtherType { return Type(m.buffer.Data) }

// IP returns the packet of a message that is not ARP.
func (m *Message) IP() packet.IP { return m.Body()[:m.Size] }

// Wire returns the header and the packet.
func (m *Message) Wire() verbs.Buffer { return m.buffer.Slice(0, HeaderLen+m.Size) }

// Stale reports whether the message has outlived its use.
func (m *Message) Stale(now time.Time) bool { return now.Sub(m.Born) >= Lifetime }

// Free gives the slot back, unless other pieces of a [Cutter] still have it.
func (m Message) Free() {
	if sharers := &m.account.pool.sharers[m.slot]; *sharers > 0 {
		*sharers--
		return
	}
	m.account.charge(-1)
	m.account.pool.Put(m.slot)
}

// Drop is Free for a message that was not sent.
func (m Message) Drop(why drop.Reason) {
	m.account.Drops[why]++
	m.Free()
}
