//go:build interop

// Package interop tests RMPP and the connection manager against Linux's, which run in
// QEMU with rdma-core's ucmatose on top. It needs root:
//
//	go test -tags interop ./fabric/internal/interop
package interop

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/ibcm"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// service is ucmatose's port in rdma_cm's TCP port space.
	service ibcm.ServiceID = 0x0106<<16 | 7471

	// The server sends its messages, and then the client does.
	messages    = 4
	messageSize = 20000

	madSize  = 256
	gsiDepth = 64
)

func TestMain(m *testing.M) { rig.Main(func() { m.Run() }) }

// end is the manager on the embedded engine's QP 1, with one RC QP.
type end struct {
	*rig.Engine
	t     *testing.T
	guest *rig.Machine
	peer  netip.Addr

	cm        *ibcm.Manager
	listening bool
	gsi       verbs.UD
	handle    verbs.AH
	srq       verbs.SRQ
	qp        verbs.RC

	sent, received int
}

// eachFamily runs a test over IPv4 and over IPv6.
func eachFamily(t *testing.T, test func(*testing.T, *end)) {
	need.Tools(t, "ucmatose")
	t.Run("IPv4", func(t *testing.T) {
		guest, host := rig.Guest(t), rig.Host(t)
		test(t, newEnd(t, host.Engine(t, host.IPv4), guest, guest.IPv4))
	})
	t.Run("IPv6", func(t *testing.T) {
		guest, host := rig.Guest(t), rig.Host(t)
		test(t, newEnd(t, host.Engine(t, host.IPv6), guest, guest.IPv6))
	})
}

func newEnd(t *testing.T, engine *rig.Engine, guest *rig.Machine, peer netip.Addr) *end {
	e := &end{Engine: engine, t: t, guest: guest, peer: peer, listening: true}
	e.cm = ibcm.New(ibcm.Config{
		Port: e.Port(), Rand: rand.NewPCG(rand.Uint64(), 0),
		Listener: func(r ibcm.Request) (ibcm.Terms, bool) {
			return ibcm.Terms{PKey: verbs.DefaultPKey}, e.listening && r.Service == service
		},
	})
	var err error
	e.gsi, err = e.OpenGSI(gsiDepth, gsiDepth)
	lab.Check(t, err)
	e.Offer(e.gsi, gsiDepth, verbs.GRHLen+madSize)
	e.handle, err = e.CreateAH(e.Path(peer))
	lab.Check(t, err)
	e.srq, err = e.CreateSRQ(messages, 0)
	lab.Check(t, err)
	e.Offer(e.srq, messages, messageSize)
	e.qp, err = e.CreateRC(verbs.RCConfig{SRQ: e.srq, PKey: verbs.DefaultPKey, SendDepth: messages})
	lab.Check(t, err)
	return e
}

func (e *end) route(to netip.Addr) ibcm.Route {
	return ibcm.Route{Path: e.Path(to), QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Via: verbs.GSIQPN}
}

func (e *end) until(what string, done func() bool) {
	e.t.Helper()
	e.Until(what, func() bool {
		e.cm.Tick(time.Now())
		for out, ok := e.cm.NextMAD(); ok; out, ok = e.cm.NextMAD() {
			to := verbs.Destination{AH: e.handle, QPN: out.Route.QPN, QKey: out.Route.QKey}
			lab.Check(e.t, e.gsi.PostSend(0, e.Copy(out.MAD[:]), to))
		}
		return done()
	}, e.complete)
}

func (e *end) complete(c verbs.Completion) {
	switch {
	case c.Status != verbs.Success:
		e.t.Fatalf("got %+v", c)
	case c.QPN == verbs.GSIQPN && c.Kind == verbs.Received:
		mad := e.Take(e.gsi, c, verbs.GRHLen)
		if err := e.cm.Receive(time.Now(), e.route(c.From.GID.Addr()), mad); err != nil {
			e.t.Logf("%v: %x", err, mad[:40])
		}
	case c.QPN == verbs.GSIQPN:
	case c.Kind == verbs.Sent:
		e.sent++
	case c.Kind == verbs.Received && c.Len == messageSize:
		e.received++
	default:
		e.t.Fatalf("got %+v", c)
	}
}

func (e *end) next() (event ibcm.Event) {
	e.t.Helper()
	e.until("an event", func() (ok bool) {
		event, ok = e.cm.NextEvent()
		return ok
	})
	return event
}

func (e *end) expect(kind ibcm.EventKind) ibcm.Event {
	e.t.Helper()
	event := e.next()
	if event.Kind != kind {
		e.t.Fatalf("got event %d (%v), want %d", event.Kind, event.Cause, kind)
	}
	return event
}

