package worker

import (
	"cmp"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	// maxFlushTurns covers a TAP's default queue of 1000 frames.
	maxFlushTurns = 128
	// After a change, the next waits pinRest times as long as that took, up to a second, so that peers which come in a stream cannot keep a worker paused.
	pinRest = 16
)

// pins keeps the TAP's steering in line with the peers that are pinned. Their frames are handed over until then, so this
// only saves a copy. But frames that come by the new way must not overtake those in the old one. So the workers
// on the new way stop reading, steering changes, the others empty their queues, and the former go on.
type pins struct {
	steer            func(packet.MAC, bool) error
	wanted           map[packet.MAC]bool // the changes that wait
	running          bool
	began, restUntil time.Time
	closed           func() // set once the TAP is to be left alone
}

// Pin says whether a peer's frames are to be steered to the first worker.
func (t *Team) Pin(mac packet.MAC, pinned bool) {
	if len(t.links) > 1 && t.pins.closed == nil {
		t.pins.wanted[mac] = pinned
	}
}

// Deadline returns when Tick is due, or the zero time.
func (t *Team) Deadline() time.Time {
	if ps := &t.pins; !ps.running && ps.closed == nil && len(ps.wanted) > 0 {
		return cmp.Or(ps.restUntil, poll.Now)
	}
	return time.Time{}
}

// Tick starts a change of steering, if one is due.
func (t *Team) Tick(now time.Time) {
	ps := &t.pins
	if !loop.Due(t.Deadline(), now) {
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
	ps.running, ps.began = true, now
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
	if turns == 0 || !l.reading() || l.readFrames(l.worker.Now(), true) {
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
	ps, now := &t.pins, t.control.Now()
	ps.running, ps.restUntil = false, now.Add(min(pinRest*now.Sub(ps.began), time.Second))
	if ps.closed != nil {
		ps.closed()
	}
}

func (ps *pins) close(done func()) {
	ps.closed = done
	if !ps.running {
		done()
	}
}
