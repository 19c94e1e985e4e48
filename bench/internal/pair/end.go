package pair

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	batch = 64
	// longestSleep bounds how late an end hears that it must stop.
	longestSleep = 50 * time.Millisecond
	// counterAge is more than the 10 ms for which Linux keeps a port's counters without asking again.
	counterAge = 25 * time.Millisecond
)

// end is what the sender and the receiver of one trial have in common.
//
// Set-up calls are made between turns. On a card, replacing one QP therefore
// keeps the others from being refilled for as long as that takes.
type end struct {
	params
	link    *link
	device  verbs.Device
	path    verbs.Path
	buffers buffers
	// queue is the buffers again if there are credits, and grants are the messages that carry those, either way.
	queue  *srq.Queue
	grants credit.Messages
	// flowOf has each QP until it is Closed.
	flowOf map[verbs.QPN]int

	fds [1]unix.PollFd
	out [batch]verbs.Completion
}

// openEnd opens the device, and makes an SRQ like that of the given case. It leaves room to allocate extra bytes.
func openEnd(c Config, l *link, t, receiving params, extra int) (*end, error) {
	memory := int(receiving.memory()) + extra
	if t.credits() {
		memory += credit.MessagesMemory
	}
	device, err := provider.Open(provider.Config{Device: c.Device, GIDIndex: c.GIDIndex, Memory: memory})
	if err != nil {
		return nil, err
	}
	e := &end{
		params: t, link: l, device: device, flowOf: map[verbs.QPN]int{},
		fds: [1]unix.PollFd{{Fd: l.wakeupFD, Events: unix.POLLIN}},
		path: verbs.Path{
			DGID: l.peer.Port.GID, DLID: l.peer.Port.LID, SLID: device.Port().LID, PKey: verbs.DefaultPKey,
			MTU: t.mtu, Global: c.GIDIndex != nil || l.peer.Global, HopLimit: hopLimit,
		},
	}
	if t.credits() {
		err = e.openQueue(receiving)
	} else {
		e.buffers, err = newFixed(device, receiving)
	}
	if err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

func (e *end) close() { _ = e.device.Close() } // the next Open says if anything is amiss

// create makes a QP for a flow.
func (e *end) create(flow, depth int) (verbs.RC, endpoint, error) {
	qp, err := e.device.CreateRC(verbs.RCConfig{SRQ: e.buffers.SRQ(), PKey: verbs.DefaultPKey, SendDepth: depth})
	if err != nil {
		return nil, endpoint{}, fmt.Errorf("QP %d of %d: %w: lower -q or -t", flow+1, e.Flows, err)
	}
	e.flowOf[qp.QPN()] = flow
	return qp, endpoint{Flow: flow, QPN: qp.QPN(), PSN: verbs.PSN(rand.Uint32()).Add(0)}, nil
}

func (e *end) connect(qp verbs.RC, ours, theirs endpoint) error {
	err := qp.Connect(verbs.RCParams{
		Path: e.path, RemoteQPN: theirs.QPN, SendPSN: ours.PSN, RecvPSN: theirs.PSN,
		RNRTimer: e.rnrTimer(), RNRRetry: e.RNRRetry, Retry: e.Retry, AckTimeout: e.AckTimeout,
		Burst: e.link.peer.Port.Burst,
	})
	if err != nil {
		return unreachable(e.device.Port(), e.link, err)
	}
	return nil
}

// unreachable explains that RDMA packets do not pass between two hosts that TCP joins.
func unreachable(here verbs.Port, l *link, cause error) error {
	there := l.peer.Port
	cure := chooseGIDs + ", and let UDP port 4791 through both ways"
	if here.LinkLayer == verbs.InfiniBand {
		cure = "give -d ports of one subnet, of which one is a full member of the default partition"
	}
	return fmt.Errorf("GID %v on %s cannot reach GID %v on %s of %s (%w): %s",
		here.GID.Addr(), here.Name, there.GID.Addr(), there.Name, l.name, cause, cure)
}

// turn sends what has been posted, and sleeps until there is news or wake has come.
// The completions are valid until the next turn.
func (e *end) turn(ctx context.Context, wake time.Time) (time.Time, []verbs.Completion, error) {
	now := time.Now()
	e.device.Flush(now)
	if latest := now.Add(longestSleep); wake.IsZero() || wake.After(latest) {
		wake = latest
	}
	if err := e.device.Wait(e.fds[:], wake); err != nil {
		return now, nil, err
	}
	if e.fds[0].Revents != 0 {
		_, _ = e.link.wakeup.Read(make([]byte, 8))
	}
	now = time.Now()
	done := e.out[:e.device.Poll(now, e.out[:])]
	for _, c := range done {
		if c.Kind == verbs.DeviceLost {
			return now, nil, fmt.Errorf("%s is gone: see what the kernel's log says of it", e.device.Port().Name)
		}
	}
	return now, done, e.link.err(ctx)
}

// counters are the card's, or else the engine's.
func (e *end) counters() verbs.Counters {
	if c := e.device.PortCounters(); c.PortWide {
		return c
	}
	return e.device.Counters()
}

// counts is for when the QPs have closed.
func (e *end) counts() counts {
	if e.counters().PortWide {
		time.Sleep(counterAge)
	}
	c := e.counters()
	n := counts{RNRNaksSent: c.RNRNaksSent, RNRNaksReceived: c.RNRNaksReceived, Retransmits: c.Retransmits, PortWide: c.PortWide}
	if e.device.Port().Provider == verbs.Soft {
		n.SocketDrops = &c.Drops[drop.SocketOverflow]
	}
	return n
}
