package tx

import (
	"encoding/binary"

	"github.com/ipoibd/ipoibd/verbs"
)

// A packed message is several ordinary ones in a row. Each has the length of all that follows its IPoIB
// header, up to the next, in the header's reserved field. Only a connection with credits carries them.

// MaxPacked is the most packets in a message. It bounds the work that one credit can cause.
const MaxPacked = 64

const lengthAt = 2

// Pack is a message for a connection. It is built in the slot of its first packet.
type Pack struct {
	Wire    verbs.Buffer
	Packets int
}

// NewPack returns a message that has m alone, in the ordinary form.
func NewPack(m *Message) Pack {
	return Pack{m.WithTrailer(), 1}
}

// Reseal gives a message that may have been the first of a pack its ordinary header again.
func (m *Message) Reseal() { m.Seal(m.Type(), m.Size) }

// Add copies m to the end, if there is room, and reports whether there was.
func (p *Pack) Add(m *Message) bool {
	end, room := len(p.Wire.Data), cap(p.Wire.Data) // a fragment has only a part of its slot
	if p.Packets == MaxPacked || end+m.Size > room {
		return false
	}
	next := m.WithTrailer().Data
	if end+len(next) > room {
		return false
	}
	if p.Packets == 1 {
		binary.BigEndian.PutUint16(p.Wire.Data[lengthAt:], uint16(end-HeaderLen))
	}
	p.Wire.Data = append(p.Wire.Data, next...)
	binary.BigEndian.PutUint16(p.Wire.Data[end+lengthAt:], uint16(len(next)-HeaderLen))
	p.Packets++
	return true
}

// Unpack passes each of the messages in wire to take, and reports whether it was well formed. If not, it passes none.
func Unpack(wire []byte, take func(message []byte)) bool {
	if len(wire) < HeaderLen || binary.BigEndian.Uint16(wire[lengthAt:]) == 0 {
		take(wire)
		return true
	}
	size := func(rest []byte) int { return HeaderLen + int(binary.BigEndian.Uint16(rest[lengthAt:])) }
	for rest, count := wire, 0; len(rest) > 0; rest, count = rest[size(rest):], count+1 {
		if count == MaxPacked || len(rest) < HeaderLen || size(rest) == HeaderLen || size(rest) > len(rest) {
			return false
		}
	}
	for len(wire) > 0 {
		n := size(wire)
		take(wire[:n:n])
		wire = wire[n:]
	}
	return true
}
