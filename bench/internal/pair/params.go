package pair

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// The harness's own limits. A port may have lower ones.
const (
	maxFlows      = 4096
	maxMessage    = 65536
	maxSends      = 1 << 20 // posted on all QPs together
	maxBuffers    = 1 << 20
	maxIterations = 1<<31 - 1

	maxDuration record.Seconds = 24 * 60 * 60
	maxStall    record.Seconds = 60
	minTime     record.Seconds = 1e-6

	cacheLine = 64
	hopLimit  = 64
)

// params is a case that both ports can run, with nothing left to default.
type params struct {
	record.Case
	mtu verbs.MTU
}

// negotiate checks every number of a case. Both ends call it, and get the same answer.
func negotiate(c record.Case, sender, receiver verbs.Port) (params, error) {
	t := params{Case: c, mtu: min(sender.MTU, receiver.MTU)}
	t.AckTimeout = cmp.Or(c.AckTimeout, max(sender.AckTimeout, receiver.AckTimeout))
	if err := cmp.Or(
		within("the message size (-s)", c.Message, 1, maxMessage),
		within("the number of QPs (-q)", c.Flows, 1, min(maxFlows, sender.MaxQPs, receiver.MaxQPs)),
		within("the send depth (-t)", c.SendDepth, 1, min(sender.MaxSendDepth, maxSends/max(1, c.Flows))),
		within("the SRQ size (-r)", c.SRQSize, 1, min(receiver.MaxSRQDepth, maxBuffers)),
		within("the number of iterations (-n)", c.Iterations, 0, maxIterations),
		within("the RNR timer's code", c.RNRTimer, 0, 31),
		within("the RNR retry count", c.RNRRetry, 0, verbs.RetryForever),
		within("the retry count", c.Retry, 0, verbs.RetryForever),
		within("the ACK timeout's code (-u)", uint8(t.AckTimeout), 1, uint8(verbs.MaxTimeout)),
		within("the stall, in seconds,", c.Stall, 0, maxStall),
	); err != nil {
		return t, err
	}
	if c.Iterations > 0 {
		t.Duration = 0
	} else if err := within("the duration (-D), in seconds,", c.Duration, minTime, maxDuration); err != nil {
		return t, err
	}
	if c.Stall == 0 {
		t.StallGap = 0
	} else if err := within("the gap between stalls, in seconds,", c.StallGap, minTime, maxDuration); err != nil {
		return t, err
	}
	if c.Policy != srq.Fixed && !t.credits() || c.Senders > 1 || c.Bursts > 1 || c.Pause != 0 || c.Rate != 0 {
		return t, errors.New("between two hosts there is one sender, and credits or a fixed SRQ, with no pause or rate limit: for the rest, leave out -d")
	}
	if t.credits() {
		if err := within("--srq-memory, in bytes,", c.SRQMemory, int64(c.SRQSize)*srq.SlotSize, arg.MaxSRQMemory); err != nil {
			return t, err
		}
	}
	if c.PathMTU != 0 {
		asked, err := verbs.ParseMTU(fmt.Sprint(c.PathMTU))
		if err != nil {
			return t, err
		}
		if asked > t.mtu {
			return t, fmt.Errorf("path MTU %v is too large, since the sender's %s carries %v and the receiver's %s %v: use -m %v, or raise the links' MTU",
				asked, sender.Name, sender.MTU, receiver.Name, receiver.MTU, t.mtu)
		}
		t.mtu = asked
	}
	return t, nil
}

func within[N cmp.Ordered](what string, n, low, high N) error {
	if n >= low && n <= high { // and so not NaN
		return nil
	}
	return fmt.Errorf("%s is %v: use %v to %v", what, n, low, high)
}

func (t params) credits() bool { return t.Policy == srq.Credits }

// slot is the room that one buffer of a fixed SRQ takes.
func (t params) slot() int { return (t.Message + cacheLine - 1) &^ (cacheLine - 1) }

// memory is the most that the receiver's SRQ takes.
func (t params) memory() int64 {
	if t.credits() {
		return t.SRQMemory
	}
	return int64(t.SRQSize) * int64(t.slot())
}

func (t params) rnrTimer() verbs.RNRTimer { return verbs.RNRTimerFromCode(t.RNRTimer) }

// over reports whether load that has lasted for elapsed has had its time.
func (t params) over(elapsed time.Duration) bool {
	return t.Iterations == 0 && elapsed >= t.Duration.Duration()
}

// compatible refuses two ports that no network could join.
func compatible(here, there verbs.Port, name string) error {
	a, b := here.GID.Addr(), there.GID.Addr()
	switch {
	case here.LinkLayer != there.LinkLayer:
		return fmt.Errorf("of %s here and %s on %s, one is on InfiniBand and one on Ethernet: give -d ports of the same fabric", here.Name, there.Name, name)
	case here.LinkLayer == verbs.InfiniBand:
	case a.Is4() != b.Is4():
		return fmt.Errorf("GID %v here and GID %v on %s are of different IP versions: %s", a, b, name, chooseGIDs)
	case a == b && (here.Provider == verbs.Soft || there.Provider == verbs.Soft):
		return fmt.Errorf("this end and %s both have GID %v, and the embedded engine needs one to itself: %s", name, a, chooseGIDs)
	}
	return nil
}

const chooseGIDs = "choose addresses of one network, with -d ADDRESS on the embedded engine or -x INDEX on a card"