// dial sends a REQ with the header that rdma_cm reads: the IP version, the source
// port, and both addresses, each at the end of 16 bytes.
func (e *end) dial() {
	self := e.Port().GID.Addr()
	private := []byte{0, 6 << 4}
	if self.Is4() {
		private[1] = 4 << 4
	}
	private = binary.BigEndian.AppendUint16(private, 40000)
	for _, a := range []netip.Addr{self, e.peer} {
		private = append(append(private, make([]byte, 16-a.BitLen()/8)...), a.AsSlice()...)
	}
	_, err := e.cm.Dial(time.Now(), ibcm.Dial{
		Route: e.route(e.peer), Services: []ibcm.ServiceID{service}, Private: private,
		QPN: e.qp.QPN(), AckTimeout: rig.AckTimeout, Retry: 6, RNRRetry: 6, ResponseTimeout: 20, MaxRetries: 15,
	})
	lab.Check(e.t, err)
}

// call starts a server, and dials until it replies.
func (e *end) call() (*lab.Process, *ibcm.Conn) {
	server := e.guest.Start(e.t, "ucmatose -b %v -C %d -S %d", e.peer, messages, messageSize)
	for end := time.Now().Add(rig.Patience); ; time.Sleep(50 * time.Millisecond) {
		e.dial()
		event := e.next()
		if event.Kind == ibcm.Replied {
			return server, event.Conn
		}
		if event.Cause.Ending != ibcm.NoService || server.Ended() || time.Now().After(end) {
			e.t.Fatal(event.Cause)
		}
	}
}

func (e *end) startClient() *lab.Process {
	return e.guest.Start(e.t, "ucmatose -s %v -C %d -S %d", e.Port().GID.Addr(), messages, messageSize)
}

func (e *end) connect(c *ibcm.Conn) {
	params := c.Params()
	params.RNRTimer, params.AckTimeout = 12, max(params.AckTimeout, rig.AckTimeout)
	lab.Check(e.t, e.qp.Connect(params))
}

func (e *end) send() {
	for range messages {
		lab.Check(e.t, e.qp.PostSend(0, e.Buffer(messageSize)))
	}
}

// finish waits for ucmatose to end, and requires that it has written text.
func (e *end) finish(p *lab.Process, text string) {
	e.t.Helper()
	if e.until("ucmatose to end", p.Ended); !strings.Contains(p.Output(), text) {
		e.t.Fatalf("ucmatose did not write %q", text)
	}
}

// watch returns a function that waits for one of the kernel's own counts of CM messages to rise.
func (e *end) watch(counter string) (await func()) {
	read := func() string { return e.guest.Run(e.t, "cat /sys/class/infiniband/rxe0/ports/1/%s", counter) }
	before := read()
	return func() { e.until(counter+" to rise", func() bool { return read() != before }) }
}

func TestDialAndBeDisconnected(t *testing.T) {
	eachFamily(t, func(t *testing.T, e *end) {
		rtu, drep := e.watch("cm_rx_msgs/rtu"), e.watch("cm_rx_msgs/drep")
		server, c := e.call()
		e.connect(c)
		e.cm.Confirm(time.Now(), c)
		e.until("the server's messages", func() bool { return e.received == messages })
		e.send()
		if cause := e.expect(ibcm.Closed).Cause; cause != (ibcm.Cause{Ending: ibcm.Disconnected}) {
			t.Error(cause)
		}
		e.finish(server, "return status 0")
		rtu()
		drep()
	})
}

func TestAcceptAndDisconnect(t *testing.T) {
	eachFamily(t, func(_ *testing.T, e *end) {
		drep := e.watch("cm_tx_msgs/drep")
		client := e.startClient()
		c := e.expect(ibcm.Requested).Conn
		e.connect(c)
		e.cm.Accept(time.Now(), c, e.qp.QPN(), 6)
		e.expect(ibcm.Established)
		e.send()
		e.until("the client's messages", func() bool { return e.sent == messages && e.received == messages })
		e.cm.Disconnect(time.Now(), c)
		e.finish(client, "return status 0") // it waits for the disconnection
		drep()
	})
}

func rejected(reason ibcm.Reason) string {
	return fmt.Sprintf("RDMA_CM_EVENT_REJECTED, error: %d\n", reason)
}

func TestRejectRequest(t *testing.T) {
	eachFamily(t, func(_ *testing.T, e *end) {
		client := e.startClient()
		e.cm.Reject(time.Now(), e.expect(ibcm.Requested).Conn, ibcm.ReasonNoResources)
		e.finish(client, rejected(ibcm.ReasonNoResources))

		e.listening = false
		e.finish(e.startClient(), rejected(ibcm.ReasonServiceID))
	})
}

func TestRejectReply(t *testing.T) {
	eachFamily(t, func(_ *testing.T, e *end) {
		server, c := e.call()
		e.cm.Reject(time.Now(), c, ibcm.ReasonConsumer)
		e.finish(server, rejected(ibcm.ReasonConsumer))
	})
}

func TestBeRejected(t *testing.T) {
	eachFamily(t, func(t *testing.T, e *end) {
		e.dial()
		if cause := e.expect(ibcm.Closed).Cause; cause != (ibcm.Cause{Ending: ibcm.NoService, Reason: ibcm.ReasonServiceID}) {
			t.Error(cause)
		}
	})
}
