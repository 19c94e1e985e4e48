package loop

import "sync/atomic"

// Pipe carries values, each with a copy of a packet, from one goroutine to one loop. It allocates nothing.
type Pipe[T any] struct {
	to      *Loop
	entries []entry[T]
	arena   []byte

	// Positions in the arena count on for ever. The producer has filled it up to written,
	// and what lies before start or freed is free.
	written, start uint64
	tail           atomic.Uint64
	_              [64]byte // keeps the two ends' words in different cache lines
	head, freed    atomic.Uint64
}

type entry[T any] struct {
	value     T
	at, until uint64
}

// NewPipe returns a pipe with room for so many values, and so many bytes of their packets.
func NewPipe[T any](to *Loop, values, bytes int) *Pipe[T] {
	return &Pipe[T]{to: to, entries: make([]entry[T], values), arena: make([]byte, bytes)}
}

// Len counts the values that wait.
func (p *Pipe[T]) Len() int { return int(p.tail.Load() - p.head.Load()) }

// Crowded reports whether half of the room is taken, so that the producer should leave out what it can do without.
func (p *Pipe[T]) Crowded() bool {
	return p.Len() >= len(p.entries)/2 || p.written-max(p.start, p.freed.Load()) >= uint64(len(p.arena)/2)
}

// Push adds a value and wakes the loop, or reports that there is no room.
func (p *Pipe[T]) Push(v T, packet []byte) bool {
	size, at, waiting := uint64(len(p.arena)), p.written, p.Len()
	if waiting == 0 || at%size+uint64(len(packet)) > size {
		at = (at + size - 1) / size * size // an empty pipe starts anew, so that it touches few pages
	}
	if waiting == 0 {
		p.start, p.written = at, at
	}
	until := at + uint64(len(packet))
	if waiting == len(p.entries) || until-max(p.start, p.freed.Load()) > size {
		return false
	}
	copy(p.arena[at%size:], packet)
	p.written = until
	p.entries[p.tail.Load()%uint64(len(p.entries))] = entry[T]{v, at, until}
	p.tail.Add(1)
	p.to.bell.Ring()
	return true
}

// Drain hands take what waits now, and reports whether it took all. The value and the packet
// are take's until it returns. If it refuses them, they stay at the front.
func (p *Pipe[T]) Drain(take func(*T, []byte) bool) bool {
	for range p.Len() {
		e := &p.entries[p.head.Load()%uint64(len(p.entries))]
		taken := take(&e.value, p.arena[e.at%uint64(len(p.arena)):][:e.until-e.at:e.until-e.at])
		if !taken {
			return false
		}
		p.freed.Store(e.until)
		*e = entry[T]{}
		p.head.Add(1)
	}
	return true
}
