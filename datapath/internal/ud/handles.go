package ud

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	maxHandles = 1 << 15
	// A handle that goes unused for a whole handleLife is closed.
	handleLife = time.Minute
	// Packets that may wait for one handle or path, and for all. The second leaves most of the send pool to others.
	maxWaiting, maxAllWaiting = 128, 512
	// maxCreating bounds the jobs that requests from unknown hosts can start.
	maxCreating = 64
)

// Handles caches a port's address handles, which a card can take a second to make.
type Handles struct {
	device   verbs.Device
	setup    srq.Setup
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

type datagram struct {
	tx.Message
	via *QP
	to  Destination
}

// NewHandles returns an empty cache.
func NewHandles(device verbs.Device, setup srq.Setup) *Handles {
	return &Handles{device: device, setup: setup, byPath: map[verbs.Path]*handle{}}
}

func (hs *Handles) hasRoom() bool { return hs.creating < maxCreating/2 && hs.waiting < maxAllWaiting/2 }

func (hs *Handles) send(now time.Time, g datagram) {
	h := hs.byPath[g.to.Path]
	if h == nil && len(hs.byPath) >= maxHandles {
		hs.evict()
	}
	switch {
	case h != nil && h.ah != nil:
		h.used = true
		g.via.enqueue(&g, h)
	case hs.waiting == maxAllWaiting || h != nil && len(h.waiting) == maxWaiting:
		g.Drop(drop.QueueFull)
	case h != nil:
		hs.hold(h, g)
	case hs.creating == maxCreating || len(hs.byPath) >= maxHandles:
		g.Drop(drop.PeerLimit)
	default:
		hs.create(now, g)
	}
}

func (hs *Handles) hold(h *handle, g datagram) {
	hs.waiting++
	g.via.waiting++
	h.waiting = append(h.waiting, g)
}

func (hs *Handles) create(now time.Time, first datagram) {
	h, path := &handle{used: true}, first.to.Path
	hs.byPath[path] = h
	hs.hold(h, first)
	hs.creating++
	if hs.sweepAt.IsZero() {
		hs.sweepAt = now.Add(handleLife)
	}
	var ah verbs.AH
	var err error
	hs.setup(func() { ah, err = hs.device.CreateAH(path) }, func() {
		waiting := h.waiting
		h.ah, h.waiting = ah, nil
		hs.waiting -= len(waiting)
		hs.creating--
		if err != nil {
			delete(hs.byPath, path)
		}
		for _, g := range waiting {
			g.via.waiting--
			if err != nil {
				g.Drop(drop.SendFailed)
			} else {
				g.via.enqueue(&g, h)
			}
		}
	})
}

// evict closes any one handle that no send needs. Maps are walked from a random start.
func (hs *Handles) evict() {
	for path, h := range hs.byPath {
		if !h.busy() {
			hs.release(path, h)
			return
		}
	}
}

// Deadline returns when Tick is next due, or the zero time.
func (hs *Handles) Deadline() time.Time { return hs.sweepAt }

// Tick closes the handles that have gone unused.
func (hs *Handles) Tick(now time.Time) {
	if !loop.Due(hs.sweepAt, now) {
		return
	}
	hs.closeRetired()
	for path, h := range hs.byPath {
		if !h.used && !h.busy() {
			hs.release(path, h)
		}
		h.used = false
	}
	hs.sweepAt = time.Time{}
	if len(hs.retired)+len(hs.byPath) > 0 {
		hs.sweepAt = now.Add(handleLife)
	}
}

// Flush has every later send make a new handle. Those that are being made stay.
func (hs *Handles) Flush() {
	for path, h := range hs.byPath {
		if h.ah != nil {
			delete(hs.byPath, path)
			hs.retired = append(hs.retired, h)
		}
	}
	hs.closeRetired()
}

func (hs *Handles) closeRetired() {
	for _, h := range hs.retired {
		if !h.busy() {
			hs.close(h)
		}
	}
	hs.retired = slices.DeleteFunc(hs.retired, func(h *handle) bool { return !h.busy() })
}

// busy reports whether the handle is being made, or a send needs it.
func (h *handle) busy() bool { return h.ah == nil || h.sending > 0 }

func (hs *Handles) release(path verbs.Path, h *handle) {
	delete(hs.byPath, path)
	hs.close(h)
}

func (hs *Handles) close(h *handle) {
	hs.setup(func() { _ = h.ah.Close() }, func() {}) // if that fails, it goes with the device
}
