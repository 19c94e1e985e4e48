package ibcm

import (
	"errors"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/verbs"
)

// caller is a manager's owner, which holds it to its promises.
type caller struct {
	*host
	conns []*Conn
	last  map[*Conn]EventKind // 0 after Dial, and Closed once ended either way
	qpns  map[*Conn]verbs.QPN
	qpn   verbs.QPN // starts over at a restart, which makes stale connections
}

func newCaller(h *host) *caller {
	return &caller{host: h, last: map[*Conn]EventKind{}, qpns: map[*Conn]verbs.QPN{}, qpn: 10}
}

func (u *caller) adopt(c *Conn, kind EventKind) {
	u.conns, u.last[c], u.qpns[c] = append(u.conns, c), kind, u.qpn
	u.qpn++
}

func (u *caller) call(n int) *Conn {
	d := dialTo(n, u.qpn)
	d.Services = []ServiceID{testService + 1, testService}
	c := u.dial(d)
	u.adopt(c, 0)
	return c
}

func (u *caller) takeEvents() {
	for e, ok := u.NextEvent(); ok; e, ok = u.NextEvent() {
		last, known := u.last[e.Conn]
		switch {
		case e.Kind == Requested && !known:
			u.adopt(e.Conn, Requested)
		case known && (e.Kind == Replied && last == 0 || e.Kind == Established && last == Requested ||
			e.Kind == Closed && last != Closed && e.Cause.Ending != 0):
			u.last[e.Conn] = e.Kind
		default:
			u.t.Fatalf("event %d after %d (known: %v)", e.Kind, last, known)
		}
	}
}

func (u *caller) answer(c *Conn) {
	if c.dial != nil {
		u.Confirm(u.now, c)
	} else {
		u.Accept(u.now, c, u.qpns[c], 1)
	}
}

func (u *caller) finish() {
	u.runOut()
	u.takeEvents()
	for _, last := range u.last {
		equal(u.t, "last event", last, Closed)
	}
}

type flight struct {
	to  int
	mad mad.MAD
}

// network joins two callers, whose hosts are 1 and 2, and keeps their time.
type network struct {
	t       *rapid.T
	callers [2]*caller
	flying  []flight
	starts  uint64
	now     time.Time
}

func (w *network) start(i int) {
	w.starts++
	h := newHost(w.t, i+1, w.starts)
	h.now, h.cfg.IdleTimeout = w.now, 20*time.Second
	h.cfg.Port.MTU = rapid.SampledFrom([]verbs.MTU{verbs.MTU1024, verbs.MTU4096}).Draw(w.t, "MTU")
	w.callers[i] = newCaller(h)
}

func (w *network) collect() {
	for i, u := range w.callers {
		u.takeEvents()
		for out, ok := u.NextMAD(); ok; out, ok = u.NextMAD() {
			equal(w.t, "destination", out.Route, routeTo(2-i))
			w.flying = append(w.flying, flight{1 - i, out.MAD})
		}
	}
}

func (w *network) deliver(f flight) {
	if err := w.callers[f.to].Receive(w.now, routeTo(2-f.to), f.mad[:]); errors.Is(err, ErrMalformed) {
		w.t.Fatalf("malformed: %x", f.mad)
	}
}

// flush delivers in order, with prompt callers, for some flights of MADs.
func (w *network) flush(flights int) {
	for range flights {
		w.collect()
		for _, f := range w.flying {
			w.deliver(f)
		}
		w.flying = nil
		w.collect()
		for _, u := range w.callers {
			for _, c := range u.conns {
				u.answer(c)
			}
		}
	}
}

func (w *network) advance(d time.Duration) {
	w.now = w.now.Add(d)
	for _, u := range w.callers {
		u.now = w.now
		u.Tick(w.now)
	}
}

// agree checks that two established ends which name each other also fit. After a
// restart one can name a partner that is gone, which only its QP will notice.
func (w *network) agree() {
	a, b := w.callers[0], w.callers[1]
	for _, ca := range a.conns {
		cb := b.byLocal[ca.ids.remote]
		if ca.state != established || cb == nil || cb.state != established || cb.ids.remote != ca.ids.local {
			continue
		}
		pa, pb := ca.Params(), cb.Params()
		equal(w.t, "QPNs", [2]verbs.QPN{pa.RemoteQPN, pb.RemoteQPN}, [2]verbs.QPN{b.qpns[cb], a.qpns[ca]})
		equal(w.t, "PSNs", [2]verbs.PSN{pa.SendPSN, pa.RecvPSN}, [2]verbs.PSN{pb.RecvPSN, pb.SendPSN})
		equal(w.t, "MTUs", pa.Path.MTU, pb.Path.MTU)
		equal(w.t, "MTU fits both ports", pa.Path.MTU <= min(a.cfg.Port.MTU, b.cfg.Port.MTU), true)
	}
}

