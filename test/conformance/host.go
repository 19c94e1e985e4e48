package conformance

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// patience bounds a wait for what must happen, on an emulated machine too.
	patience = 30 * time.Second
	// quiet is how long a test watches for what must not happen.
	quiet = 100 * time.Millisecond
	// nap is how long one device may sleep while the other goes unserved.
	nap = 200 * time.Microsecond

	// maxMessage is an IP packet of the largest MTU behind its IPoIB header.
	maxMessage = 65524
	regionSize = 1 << 20
)

// host is one device and the record of what was posted to it. It holds every
// completion of every test to the rules: one for each post, sends in order, and
// nothing after Closed.
type host struct {
	verbs.Device
	t    *testing.T
	peer *host

	spare   verbs.Buffer // what is left of the newest region
	lastID  uint64
	sends   map[verbs.QPN][]uint64
	recvs   map[uint64]verbs.Buffer
	closed  map[verbs.QPN]bool
	results map[verbs.Kind][]result // polled, and not yet taken by the test
}

// result is a completion and, for a receive, the buffer that it returns.
type result struct {
	verbs.Completion
	buffer []byte
}

func newHosts(t *testing.T, first, second verbs.Device) (_ *testing.T, a, b *host) {
	a, b = newHost(t, first), newHost(t, second)
	a.peer, b.peer = b, a
	return t, a, b
}

func newHost(t *testing.T, d verbs.Device) *host {
	return &host{
		Device:  d,
		t:       t,
		sends:   map[verbs.QPN][]uint64{},
		recvs:   map[uint64]verbs.Buffer{},
		closed:  map[verbs.QPN]bool{},
		results: map[verbs.Kind][]result{},
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("%s: got error %v, want %q", what, got, want)
	}
}

// buffer returns size bytes of registered memory that nothing else uses.
func (h *host) buffer(size int) verbs.Buffer {
	h.t.Helper()
	if h.spare.Data == nil || len(h.spare.Data) < size {
		region, err := h.Alloc(regionSize)
		check(h.t, err)
		h.spare = region.Buffer()
	}
	b := h.spare.Slice(0, size)
	h.spare = h.spare.Slice(size, len(h.spare.Data))
	return b
}

// message returns a buffer of random bytes, which differ from call to call.
func (h *host) message(size int) verbs.Buffer {
	h.t.Helper()
	b := h.buffer(size)
	h.lastID++
	random := rand.New(rand.NewPCG(h.lastID, uint64(size)))
	for i := range b.Data {
		b.Data[i] = byte(random.Uint32())
	}
	return b
}

// newID returns a work request ID that needs all 64 bits.
func (h *host) newID() uint64 {
	h.lastID++
	return ^h.lastID
}

// receiver is an SRQ or a UD QP.
type receiver interface {
	PostRecv(id uint64, b verbs.Buffer) error
}

func (h *host) tryOffer(q receiver, b verbs.Buffer) error {
	id := h.newID()
	err := q.PostRecv(id, b)
	if err == nil {
		h.recvs[id] = b
	}
	return err
}

// offer posts n receive buffers and hands them to the port.
func (h *host) offer(q receiver, n, size int) {
	h.t.Helper()
	for range n {
		check(h.t, h.tryOffer(q, h.buffer(size)))
	}
	h.Flush(time.Now())
}

// post gives send an ID, and expects a completion unless it fails.
func (h *host) post(qpn verbs.QPN, send func(id uint64) error) error {
	id := h.newID()
	err := send(id)
	if err == nil {
		h.sends[qpn] = append(h.sends[qpn], id)
	}
	return err
}

// turn drives the device once, polling up to batch completions.
func (h *host) turn(deadline time.Time, batch int) int {
	h.t.Helper()
	check(h.t, h.Wait(nil, deadline))
	out := make([]verbs.Completion, batch)
	n := h.Poll(time.Now(), out)
	for _, c := range out[:n] {
		h.record(c)
	}
	h.Flush(time.Now())
	return n
}

