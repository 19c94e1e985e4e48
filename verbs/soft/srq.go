package soft

import (
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"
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

	// Of an SRQ's buffers.
	order    uint64
	resident *residency
}

// srq uses the buffer that was posted last, while it is still in the CPU's cache,
// and one that has no pages only when there is no other. So buffers that stand
// ready for wide windows cost no memory until a stall needs them.
type srq struct {
	device *Device
	id     uint64
	depth  int
	limit  int
	posts  uint64

	warm, bare ring.Ring[posted]
	unused     int // of warm, from its oldest: those not used since the last trim
}

// CreateSRQ implements [verbs.Device].
func (d *Device) CreateSRQ(depth int, id uint64) (verbs.SRQ, error) {
	if depth < 1 || depth > maxSRQDepth {
		return nil, fmt.Errorf("SRQ depth %d is not from 1 to %d", depth, maxSRQDepth)
	}
	s := &srq{device: d, id: id, depth: depth}
	d.srqs = append(d.srqs, s)
	return s, nil
}

func (s *srq) len() int { return s.warm.Len() + s.bare.Len() }

func (s *srq) PostRecv(id uint64, b verbs.Buffer) error {
	if s.len() == s.depth {
		return verbs.ErrQueueFull
	}
	s.posts++
	if p := (posted{id, b.Data, s.posts, s.device.resident(b)}); *p.resident != bare {
		s.warm.Push(p)
	} else {
		s.bare.Push(p)
	}
	return nil
}

func (s *srq) Arm(limit int) error {
	if limit < 0 || limit >= s.depth {
		return fmt.Errorf("SRQ limit %d is not below the depth, %d", limit, s.depth)
	}
	s.limit = limit
	return nil
}

func (s *srq) Destroy() {
	s.device.srqs = slices.DeleteFunc(s.device.srqs, func(other *srq) bool { return other == s })
}

// claim takes a buffer for a new message. An empty message touches no memory, so
// it takes the oldest buffer; that also lets the owner drain all of them.
func (d *Device) claim(now time.Time, s *srq, empty bool) (b posted, ok bool) {
	switch {
	case s.len() == 0:
		return b, false
	case empty && (s.warm.Len() == 0 || s.bare.Len() > 0 && s.bare.At(0).order < s.warm.At(0).order):
		b = s.bare.Pop()
	case empty:
		b, s.unused = s.warm.Pop(), max(0, s.unused-1)
	case s.warm.Len() > 0:
		b = s.warm.PopBack()
		s.unused = min(s.unused, s.warm.Len())
	default:
		b = s.bare.Pop()
		*b.resident = written
	}
	if s.len() < s.limit {
		s.limit = 0
		d.completions.Push(verbs.Completion{Kind: verbs.SRQLimit, ID: s.id})
	}
	if d.trimAt.IsZero() {
		d.trimAt = now.Add(trimPeriod)
	}
	return b, true
}

// trim releases the pages of unused buffers, and runs again while any has some to lose.
func (d *Device) trim(now time.Time) {
	d.trimAt = time.Time{}
	for _, s := range d.srqs {
		for range min(s.unused, trimBatch) {
			b := s.warm.Pop()
			if *b.resident == kept {
				s.warm.Push(b)
				continue
			}
			discard(b.data)
			*b.resident = bare
			s.bare.Push(b)
		}
		s.unused = s.warm.Len()
		for i := 0; i < s.unused && d.trimAt.IsZero(); i++ {
			if *s.warm.At(i).resident != kept {
				d.trimAt = now.Add(trimPeriod)
			}
		}
	}
}
