package datapath

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	maxHandles = 2 * maxPeers
	// A handle that goes unused for a whole handleLife is closed.
	handleLife = time.Minute
	// Datagrams that may wait for one handle, and for all: the first is a packet of
	// the largest size in fragments, and the second leaves most of the pool to others.
	handleQueue  = 128
	handlesQueue = sendSlots / 4
	// maxCreating bounds the jobs that strangers' requests can start.
	maxCreating = 64
)

// handles caches address handles, which a card can take a second to make.
type handles struct {
	port     *Port
	byPath   map[verbs.Path]*handle
	retired  []*handle // flushed while a send needed them
	creating int
	waiting  int
	sweepAt  time.Time
}

type handle struct {
	ah      verbs.AH // nil while it is being made
	waiting []datagram
	sending int
	used    bool
}

func (hs *handles) send(now time.Time, path verbs.Path, g datagram) {
	h := hs.byPath[path]
	switch {
	case h != nil && h.ah != nil:
		h.used = true
		g.post(h)
	case hs.waiting == handlesQueue || h != nil && len(h.waiting) == handleQueue:
		g.discard(drop.QueueFull)
	case h != nil:
		hs.waiting++
		g.via.waiting++
		h.waiting = append(h.waiting, g)
	case hs.creating == maxCreating || len(hs.byPath) >= maxHandles && !hs.evict():
		g.discard(drop.PeerLimit)
	default:
		hs.create(now, path, g)
	}
}

func (hs *handles) create(now time.Time, path verbs.Path, first datagram) {
	h := &handle{waiting: []datagram{first}, used: true}
	hs.byPath[path] = h
	hs.waiting++
	first.via.waiting++
	hs.creating++
	if hs.sweepAt.IsZero() {
		hs.sweepAt = now.Add(handleLife)
	}
	var ah verbs.AH
	var err error
	hs.port.setup(func() { ah, err = hs.port.device.CreateAH(path) }, func() {
		waiting := h.waiting
		h.ah, h.waiting = ah, nil
		hs.waiting -= len(waiting)
		hs.creating--
		if err != nil {
			delete(hs.byPath, path)
		}
		for _, g := range waiting {
			if g.via.waiting--; err != nil {
				g.discard(drop.SendFailed)
			} else {
				g.post(h)
			}
		}
	})
}

// abandon forgets the handles that are being made, whose jobs will never end.
func (hs *handles) abandon() {
	for path, h := range hs.byPath {
		if h.ah != nil {
			continue
		}
		delete(hs.byPath, path)
		for _, g := range h.waiting {
			g.via.waiting--
			g.discard(drop.LinkDown)
		}
	}
	hs.creating, hs.waiting = 0, 0
}

// evict closes any one handle that no send needs. Maps are walked from a random start.
func (hs *handles) evict() bool {
	for path, h := range hs.byPath {
		if hs.release(path, h) {
			return true
		}
	}
	return false
}

func (hs *handles) sweep(now time.Time) {
	hs.sweepAt = time.Time{}
	if hs.retired = slices.DeleteFunc(hs.retired, hs.close); len(hs.retired) > 0 {
		hs.sweepAt = now.Add(handleLife)
	}
	for path, h := range hs.byPath {
		if h.used || !hs.release(path, h) {
			h.used, hs.sweepAt = false, now.Add(handleLife)
		}
	}
}

// flush has every later send make a new handle. Those that are being made stay.
func (hs *handles) flush() {
	hs.retired = slices.DeleteFunc(hs.retired, hs.close)
	for path, h := range hs.byPath {
		if !hs.release(path, h) && h.ah != nil {
			delete(hs.byPath, path)
			hs.retired = append(hs.retired, h)
		}
	}
}

func (hs *handles) release(path verbs.Path, h *handle) bool {
	closed := hs.close(h)
	if closed {
		delete(hs.byPath, path)
	}
	return closed
}

// close closes a handle, unless it is being made or a send needs it.
func (hs *handles) close(h *handle) bool {
	if h.ah == nil || h.sending > 0 {
		return false
	}
	hs.port.setup(func() { _ = h.ah.Close() }, func() {}) // if that fails, it goes with the device
	return true
}