func (h *host) record(c verbs.Completion) {
	h.t.Helper()
	if h.closed[c.QPN] {
		h.t.Fatalf("got %+v after that QP's Closed event", c)
	}
	r := result{Completion: c}
	switch c.Kind {
	case verbs.Sent:
		posted := h.sends[c.QPN]
		if len(posted) == 0 || posted[0] != c.ID {
			h.t.Fatalf("got %+v, but that QP's outstanding sends are %v", c, posted)
		}
		h.sends[c.QPN] = posted[1:]
	case verbs.Received:
		b, ok := h.recvs[c.ID]
		if !ok {
			h.t.Fatalf("got %+v for a buffer that is not posted", c)
		}
		delete(h.recvs, c.ID)
		r.buffer = b.Data
	case verbs.Closed:
		if posted := h.sends[c.QPN]; len(posted) > 0 {
			h.t.Fatalf("QP %v closed with %d sends outstanding", c.QPN, len(posted))
		}
		h.closed[c.QPN] = true
	case verbs.SRQLimit, verbs.Failed, verbs.PortChanged:
	default:
		h.t.Fatalf("unexpected event %+v", c)
	}
	h.results[c.Kind] = append(h.results[c.Kind], r)
}

// step drives both devices once, and sleeps briefly if they have nothing to say.
func (h *host) step() {
	h.t.Helper()
	const batch = 7 // so that bursts straddle calls to Poll
	if h.turn(poll.Now, batch)+h.peer.turn(poll.Now, batch) == 0 {
		h.turn(time.Now().Add(nap), batch)
	}
}

// take drives both devices until h has n completions of a kind, and returns them.
func (h *host) take(kind verbs.Kind, n int) []result {
	h.t.Helper()
	for deadline := time.Now().Add(patience); len(h.results[kind]) < n; h.step() {
		if time.Now().After(deadline) {
			h.t.Fatalf("got %d of %d completions of kind %d in %v; not taken: %v here, %v at the peer",
				len(h.results[kind]), n, kind, patience, h.results, h.peer.results)
		}
	}
	taken := h.results[kind][:n]
	h.results[kind] = h.results[kind][n:]
	return taken
}

func (r result) String() string { return r.QPN.String() + " " + r.Status.String() }

// none drives both devices for a while, in which h must see nothing of these kinds.
func (h *host) none(kinds ...verbs.Kind) {
	h.t.Helper()
	for deadline := time.Now().Add(quiet); time.Now().Before(deadline); {
		h.step()
	}
	for _, kind := range kinds {
		if got := h.results[kind]; len(got) > 0 {
			h.t.Fatalf("unexpected %+v", got[0].Completion)
		}
	}
}

// sent takes n send completions, each with one of the given statuses.
func (h *host) sent(n int, want ...verbs.Status) {
	h.t.Helper()
	for i, r := range h.take(verbs.Sent, n) {
		if !slices.Contains(want, r.Status) {
			h.t.Fatalf("send %d of %d ended with %v, want %v", i+1, n, r.Status, want)
		}
	}
}

// holds checks that r delivered want on a QP, at offset in its buffer.
func (r result) holds(t *testing.T, qpn verbs.QPN, offset int, want verbs.Buffer) {
	t.Helper()
	if r.Status != verbs.Success || r.QPN != qpn || r.Len != len(want.Data) {
		t.Fatalf("got %+v, want %d bytes on QP %v", r.Completion, len(want.Data), qpn)
	}
	if !bytes.Equal(r.buffer[offset:][:r.Len], want.Data) {
		t.Fatalf("a message of %d bytes is not the one that was sent", r.Len)
	}
}

// pathTo returns the way from h to another host, or to itself.
func (h *host) pathTo(to *host) verbs.Path {
	here, there := h.Port(), to.Port()
	return verbs.Path{
		DGID:     there.GID,
		DLID:     there.LID,
		SLID:     here.LID,
		PKey:     verbs.DefaultPKey,
		MTU:      min(here.MTU, there.MTU),
		Global:   true,
		HopLimit: 64,
	}
}
