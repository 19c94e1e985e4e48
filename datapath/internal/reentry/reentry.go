// Package reentry finds out why the embedded engine's packets come back into the
// interface that they carry, and when that has ended. The workers drop those packets.
package reentry

import (
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/tuntap"
)

const (
	// The host is looked at every lookEvery while there is a loop. Mere suspicion gets a look every suspectEvery.
	lookEvery    = 500 * time.Millisecond
	suspectEvery = 2 * time.Second
	// A loop that only its packets show, as through a virtual switch, is over when none has come for quietFor.
	quietFor = 3 * time.Second
	// One through a bridge is held for longer, since it is quiet without ARP, but not for good: VLANs may have ended it.
	bridgedFor = 30 * time.Second
	// A cause that returns is not logged again within logEvery.
	logEvery = 10 * time.Minute
)

// Config describes a [Watch].
type Config struct {
	Jobs *loop.Jobs
	Log  *slog.Logger
	// Name returns the TAP's, and Hosts those that the engine sends to.
	Name  func() string
	Hosts func() []netip.Addr
	// Find is slow. Without it, only packets show a loop.
	Find func(hosts []netip.Addr) tuntap.Loop
}

// Watch belongs to the control loop.
type Watch struct {
	config Config

	bridged bool
	routed  netip.Addr

	// explained says that the host's configuration showed the loop at the last look.
	explained bool

	seen   netip.Addr // the destination of the last packet that came back
	seenAt time.Time

	lookAt, lookedAt time.Time
	looking          bool

	Logged Logged
}

// Logged is the last line about a loop. It is to outlast the watch, since making a bridge also has the port opened anew.
type Logged struct {
	cause string
	at    time.Time
}

// New returns a watch that knows of no loop.
func New(c Config) *Watch { return &Watch{config: c} }

// Looped takes the destination of a packet that has come back. The first is looked into at once, since ARP crosses until then.
func (w *Watch) Looped(now time.Time, dst netip.Addr) {
	if now.Sub(w.seenAt) >= quietFor {
		w.lookAt = now
	} else if w.lookAt.IsZero() {
		w.lookAfter(now, lookEvery)
	}
	w.seen, w.seenAt = dst, now
}

// Suspect says that the host is resolving an address on the interface. If that is for
// the engine's packets, the question cannot be answered, and they never come.
func (w *Watch) Suspect(now time.Time) {
	if w.lookAt.IsZero() && w.config.Find != nil {
		w.lookAfter(now, suspectEvery)
	}
}

// lookAfter schedules a look for when so long has passed since the last.
func (w *Watch) lookAfter(now time.Time, pause time.Duration) {
	w.lookAt = now.Add(max(w.lookedAt.Add(pause).Sub(now), 0))
}

// Bridged reports whether the interface is bridged to the network that carries it. ARP and NDP must then
// not cross it, or else hosts would learn to reach each other's engines through the link itself.
// Packets alone are not enough for that, since any guest can send such.
func (w *Watch) Bridged() bool { return w.bridged && w.explained }

// Cause says what the loop is and how to end it, or nothing.
func (w *Watch) Cause() string {
	switch {
	case w.bridged:
		return w.config.Name() + " is bridged to the network that carries it: take it out of that bridge"
	case w.routed.IsValid():
		return fmt.Sprintf("the route to %v leads into %s, so that host cannot be reached: route it by another link", w.routed, w.config.Name())
	}
	return ""
}

// Deadline returns when Tick is next due, or the zero time.
func (w *Watch) Deadline() time.Time {
	if w.looking {
		return time.Time{}
	}
	return w.lookAt
}

// Tick starts a look that is due.
func (w *Watch) Tick(now time.Time) {
	if !loop.Due(w.Deadline(), now) {
		return
	}
	w.looking, w.lookAt, w.lookedAt = true, time.Time{}, now
	hosts := slices.DeleteFunc(append([]netip.Addr{w.routed, w.seen}, w.config.Hosts()...), func(a netip.Addr) bool { return !a.IsValid() || a.IsMulticast() })
	var found tuntap.Loop
	w.config.Jobs.Start(func() {
		if w.config.Find != nil {
			found = w.config.Find(hosts)
		}
	}, func(now time.Time) { w.conclude(now, found) })
}

func (w *Watch) conclude(now time.Time, found tuntap.Loop) {
	recent := now.Sub(w.seenAt) < quietFor
	bridged, explained := found.Bridged && (recent || w.bridged && now.Sub(w.seenAt) < bridgedFor), w.explained
	w.looking, w.explained = false, bridged || found.Routed.IsValid()
	switch {
	case w.explained:
		w.bridged, w.routed = bridged, found.Routed
	case explained || !recent:
		w.bridged, w.routed, w.seenAt = false, netip.Addr{}, time.Time{}
		return
	case w.seen.IsMulticast():
		w.bridged = true
	case !w.routed.IsValid():
		w.routed = w.seen
	}
	w.lookAt = now.Add(lookEvery)
	if cause := w.Cause(); cause != w.Logged.cause || now.Sub(w.Logged.at) >= logEvery {
		w.Logged = Logged{cause, now}
		w.config.Log.Error("the link's own packets come back into it, and are dropped", "reason", cause)
	}
}