func TestTwoManagersOnABadNetwork(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := &network{t: t, now: epoch}
		w.start(0)
		w.start(1)
		side := func() int { return rapid.IntRange(0, 1).Draw(t, "side") }
		onFlight := func(deliver, remove bool) func(*rapid.T) {
			return func(t *rapid.T) {
				if len(w.flying) == 0 {
					return
				}
				i := rapid.IntRange(0, len(w.flying)-1).Draw(t, "MAD")
				if deliver {
					w.deliver(w.flying[i])
				}
				if remove {
					w.flying = slices.Delete(w.flying, i, i+1)
				}
			}
		}
		onConn := func(do func(*caller, *Conn)) func(*rapid.T) {
			return func(t *rapid.T) {
				if u := w.callers[side()]; len(u.conns) > 0 {
					do(u, u.conns[len(u.conns)-1-rapid.IntRange(0, len(u.conns)-1).Draw(t, "age")])
				}
			}
		}
		actions := map[string]func(*rapid.T){
			"":           func(*rapid.T) { w.collect(); w.agree() },
			"dial":       func(*rapid.T) { i := side(); w.callers[i].call(2 - i) },
			"deliver":    onFlight(true, true),
			"duplicate":  onFlight(true, false),
			"lose":       onFlight(false, true),
			"flush":      func(t *rapid.T) { w.flush(rapid.IntRange(1, 7).Draw(t, "flights")) },
			"answer":     onConn((*caller).answer),
			"data":       onConn(func(u *caller, c *Conn) { u.Seen(u.now, c) }),
			"disconnect": onConn(func(u *caller, c *Conn) { u.Disconnect(u.now, c); u.last[c] = Closed }),
			"wait":       func(t *rapid.T) { w.advance(150 * time.Millisecond << rapid.IntRange(0, 7).Draw(t, "doublings")) },
			"restart": func(t *rapid.T) {
				if rapid.IntRange(0, 3).Draw(t, "chance") == 3 {
					i := side()
					w.callers[i].finish()
					w.start(i)
				}
			},
		}
		for range 4 {
			t.Repeat(actions)
		}

		// Whatever came before, a dial gets through once the network has healed.
		for range 60 {
			w.advance(time.Second)
			w.flush(2)
		}
		c := w.callers[0].call(2)
		w.flush(8)
		equal(t, "state after healing", c.state, established)
		w.agree()
		for _, u := range w.callers {
			u.finish()
		}
	})
}

// FuzzReceive feeds a run of MADs to a manager that has a connection in each
// live state. Its IDs count up from 1, so that the fuzzer can hit them.
func FuzzReceive(f *testing.F) {
	for _, m := range kernelMADs(f) {
		f.Add(m, false)
	}
	for id := range commID(6) {
		ids := commIDs{9 + id, id}
		var run []byte
		for _, msg := range []message{
			request(1, verbs.QPN(9+id)), &mra{commIDs: ids}, &rej{commIDs: ids, rejectInfo: redirectTo(9, 0xff)},
			&rep{commIDs: ids, qpn: 11}, &rtu{commIDs: ids}, &dreq{commIDs: ids, remoteQPN: verbs.QPN(9 + id)}, &drep{commIDs: ids},
		} {
			m := encode(1, msg)
			f.Add(m[:], false)
			run = append(run, m[:]...)
		}
		f.Add(run, true)
	}
	f.Fuzz(func(t *testing.T, run []byte, infiniBand bool) {
		u := newCaller(newHost(t, 2, 0))
		u.cfg.Rand = constant(1)
		if infiniBand {
			u.cfg.Port.LinkLayer = verbs.InfiniBand
		}
		for qpn := range verbs.QPN(3) {
			must(t, u.hear(1, request(1, 10+qpn)))
		}
		u.takeEvents()
		u.answer(u.conns[1])
		u.answer(u.conns[2])
		u.Seen(u.now, u.conns[2])
		u.call(1)
		u.call(1)
		must(t, u.hear(1, &rep{commIDs: commIDs{14, 5}, qpn: 14}))

		for m := range slices.Chunk(run, mad.Len) {
			before := u.outgoing.Len()
			_ = u.Receive(u.now, routeTo(1), m) // any error is a fair answer to noise
			if sent := u.outgoing.Len() - before; sent > 2 {
				t.Fatalf("one MAD drew %d", sent)
			}
			u.takeEvents()
		}
		u.finish()
	})
}
