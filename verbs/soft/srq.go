package soft

import (
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// A posted buffer that lies unused for one whole trimPeriod loses its pages.
	trimPeriod = 2 * time.Second
	// trimBatch bounds the time that one trim keeps the loop from its packets.
	trimBatch = 1024
)

// posted is a receive buffer.
type posted struct {
	id   uint64
	data []byte
}

// srq is a stack: the buffer posted last is used first, while it is still in the
// CPU's cache, and those at the bottom stay untouched and cost no memory.
type srq struct {
	id      uint64
	depth   int
	limit   int
	buffers ring.Ring[posted]

	// Counted from the bottom: buffers that have no pages, and buffers that have
	// not been used since the last trim.
	bare, unused int
}

// CreateSRQ implements [verbs.Device].
func (d *Device) CreateSRQ(depth int, id uint64) (verbs.SRQ, error) {
	if depth < 1 || depth > maxSRQDepth {
		return nil, fmt.Errorf("SRQ depth %d is not from 1 to %d", depth, maxSRQDepth)
	}
	s := &srq{id: id, depth: depth}
	d.srqs = append(d.srqs, s)
	return s, nil
}

func (s *srq) PostRecv(id uint64, b verbs.Buffer) error {
	if s.buffers.Len() == s.depth {
		return verbs.ErrQueueFull
	}
	s.buffers.Push(posted{id, b.Data})
	return nil
}

func (s *srq) Arm(limit int) error {
	if limit < 0 || limit >= s.depth {
		return fmt.Errorf("SRQ limit %d is not below the depth, %d", limit, s.depth)
	}
	s.limit = limit
	return nil
}

// claim takes a buffer for a new message. An empty message touches no memory, so
// it takes the coldest buffer; that also lets the owner drain all of them.
func (d *Device) claim(now time.Time, s *srq, empty bool) (b posted, ok bool) {
	switch {
	case s.buffers.Len() == 0:
		return b, false
	case empty:
		b = s.buffers.Pop()
		s.bare, s.unused = max(0, s.bare-1), max(0, s.unused-1)
	default:
		b = s.buffers.PopBack()
		s.bare, s.unused = min(s.bare, s.buffers.Len()), min(s.unused, s.buffers.Len())
	}
	if s.buffers.Len() < s.limit {
		s.limit = 0
		d.completions.Push(verbs.Completion{Kind: verbs.SRQLimit, ID: s.id})
	}
	if d.trimAt.IsZero() {
		d.trimAt = now.Add(trimPeriod)
	}
	return b, true
}

// trim releases the pages of unused buffers, and runs again while any has some.
func (d *Device) trim(now time.Time) {
	d.trimAt = time.Time{}
	for _, s := range d.srqs {
		for end := min(s.unused, s.bare+trimBatch); s.bare < end; s.bare++ {
			discard(s.buffers.At(s.bare).data)
		}
		s.unused = s.buffers.Len()
		if s.bare < s.unused {
			d.trimAt = now.Add(trimPeriod)
		}
	}
}
