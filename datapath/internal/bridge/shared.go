package bridge

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

const (
	// A TAP that is no port of a bridge may still have stations, such as macvlans. When
	// none has sent for stationSilence, they are asked for, up to rollCall at a time.
	stationSilence = 10 * time.Second
	rollCall       = 64
)

// sharing is what says that the host is not alone behind the TAP.
type sharing struct {
	enslaved bool
	callAt   time.Time // when to ask for the stations; zero while that is needless
	calls    int       // that have had no answer
}

// Spoke takes a frame that a worker has seen on a TAP that is shared.
func (gs *Guests) Spoke(now time.Time, from packet.MAC) {
	if gs.Shared && from == gs.MAC {
		return
	}
	gs.callAt, gs.calls = now.Add(stationSilence), 0
	gs.setShared(true)
}

func (gs *Guests) setShared(shared bool) {
	if shared != gs.Shared {
		gs.Shared = shared
		gs.config.SharedChanged(shared)
	}
}

// SetLink takes the TAP's state. What was known by its old MAC, or of its old bridge, is in doubt.
func (gs *Guests) SetLink(now time.Time, l tuntap.Link) {
	if l.MAC != gs.MAC && gs.Shared {
		gs.config.Moved(gs.MAC, l.MAC)
	}
	if l.MAC != gs.MAC || gs.enslaved != (l.Master != "") {
		gs.callAt, gs.calls = now, 0
	}
	gs.MAC, gs.enslaved = l.MAC, l.Master != ""
}

// Deadline returns when Tick is next due, or the zero time.
func (gs *Guests) Deadline() time.Time {
	if !gs.Shared || gs.enslaved {
		return time.Time{}
	}
	return gs.callAt
}

// Tick asks for the stations that have been silent, and in the end takes the host to be alone again.
func (gs *Guests) Tick(now time.Time) {
	if due := gs.Deadline(); due.IsZero() || now.Before(due) {
		return
	}
	gone, asked := gs.calls == guestTries, 0
	gs.callAt = now.Add(askEvery)
	gs.calls++
	for _, g := range gs.all {
		switch {
		case !g.here():
		case gone && g.mac != (packet.MAC{}):
			gs.left(now.Add(-referFor), g) // it may be the host's, so it is neither sought elsewhere nor left unasked
		case gone:
			gs.heard(g)
		case g.mac != (packet.MAC{}) && asked < rollCall:
			asked++
			gs.ask(now, g.ip)
		}
	}
	gs.setShared(!gone)
}
