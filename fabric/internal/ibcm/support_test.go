package ibcm

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

const testService ServiceID = 0x42

var epoch = time.Unix(1e9, 0)

// fataler is what testing.T and rapid.T share.
type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t fataler, err error) {
	t.Helper()
	wantErr(t, err, nil)
}

func wantErr(t fataler, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func equal[T comparable](t fataler, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

// gid returns the GID of host n; hosts 1 and 2 are those of the rxe captures.
func gid(n int) verbs.GID {
	return verbs.GIDFromAddr(netip.AddrFrom4([4]byte{192, 0, byte(2 + n>>8), byte(n)}))
}

func routeTo(n int) Route {
	return Route{
		Path: verbs.Path{DGID: gid(n), PKey: verbs.DefaultPKey, MTU: verbs.MTU4096},
		QPN:  verbs.GSIQPN, QKey: verbs.GSIQKey, Via: verbs.GSIQPN,
	}
}

// host is a manager on RoCE that listens for testService, with its own clock.
type host struct {
	*Manager
	t   fataler
	n   int
	now time.Time
}

func newHost(t fataler, n int, seed uint64) *host {
	return &host{t: t, n: n, now: epoch, Manager: New(Config{
		Port: verbs.Port{LinkLayer: verbs.Ethernet, GID: gid(n), GUID: verbs.GUID(n), MTU: verbs.MTU4096, AckTimeout: 8},
		Rand: rand.NewPCG(uint64(n), seed),
		Listener: func(r Request) (Terms, bool) {
			return Terms{PKey: verbs.DefaultPKey, Private: []byte("listener")}, r.Service == testService
		},
	})}
}

func pair(t *testing.T) (a, b *host) { return newHost(t, 1, 0), newHost(t, 2, 0) }

func dialTo(n int, qpn verbs.QPN) Dial {
	return Dial{
		Route: routeTo(n), Services: []ServiceID{testService}, Private: []byte("dialler"),
		QPN: qpn, AckTimeout: 14, Retry: 3, RNRRetry: 2, ResponseTimeout: 15, MaxRetries: 6,
	}
}

func (h *host) dial(d Dial) *Conn {
	h.t.Helper()
	c, err := h.Dial(h.now, d)
	must(h.t, err)
	return c
}

// hear gives h a message from host n.
func (h *host) hear(n int, msg message) error {
	m := encode(7, msg)
	return h.Receive(h.now, routeTo(n), m[:])
}

// said takes h's next MAD, which must be a T.
func said[T message](h *host) T {
	h.t.Helper()
	out, _ := h.NextMAD()
	_, msg, _ := decode(out.MAD[:])
	want, ok := msg.(T)
	if !ok {
		h.t.Fatalf("host %d sent %T, want %T", h.n, msg, want)
	}
	return want
}

// pass delivers from's next MAD, which must be a T.
func pass[T message](from, to *host) T {
	from.t.Helper()
	msg := said[T](from)
	must(from.t, to.hear(from.n, msg))
	return msg
}

func (h *host) event(kind EventKind) Event {
	h.t.Helper()
	e, _ := h.NextEvent()
	equal(h.t, "event", e.Kind, kind)
	return e
}

func (h *host) closed(c *Conn, cause Cause) {
	h.t.Helper()
	e := h.event(Closed)
	equal(h.t, "cause", e.Cause, cause)
	equal(h.t, "the right connection", e.Conn == c, true)
}

func (h *host) quiet() {
	h.t.Helper()
	if out, ok := h.NextMAD(); ok {
		h.t.Fatalf("host %d sent attribute %#x", h.n, out.MAD.Header().Attribute)
	}
	if e, ok := h.NextEvent(); ok {
		h.t.Fatalf("host %d has event %d, %v", h.n, e.Kind, e.Cause)
	}
}

// wake moves h's clock to its next deadline, and returns by how much.
func (h *host) wake() time.Duration {
	h.t.Helper()
	equal(h.t, "no timer runs", h.Deadline().IsZero(), false)
	d := h.Deadline().Sub(h.now)
	h.now = h.Deadline()
	h.Tick(h.now)
	return d
}

// runOut runs h's timers until there are none, and checks that nothing is left.
func (h *host) runOut() {
	h.t.Helper()
	for !h.Deadline().IsZero() {
		h.wake()
	}
	equal(h.t, "tables and counts",
		[...]int{len(h.byLocal), len(h.byRemote), len(h.byQP), len(h.byPeer), h.dialled, h.accepted, h.halfOpen, h.ended}, [8]int{})
}

// connect has a dial b from QP qpn, and b accept with QP qpn+1.
func connect(a, b *host, qpn verbs.QPN) (dialled, accepted *Conn) {
	a.t.Helper()
	dialled = a.dial(dialTo(b.n, qpn))
	pass[*req](a, b)
	accepted = b.event(Requested).Conn
	b.Accept(b.now, accepted, qpn+1, 5)
	pass[*rep](b, a)
	a.event(Replied)
	a.Confirm(a.now, dialled)
	pass[*rtu](a, b)
	b.event(Established)
	return dialled, accepted
}

// request returns a REQ from host n to host 2, whose QPN is also its ID.
func request(n int, qpn verbs.QPN) *req {
	return &req{
		localID: commID(qpn), service: testService, guid: verbs.GUID(n), qpn: qpn, pkey: verbs.DefaultPKey,
		mtu: verbs.MTU1024, localTimeout: 20, maxRetries: 15,
		primary: reqPath{localGID: gid(n), remoteGID: gid(2)},
	}
}
