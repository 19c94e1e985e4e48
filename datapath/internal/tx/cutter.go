package tx

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// pieceAlign starts each piece on a cache line, which a card reads fastest.
const pieceAlign = 64

// Cutter makes the segments or the fragments of one packet, as they are asked for. They lie side by side
// in shared slots, so a piece's Body has no room to grow. The zero value has none to make.
type Cutter struct {
	account *Account
	state   State // of each piece
	kind    packet.EtherType
	largest int // of the pieces

	segments    packet.Offloaded
	next, count int // of the segments
	fragments   packet.Fragments
	// oversize has the segment that those are of, if segments are longer than a piece may be.
	oversize Message

	// room is what is left of the last piece's slot. The cutter has a share of that slot while it has room.
	room Message
}

// Whole reports whether m can be a datagram as it is.
func (m *Message) Whole() bool { return m.segments == 0 && (m.MTU == 0 || m.Size <= int(m.MTU)) }

// Cutter returns that of a message that is not Whole: for its segments if it stands for several, and for
// fragments of what is longer than its MTU. It fails on a packet that cannot be fragmented. m must outlast it.
func (m *Message) Cutter() (c Cutter, ok bool) {
	m.shortenSegments()
	c, ok = Cutter{account: m.account, kind: m.Type(), largest: m.Largest()}, true
	if m.MTU != 0 && m.Largest() > int(m.MTU) {
		c, ok = m.account.fragmenter(m.IP(), int(m.MTU))
	}
	if m.segments > 0 {
		c.segments, _ = m.IP().Offloaded(m.work) // as FromVirtio has checked
		c.next, c.count, c.fragments = int(m.cut), m.Segments(), packet.Fragments{}
	}
	c.state = State{Born: m.Born, From: m.From, Hash: m.Hash, Resent: m.Resent}
	return c, ok
}

// shortenSegments has TCP that is still to be segmented cut to m's MTU. Unlike fragments, such
// segments are resent one by one, and the receiver joins them.
func (m *Message) shortenSegments() {
	if m.kinds != packet.OffloadTCP || m.segments < 2 || m.cut > 0 || m.MTU == 0 || m.largest <= m.MTU {
		return
	}
	size := int(m.work.Size()) - int(m.largest-m.MTU)
	if size < int(packet.MinGSOSize) {
		return
	}
	u, _ := m.IP().Offloaded(packet.GSO(uint16(size), 0)) // as FromVirtio has checked
	m.offload = offloadOf(&u)
}

// fragmenter splits ip whatever it says of that.
func (a *Account) fragmenter(ip packet.IP, mtu int) (Cutter, bool) {
	a.pool.fragmentID++
	fragments, err := ip.ForceFragment(mtu, a.pool.fragmentID)
	return Cutter{account: a, kind: ip.Type(), largest: mtu, fragments: fragments}, err == nil
}

// More reports whether there is a piece left to make.
func (c *Cutter) More() bool { return c.next < c.count || c.fragments.More() }

// Next makes a piece, unless that needs a slot and the pool has none now.
func (c *Cutter) Next(now time.Time) (piece Message, ok bool) {
	if c.room.account == nil {
		c.room, ok = c.account.New(now)
		if !ok {
			return piece, false
		}
	}
	piece = c.room
	size, ok := c.write(now, piece.Body())
	if !ok {
		return Message{}, false
	}
	piece.State = c.state
	piece.Seal(c.kind, size)
	end := (HeaderLen + piece.Size + pieceAlign - 1) &^ (pieceAlign - 1)
	if !c.More() || end+HeaderLen+c.largest > len(piece.buffer.Data) {
		c.room = Message{} // its share goes to the piece
		return piece, true
	}
	c.account.pool.sharers[piece.slot]++
	piece.buffer.Data, c.room.buffer.Data = piece.buffer.Data[:end:end], piece.buffer.Data[end:]
	return piece, true
}

// write puts the next piece in buf, and returns its size.
func (c *Cutter) write(now time.Time, buf []byte) (size int, ok bool) {
	if c.fragments.More() {
		return c.fragments.Next(buf), true
	}
	if c.segments.Largest() <= c.largest {
		c.next++
		return len(c.segments.Segment(buf, c.next-1)), true
	}
	if c.oversize.account == nil {
		c.oversize, ok = c.account.New(now)
		if !ok {
			return 0, false
		}
	}
	segment := c.segments.Segment(c.oversize.Body(), c.next)
	c.next++
	inner, _ := c.account.fragmenter(segment, c.largest) // its headers are those of the whole, which passed
	c.fragments = inner.fragments
	return c.fragments.Next(buf), true
}

// Close gives up the slots that it holds, and the pieces that have not been made.
func (c *Cutter) Close() {
	if c.room.account != nil {
		c.room.Free()
	}
	if c.oversize.account != nil {
		c.oversize.Free()
	}
	*c = Cutter{}
}

// each passes all the pieces to send, and reports whether there were slots for them.
func (c *Cutter) each(now time.Time, send func(Message)) bool {
	defer c.Close()
	for c.More() {
		piece, ok := c.Next(now)
		if !ok {
			return false
		}
		send(piece)
	}
	return true
}

// Fragment passes the fragments of ip to send, whatever the packet says of that, and reports why if it could not make them all.
func (a *Account) Fragment(now time.Time, ip packet.IP, mtu int, send func(Message)) (why drop.Reason, ok bool) {
	c, ok := a.fragmenter(ip, mtu)
	if !ok {
		return drop.TooBig, false
	}
	c.state = State{Born: now}
	return drop.QueueFull, c.each(now, send)
}

// Split passes m to send, in segments if it stands for several, and in fragments of what is longer than mtu.
func (m Message) Split(now time.Time, mtu int, send func(Message)) {
	if m.segments == 0 && m.Size <= mtu {
		send(m)
		return
	}
	m.MTU = uint16(mtu)
	c, ok := m.Cutter()
	if !ok {
		m.Drop(drop.TooBig)
		return
	}
	sent := c.each(now, send)
	if !sent {
		m.account.Drops[drop.QueueFull]++
	}
	m.Free()
}
