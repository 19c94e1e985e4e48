package ibcm

import (
	"bytes"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestConnectAndDisconnect(t *testing.T) {
	a, b := pair(t)
	ca, cb := connect(a, b, 10)
	path := func(n int) verbs.Path { p := routeTo(n).Path; p.HopLimit = 64; return p }
	pa, pb := ca.Params(), cb.Params()
	equal(t, "dialler", pa, verbs.RCParams{
		Path: path(2), RemoteQPN: 11, SendPSN: pb.RecvPSN, RecvPSN: pb.SendPSN, RNRRetry: 5, Retry: 3, AckTimeout: 14})
	equal(t, "listener", pb, verbs.RCParams{
		Path: path(1), RemoteQPN: 10, SendPSN: pa.RecvPSN, RecvPSN: pa.SendPSN, RNRRetry: 2, Retry: 3, AckTimeout: 14})

	b.Disconnect(b.now, cb)
	msg := pass[*dreq](b, a)
	a.closed(ca, Cause{Ending: Disconnected})
	pass[*drep](a, b)
	must(t, a.hear(2, msg))
	said[*drep](a)

	for h, c := range map[*host]*Conn{a: ca, b: cb} {
		for range 2 { // in time-wait, and after it
			h.Confirm(h.now, c)
			h.Accept(h.now, c, 12, 0)
			h.Seen(h.now, c)
			h.Reject(h.now, c, ReasonConsumer)
			h.Disconnect(h.now, c)
			h.runOut()
			h.quiet()
		}
	}
}

func TestCrossingRequests(t *testing.T) {
	a, b := pair(t)
	ca, cb := a.dial(dialTo(2, 10)), b.dial(dialTo(1, 20))
	pass[*req](a, b)
	pass[*req](b, a)
	a.Accept(a.now, a.event(Requested).Conn, 11, 0)
	b.Accept(b.now, b.event(Requested).Conn, 21, 0)
	pass[*rep](a, b)
	pass[*rep](b, a)
	a.event(Replied)
	b.event(Replied)
	equal(t, "remote QPNs", [2]verbs.QPN{ca.Params().RemoteQPN, cb.Params().RemoteQPN}, [2]verbs.QPN{21, 11})
}

func TestDialTimesOut(t *testing.T) {
	a, b := pair(t)
	c := a.dial(dialTo(2, 10))
	first := pass[*req](a, b)
	cb := b.event(Requested).Conn
	for range 6 {
		a.wake()
		equal(t, "repeat", *said[*req](a), *first)
	}
	a.wake()
	a.closed(c, Cause{Ending: TimedOut})
	equal(t, "time taken", a.now.Sub(epoch), 7*verbs.Timeout(15).Duration())

	equal(t, "ID that the dialler never learned", pass[*rej](a, b).remote, 0)
	b.closed(cb, Cause{TimedOut, ReasonTimeout})
}

func TestSlowCallersDrawMRAs(t *testing.T) {
	a, b := pair(t)
	ca := a.dial(dialTo(2, 10))
	pass[*req](a, b)
	cb := b.event(Requested).Conn
	a.wake()
	pass[*req](a, b)
	equal(t, "subject", pass[*mra](b, a).about, aboutREQ)
	equal(t, "dialler waits", a.Deadline().Sub(a.now), mraTimeout.Duration()+ca.wait)

	b.Accept(b.now, cb, 11, 0)
	pass[*rep](b, a)
	a.event(Replied)
	b.wake()
	pass[*rep](b, a)
	equal(t, "subject", pass[*mra](a, b).about, aboutREP)
	equal(t, "listener waits over 4 s", b.Deadline().Sub(b.now) > 4*time.Second, true)
	equal(t, "listener waits", b.Deadline().Sub(b.now), replyMRATimeout.Duration()+cb.wait)

	a.Confirm(a.now, ca)
	pass[*rtu](a, b)
	b.event(Established)
	a.quiet()
	b.quiet()
}

func TestDialGoesOnSoonAfterAnMRAWhoseSenderHasGivenUp(t *testing.T) {
	a, b := pair(t)
	a.dial(dialTo(2, 10))
	request := pass[*req](a, b)
	b.event(Requested)
	must(t, b.hear(1, request))
	pass[*mra](b, a)
	heard := a.now
	a.wake()
	said[*req](a)
	equal(t, "asked again within 2 s", a.now.Sub(heard) < 2*time.Second, true)
}

func TestHandshakeLeavesOutTheListenersStall(t *testing.T) {
	a, b := pair(t)
	a.cfg.Port.Provider = verbs.Soft
	carry := func(from, to *host) { // with its transaction ID
		out, _ := from.NextMAD()
		must(t, to.Receive(to.now, routeTo(from.n), out.MAD[:]))
	}
	ca := a.dial(dialTo(2, 10))
	carry(a, b)
	a.wake()
	carry(a, b)
	said[*mra](b)
	b.Accept(b.now, b.event(Requested).Conn, 11, 0)
	a.now = a.now.Add(time.Millisecond)
	carry(b, a)
	equal(t, "handshake", ca.Params().Handshake, time.Millisecond)
}

func TestRequestThatIsDroppedIsNotRefused(t *testing.T) {
	a, b := pair(t)
	ca := a.dial(dialTo(2, 10))
	pass[*req](a, b)
	b.Disconnect(b.now, b.event(Requested).Conn)
	pass[*rej](b, a)
	a.closed(ca, rejectedFor(ReasonStale))
}

func TestMRAsCannotHoldADialForEver(t *testing.T) {
	a, _ := pair(t)
	c := a.dial(dialTo(2, 10))
	id := said[*req](a).localID
	for ; c.live() && a.now.Sub(epoch) < time.Hour; a.Tick(a.now) {
		must(t, a.hear(2, &mra{commIDs: commIDs{9, id}, timeout: verbs.MaxTimeout}))
		a.now = a.now.Add(time.Second)
	}
	a.closed(c, Cause{Ending: TimedOut})
	equal(t, "time taken", a.now.Sub(epoch), 31*time.Second)
}

func TestLostREPAndRTU(t *testing.T) {
	a, b := pair(t)
	ca := a.dial(dialTo(2, 10))
	request := pass[*req](a, b)
	b.Accept(b.now, b.event(Requested).Conn, 11, 0)
	said[*rep](b)
	must(t, b.hear(1, request))
	pass[*rep](b, a)
	a.event(Replied)

	a.Confirm(a.now, ca)
	said[*rtu](a)
	b.wake()
	pass[*rep](b, a)
	pass[*rtu](a, b)
	b.event(Established)
	must(t, b.hear(1, request))
	b.quiet()
}

func TestHalfOpenLifetime(t *testing.T) {
	for _, c := range []struct {
		timeout verbs.Timeout
		accept  bool
		want    time.Duration
	}{
		{verbs.MaxTimeout, true, halfOpenLimit},
		{0, true, 16 * minPeerTimeout.Duration()},
		{0, false, halfOpenLimit},
	} {
		_, b := pair(t)
		msg := request(1, 10)
		msg.localTimeout = c.timeout
		must(t, b.hear(1, msg))
		conn := b.event(Requested).Conn
		if c.accept {
			b.Accept(b.now, conn, 11, 0)
		}
		for conn.live() {
			b.wake()
		}
		b.closed(conn, Cause{Ending: TimedOut})
		equal(t, "lifetime", b.now.Sub(epoch), c.want)
		b.runOut()
	}
}

func TestRejectIsRepeated(t *testing.T) {
	a, b := pair(t)
	c := a.dial(dialTo(2, 10))
	request := pass[*req](a, b)
	b.Reject(b.now, b.event(Requested).Conn, ReasonNoResources)
	said[*rej](b)
	must(t, b.hear(1, request))
	msg := pass[*rej](b, a)
	equal(t, "private data", bytes.HasPrefix(msg.private[:], []byte("listener")), true)
	a.closed(c, Cause{Refused, ReasonNoResources})
	b.quiet()
}

func TestTimeWait(t *testing.T) {
	_, b := pair(t)
	must(t, b.hear(1, request(1, 10)))
	c := b.event(Requested).Conn
	b.Accept(b.now, c, 11, 0)
	must(t, b.hear(1, &dreq{commIDs: commIDs{10, said[*rep](b).local}, remoteQPN: 11}))
	said[*drep](b)
	b.closed(c, Cause{Ending: Disconnected})

	must(t, b.hear(1, request(1, 10)))
	equal(t, "reason", said[*rej](b).reason, ReasonStale)
	b.quiet()
	equal(t, "time-wait", b.wake(), timeWaitLength)
	must(t, b.hear(1, request(1, 10)))
	b.event(Requested)
}

func TestStaleREQ(t *testing.T) {
	a, b := pair(t)
	_, old := connect(a, b, 10)
	a = newHost(t, 1, 1) // restarted, with the same GUID and QPNs
	c := a.dial(dialTo(2, 10))
	pass[*req](a, b)
	b.closed(old, Cause{Ending: Stale})
	wantErr(t, a.hear(2, said[*dreq](b)), ErrStray)
	pass[*rej](b, a)
	pass[*drep](a, b)
	a.closed(c, Cause{Stale, ReasonStale})
	connect(a, b, 10)
}

func TestStaleREP(t *testing.T) {
	a, b := pair(t)
	old, _ := connect(a, b, 10)
	b = newHost(t, 2, 1)
	c := a.dial(dialTo(2, 20))
	pass[*req](a, b)
	cb := b.event(Requested).Conn
	b.Accept(b.now, cb, 11, 0)
	pass[*rep](b, a)
	a.closed(c, Cause{Ending: Stale})
	a.closed(old, Cause{Ending: Stale})
	pass[*rej](a, b)
	said[*dreq](a)
	b.closed(cb, Cause{Stale, ReasonStale})
}

func TestIdleReaping(t *testing.T) {
	a, b := pair(t)
	ca, cb := connect(a, b, 10)
	a.Seen(epoch.Add(time.Minute), ca)
	a.wake()
	a.quiet()
	a.wake()
	a.closed(ca, Cause{Ending: Idle})
	equal(t, "dialler's lifetime", a.now.Sub(epoch), 3*time.Minute)

	a.runOut()
	for range 1 + maxDREQRetries {
		said[*dreq](a)
	}
	a.quiet()

	equal(t, "listener's lifetime", b.wake(), 4*time.Minute)
	b.closed(cb, Cause{Ending: Idle})
}

func TestNoEventAfterDisconnect(t *testing.T) {
	a, b := pair(t)
	ca, cb := connect(a, b, 10)
	a.Disconnect(a.now, ca)
	pass[*dreq](a, b)
	b.Disconnect(b.now, cb)
	said[*drep](b)
	b.quiet()
}

func TestOnlyThePeerIsHeard(t *testing.T) {
	a, b := pair(t)
	_, c := connect(a, b, 10)
	ids := commIDs{c.ids.remote, c.ids.local}
	stranger, partition, transport, noGRH := routeTo(3), routeTo(1), routeTo(1), routeTo(1)
	partition.Path.PKey, transport.Via, noGRH.Path.DGID = 0x8001, 99, verbs.GID{}
	for _, from := range []Route{stranger, partition, transport, noGRH} {
		for _, msg := range []message{
			&rej{commIDs: ids, rejectInfo: newRejectInfo(ReasonConsumer)},
			&rej{commIDs: commIDs{local: ids.local}, rejectInfo: a.timeoutInfo()},
			&dreq{commIDs: ids, remoteQPN: 11},
		} {
			m := encode(1, msg)
			wantErr(t, b.Receive(b.now, from, m[:]), ErrStray)
		}
	}
	wantErr(t, b.hear(1, &dreq{commIDs: ids, remoteQPN: 12}), ErrStray)
	wantErr(t, b.hear(1, &rej{commIDs: commIDs{ids.local + 1, ids.remote}}), ErrStray)
	wantErr(t, b.hear(1, &rep{commIDs: ids, qpn: 10}), ErrStray)

	sameQP := request(3, 10)
	sameQP.guid = 1
	must(t, b.hear(3, sameQP))
	b.event(Requested)
	equal(t, "state", c.state, established)
}

func TestBadRequests(t *testing.T) {
	for name, c := range map[string]struct {
		spoil  func(*req)
		err    error
		answer rejectInfo
	}{
		"another source": {func(m *req) { m.primary.localGID = gid(3) }, ErrStray, rejectInfo{}},
		"QP 1":           {func(m *req) { m.qpn = 1 }, ErrMalformed, rejectInfo{}},
		"service":        {func(m *req) { m.service++ }, ErrStray, newRejectInfo(8)},
		"UC":             {func(m *req) { m.transport = 1 }, ErrStray, newRejectInfo(9)},
		"another target": {func(m *req) { m.primary.remoteGID = gid(3) }, ErrStray, newRejectInfo(12, gidBytes(2)...)},
		"MTU code":       {func(m *req) { m.mtu = 0 }, nil, newRejectInfo(26, 0x50)},
	} {
		t.Run(name, func(t *testing.T) {
			_, b := pair(t)
			msg := request(1, 10)
			c.spoil(msg)
			wantErr(t, b.hear(1, msg), c.err)
			if c.answer.reason != 0 {
				equal(t, "answer", said[*rej](b).rejectInfo, c.answer)
			}
			b.quiet()
			equal(t, "state kept", len(b.byLocal), 0)
		})
	}
}

func TestBadDials(t *testing.T) {
	a, _ := pair(t)
	for i, spoil := range []func(*Dial){
		func(d *Dial) { d.Services = nil },
		func(d *Dial) { d.Private = make([]byte, 93) },
		func(d *Dial) { d.Route.Path.MTU = 0 },
		func(d *Dial) { d.QPN = 0 },
		func(d *Dial) { d.AckTimeout = 0 },
		func(d *Dial) { d.ResponseTimeout = 0 },
		func(d *Dial) { d.Retry = 8 },
		func(d *Dial) { d.MaxRetries = 16 },
	} {
		d := dialTo(2, 10)
		spoil(&d)
		if _, err := a.Dial(a.now, d); err == nil {
			t.Errorf("case %d was dialled", i)
		}
	}
	a.quiet()
}

func TestRoutedInfiniBand(t *testing.T) {
	a, b := pair(t)
	a.cfg.Port.LinkLayer, b.cfg.Port.LinkLayer = verbs.InfiniBand, verbs.InfiniBand
	arrive := func(h *host, n int, router, own verbs.LID, msg message) {
		from, m := routeTo(n), encode(1, msg)
		from.Path.DLID, from.Path.SLID, from.Path.SL = router, own, 3
		must(t, h.Receive(h.now, from, m[:]))
	}
	d := dialTo(2, 10)
	d.Route.Path.SLID, d.Route.Path.DLID, d.Route.Path.HopLimit = 4, 5, 8
	ca := a.dial(d)
	msg := said[*req](a)
	equal(t, "path", msg.primary, reqPath{
		localLID: 0xffff, remoteLID: 0xffff, localGID: gid(1), remoteGID: gid(2), hopLimit: 8, ackTimeout: 14})

	arrive(b, 1, 20, 21, msg)
	cb := b.event(Requested).Conn
	equal(t, "path back", cb.Params().Path, verbs.Path{
		DGID: gid(1), DLID: 20, SLID: 21, SL: 3, PKey: verbs.DefaultPKey, MTU: verbs.MTU4096, Global: true, HopLimit: 8})

	b.Accept(b.now, cb, 11, 0)
	arrive(a, 2, 6, 4, said[*rep](b))
	equal(t, "router's LID", ca.Params().Path.DLID, 6)
}
