//go:build interop

package interop

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

// caller makes connections to a daemon's QP 1, and breaks each in its turn.
type caller struct {
	*rig.Engine
	t      *testing.T
	cm     *cm.Manager
	gsi    verbs.UD
	handle verbs.AH
	srq    verbs.SRQ
	dial   cm.Dial
	acked  int
}

const gsiDepth, madSize = 64, 256

func newCaller(t *testing.T, to datapath.Status) *caller {
	host := rig.Host(t)
	host.Run(t, "ethtool -K eth0 tx-udp-segmentation off") // so that the switch sees single packets
	c := &caller{Engine: host.Engine(t, host.IPv4), t: t}
	c.cm = cm.New(cm.Config{Port: c.Port(), Rand: rand.NewPCG(1, 2)})
	c.dial = cm.Dial{
		Route:   cm.Route{Path: c.Path(to.GID.Addr()), QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Via: verbs.GSIQPN},
		PeerQPN: to.QPN, Interface: cm.Interface{QPN: 0x1234, PKey: verbs.DefaultPKey, ReceiveMTU: maxMessage},
		AckTimeout: rig.AckTimeout, Retry: 6, RNRRetry: 6, ResponseTimeout: 20, MaxRetries: 15,
	}
	var err error
	c.gsi, err = c.OpenGSI(gsiDepth, gsiDepth)
	lab.Check(t, err)
	c.Offer(c.gsi, gsiDepth, verbs.GRHLen+madSize)
	c.handle, err = c.CreateAH(c.dial.Route.Path)
	lab.Check(t, err)
	c.srq, err = c.CreateSRQ(1, 0)
	lab.Check(t, err)
	return c
}

func (c *caller) until(what string, done func() bool) {
	c.t.Helper()
	c.Until(what, func() bool {
		c.cm.Tick(time.Now())
		for out, ok := c.cm.NextMAD(); ok; out, ok = c.cm.NextMAD() {
			to := verbs.Destination{AH: c.handle, QPN: verbs.GSIQPN, QKey: verbs.GSIQKey}
			lab.Check(c.t, c.gsi.PostSend(0, c.Copy(out.MAD[:]), to))
		}
		return done()
	}, func(w verbs.Completion) {
		switch {
		case w.QPN == verbs.GSIQPN && w.Kind == verbs.Received:
			_ = c.cm.Receive(time.Now(), c.dial.Route, c.Take(c.gsi, w, verbs.GRHLen)) // it may be a repeat
		case w.QPN != verbs.GSIQPN && w.Kind == verbs.Sent && w.Status == verbs.Success:
			c.acked++
		}
	})
}

// call makes a connection, does something on it, and breaks it.
func (c *caller) call(use func(verbs.RC)) {
	qp, err := c.CreateRC(verbs.RCConfig{SRQ: c.srq, PKey: verbs.DefaultPKey, SendDepth: 4})
	lab.Check(c.t, err)
	c.dial.QPN = qp.QPN()
	conn, err := c.cm.Dial(time.Now(), c.dial)
	lab.Check(c.t, err)
	var e cm.Event
	c.until("a reply", func() (ok bool) {
		e, ok = c.cm.NextEvent()
		return ok
	})
	if e.Kind != cm.Replied {
		c.t.Fatal(e.Cause)
	}
	if use == nil {
		c.cm.Reject(time.Now(), conn, cm.ConsumerReject)
	} else {
		e.Params.RNRTimer, e.Params.RNRRetry = 1, verbs.RetryForever
		lab.Check(c.t, qp.Connect(e.Params))
		c.cm.Confirm(time.Now(), conn)
		use(qp)
		c.cm.Disconnect(time.Now(), conn)
	}
	qp.Close()
}

// deliver sends a message, and waits until the daemon has had a buffer for it.
func (c *caller) deliver(qp verbs.RC, message verbs.Buffer) {
	want := c.acked + 1
	lab.Check(c.t, qp.PostSend(0, message))
	c.until("a receive buffer", func() bool { return c.acked >= want })
}

// The daemon has few buffers, so a leak of them would soon leave it with none.
func TestChurnLeaksNothing(t *testing.T) {
	const connections, buffers = 1000, 8
	guest := rig.Guest(t)
	unloadKernelCM(t, guest)
	card := onCard(t, guest, "--cm qp1 --srq-policy fixed --srq-size 8")
	c := newCaller(t, card.status())
	short, long, cut := c.Buffer(100), c.Buffer(10000), c.Buffer(4096+1000)
	lastPackets := filter(t, rig.Switch(t), "bridge", "forward", "udp dport 4791 udp length 1024 counter drop")
	uses := []func(verbs.RC){
		nil, // rejected at the REP
		func(verbs.RC) {},
		func(qp verbs.RC) { c.deliver(qp, long) },
		func(qp verbs.RC) { // with messages on their way
			c.deliver(qp, short)
			lab.Check(t, qp.PostSend(0, short))
			lab.Check(t, qp.PostSend(0, long))
			c.Flush(time.Now())
		},
		func(qp verbs.RC) { // in mid-message, since the last packet is lost
			lab.Check(t, qp.PostSend(0, cut))
			c.Flush(time.Now())
		},
	}
	before := resources(t, guest)
	for i := range connections {
		c.call(uses[i%len(uses)])
	}
	c.until("the last DREQ to leave", func() bool { return true })
	lab.Eventually(t, rig.Patience, func() error { return equal(resources(t, guest), before) })
	if n := lastPackets(); n < float64(connections/len(uses)) {
		t.Errorf("only %v messages were cut short", n)
	}

	// With the daemon stopped, the card alone takes a message for each buffer that it really has.
	c.call(func(qp verbs.RC) {
		guest.Run(t, "kill -STOP %d", card.pid())
		defer guest.Run(t, "kill -CONT %d", card.pid())
		for range buffers {
			c.deliver(qp, short)
		}
	})
}
