package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// maxFlushTurns covers a TAP's default queue of 1000 frames.
const maxFlushTurns = 128

// pins keeps the TAP's steering in line with the peers that are pinned. Their frames are handed to the
// first worker until then, so this only saves a copy. But frames that come by the new way must not overtake those in the
// other queues. So the first worker stops reading, steering changes, the others empty their queues, and the first goes on.
type pins struct {
	steer   func(packet.MAC, bool) error
	wanted  map[packet.MAC]bool // the changes that wait
	running bool
	closed  func() // set once the TAP is to be left alone
}

// Pin says whether a peer's frames are to be steered to the first worker.
func (t *Team) Pin(mac packet.MAC, pinned bool) {
	if len(t.links) > 1 && t.pins.closed == nil {
		t.pins.wanted[mac] = pinned
		t.changeSteering()
	}
}

func (t *Team) changeSteering() {
	ps, first := &t.pins, t.links[0]
	if ps.running || len(ps.wanted) == 0 {
		return
	}
	changes := ps.wanted
	ps.running, ps.wanted = true, map[packet.MAC]bool{}
	steer := func() {
		for mac, pinned := range changes {
			_ = ps.steer(mac, pinned) // if that fails, frames go on being handed over
		}
	}
	first.worker.Post(func() {
		first.paused = true
		t.control.Post(func() { t.control.Start(steer, t.flushQueues) })
	})
}

func (t *Team) flushQueues() {
	left := len(t.links) - 1
	flushed := func() {
		left--
		if left == 0 {
			t.resume()
		}
	}
	for _, l := range t.links[1:] {
		l.worker.Post(func() { l.flush(l.worker.Now(), maxFlushTurns, func() { t.control.Post(flushed) }) })
	}
}

// flush calls done once the link's queue of the TAP has been empty, or so many turns have passed.
func (l *Link) flush(now time.Time, turns int, done func()) {
	if turns == 0 || !l.reading() || l.readFrames(now) {
		done()
		return
	}
	l.worker.Post(func() { l.flush(l.worker.Now(), turns-1, done) })
}

func (t *Team) resume() {
	first := t.links[0]
	first.order(func(now time.Time) {
		first.worker.takeHandoffs(now)
		first.paused = false
	})
	t.pins.running = false
	if t.pins.closed != nil {
		t.pins.closed()
	} else {
		t.changeSteering()
	}
}

func (ps *pins) close(done func()) {
	ps.closed = done
	if !ps.running {
		done()
	}
}
