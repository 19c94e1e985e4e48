package reentry

import (
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/tuntap"
)

func TestARPIsStoppedOnlyWhileABridgeAndItsPacketsShowALoop(t *testing.T) {
	now := time.Unix(1, 0)
	w := New(Config{Log: slog.New(slog.DiscardHandler), Name: func() string { return "ibcm0" }})
	for n, step := range []struct {
		after                          time.Duration
		packet, bridge, named, stopped bool
	}{
		{0, false, true, false, false},
		{0, true, false, true, false},
		{quietFor, false, false, false, false},
		{0, true, true, true, true},
		{quietFor, false, true, true, true},
		{bridgedFor, false, true, false, false},
		{0, true, true, true, true},
		{0, false, false, false, false},
	} {
		now = now.Add(step.after)
		if step.packet {
			w.Looped(now, netip.MustParseAddr("239.0.0.1"))
		}
		w.conclude(now, tuntap.Loop{Bridged: step.bridge})
		if w.Bridged() != step.stopped || (w.Cause() != "") != step.named {
			t.Errorf("step %d: ARP is stopped: %t, for %q", n, w.Bridged(), w.Cause())
		}
	}
}

// Until the look, ARP crosses the loop and misleads the hosts on both sides.
func TestFirstPacketOfALoopIsLookedIntoAtOnce(t *testing.T) {
	now, group := time.Unix(1, 0), netip.MustParseAddr("239.0.0.1")
	w := New(Config{})
	w.lookedAt = now // on suspicion
	if w.Looped(now, group); !w.Deadline().Equal(now) {
		t.Errorf("the first packet waits %v", w.Deadline().Sub(now))
	}
	w.lookAt = time.Time{}
	if w.Looped(now, group); w.Deadline().Sub(now) != lookEvery {
		t.Errorf("the second waits %v", w.Deadline().Sub(now))
	}
}
