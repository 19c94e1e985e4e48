package worker

import (
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// maxFlushTurns covers a TAP's default queue of 1000 frames.
const maxFlushTurns = 128

// pins keeps the TAP's steering in line with the peers that are pinned. Their frames are handed over until then, so this
// only saves a copy. But frames that come by the new way must not overtake those in the old one. So the workers
// on the new way stop reading, steering changes, the others empty their queues, and the former go on.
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
	ps := &t.pins
	if ps.running || len(ps.wanted) == 0 {
		return
	}
	// All changes of one round go the same way, which is that of any that waits.
	var macs []packet.MAC
	var pinning bool
	for mac, pinned := range ps.wanted {
		if len(macs) == 0 || pinned == pinning {
			macs, pinning = append(macs, mac), pinned
			delete(ps.wanted, mac)
		}
	}
	to, from := t.links[:1], t.links[1:]
	if !pinning {
		to, from = from, to
	}
	ps.running = true
	steer := func() {
		for _, mac := range macs {
			_ = ps.steer(mac, pinning) // if that fails, frames go on being handed over
		}
	}
	flush := func() { t.onEach(from, func(l *Link, done func()) { l.flush(maxFlushTurns, done) }, t.resume) }
	t.onEach(to, (*Link).pause, func() { t.control.Start(steer, flush) })
}

// onEach has each link's worker call f, and the control loop call then once all have said that they are done.
func (t *Team) onEach(links []*Link, f func(l *Link, done func()), then func()) {
	left := len(links)
	done := func() {
		left--
		if left == 0 {
			then()
		}
	}
	for _, l := range links {
		l.worker.Post(func() { f(l, func() { t.control.Post(done) }) })
	}
}

func (l *Link) pause(done func()) {
	l.paused = true
	done()
}

// flush calls done once the link's queue of the TAP has been empty, or so many turns have passed.
func (l *Link) flush(turns int, done func()) {
	if turns == 0 || !l.reading() || l.readFrames(l.worker.Now()) {
		done()
		return
	}
	l.worker.Post(func() { l.flush(turns-1, done) })
}

func (t *Team) resume() {
	t.orderAll(func(l *Link) {
		l.worker.takeHandoffs(l.worker.Now())
		l.paused = false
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
