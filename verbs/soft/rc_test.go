package soft

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
)

// On any network, each QP delivers a prefix of its messages, once and in order,
// that holds all whose sends succeeded. Either that is all of them or the QP
// failed. Every buffer comes back.
func TestRCDeliversOnceAndInOrderOrFails(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		seed := rapid.Uint64().Draw(t, "seed")
		chance := rapid.SampledFrom([]float64{0, 0.01, 0.05, 0.3})
		r, random := newRig(seed), rand.NewChaCha8([32]byte{byte(seed)})
		r.Filter = nil
		r.Faults = netsim.Faults{
			Delay: rapid.SampledFrom([]time.Duration{0, 50 * time.Microsecond, 20 * time.Millisecond}).Draw(t, "delay"),
			Loss:  chance.Draw(t, "loss"), Duplicate: chance.Draw(t, "duplicate"), Reorder: chance.Draw(t, "reorder"),
			Jitter: 6 * time.Millisecond,
		}
		a, b := r.add(addrA), r.add(addrB)
		psn := rapid.SampledFrom([]verbs.PSN{0, 0x7ffff0, 0xffffe0}).Draw(t, "psn")
		mtu := verbs.MTU(rapid.IntRange(1, 5).Draw(t, "mtu"))

		burst := rapid.SampledFrom([]int{0, 16 << 10, 1 << 20}).Draw(t, "burst of a peer that is an engine")
		r.Runs = rapid.SampledFrom([]netsim.Runs{netsim.RunsArrive, netsim.RunsArrive, netsim.RunsVanish, netsim.RunsKeepFirst}).Draw(t, "runs")

		type flow struct {
			tx, rx   verbs.RC
			messages [][]byte
		}
		flows := make([]flow, rapid.IntRange(1, 3).Draw(t, "qps"))
		for i := range flows {
			flows[i].tx, flows[i].rx = connect(a, b, func(p *verbs.RCParams) { p.SendPSN, p.RecvPSN, p.Path.MTU, p.Burst = psn, psn, mtu, burst })
		}
		const longest = 20000
		var buffers []verbs.Buffer
		post := func() {
			buffers = append(buffers, buffer(longest))
			check(b.srq.PostRecv(uint64(len(buffers)-1), buffers[len(buffers)-1]))
		}
		starved := rapid.Bool().Draw(t, "starved")
		for range rapid.IntRange(1, 40).Draw(t, "messages") {
			f := &flows[rapid.IntRange(0, len(flows)-1).Draw(t, "qp")]
			m := buffer(rapid.OneOf(rapid.IntRange(0, longest), rapid.Just(mtu.Bytes())).Draw(t, "size"))
			_, _ = random.Read(m.Data)
			check(f.tx.PostSend(uint64(len(f.messages)), m))
			f.messages = append(f.messages, m.Data)
			if !starved {
				post()
			}
			r.run(time.Duration(rapid.IntRange(0, 2000).Draw(t, "pause")) * time.Microsecond)
			if starved {
				post()
			}
		}
		r.run(time.Hour)
		for _, f := range flows {
			f.rx.Close()
		}
		r.run(0)

		for _, f := range flows {
			delivered, sent, succeeded := 0, 0, 0
			for _, c := range b.completed(verbs.Received) {
				if c.QPN == f.rx.QPN() && c.Status == verbs.Success {
					if delivered == len(f.messages) || !bytes.Equal(buffers[c.ID].Data[:c.Len], f.messages[delivered]) {
						t.Fatalf("delivery %d is not message %d", delivered, delivered)
					}
					delivered++
				}
			}
			for _, c := range a.completed(verbs.Sent) {
				if c.QPN != f.tx.QPN() {
					continue
				}
				switch first := sent == succeeded; {
				case c.ID != uint64(sent):
					t.Fatalf("send %d completed in place %d", c.ID, sent)
				case first && c.Status == verbs.Success:
					succeeded++
				case first && c.Status == verbs.RNRRetryExceeded && starved:
				case first && c.Status == verbs.RetryExceeded && (r.Loss+r.Reorder+r.Duplicate > 0 || r.Runs != netsim.RunsArrive):
				case !first && c.Status == verbs.Flushed:
				default:
					t.Fatalf("send %d ended with %v", sent, c.Status)
				}
				sent++
			}
			if sent != len(f.messages) || delivered < succeeded {
				t.Fatalf("of %d messages, %d completed, %d succeeded and %d were delivered", len(f.messages), sent, succeeded, delivered)
			}
		}
		returned := map[uint64]bool{}
		for _, c := range b.completed(verbs.Received) {
			returned[c.ID] = true
		}
		if n := len(b.completed(verbs.Received)); n != len(returned) || n+b.srqs[0].len() != len(buffers) {
			t.Fatalf("of %d buffers, %d came back in %d completions and %d are posted", len(buffers), len(returned), n, b.srqs[0].len())
		}
		if !a.Deadline().IsZero() || !b.Deadline().IsZero() {
			t.Fatal("an idle engine still has a timer")
		}
		if b.held != 0 {
			t.Fatalf("%d early packets are still held", b.held)
		}
	})
}

// stream sends count messages of 64 KiB over a new connection, and requires that all arrive.
func stream(t *testing.T, r *rig, count int, adjust func(*verbs.RCParams)) *node {
	t.Helper()
	a, b := r.add(addrA), r.add(addrB)
	q, _ := connect(a, b, adjust)
	m := buffer(65524)
	for range count {
		check(b.srq.PostRecv(0, m))
		check(q.PostSend(0, m))
	}
	r.run(time.Minute)
	if got := statuses(b.completed(verbs.Received)); len(got) != count {
		t.Fatalf("%d of %d arrived; the sends ended %v", len(got), count, statuses(a.completed(verbs.Sent)))
	}
	return a
}

func TestDefaultRetriesSurviveOrdinaryLoss(t *testing.T) {
	for seed := range uint64(10) {
		r := newRig(seed)
		r.Filter, r.Faults = nil, netsim.Faults{Delay: 50 * time.Microsecond, Loss: 0.01}
		if a := stream(t, r, 50, func(*verbs.RCParams) {}); a.retransmits == 0 || a.retransmits > 50*64 {
			t.Errorf("seed %d: %d packets resent for %d", seed, a.retransmits, 50*64)
		}
	}
}

func TestTimeoutFollowsALongRoundTrip(t *testing.T) {
	for _, oneWay := range []time.Duration{20 * time.Millisecond, 100 * time.Millisecond} {
		r := newRig(0)
		r.Filter, r.Delay = nil, oneWay
		// Only the first flight, sent before anything was measured, may be resent.
		if a := stream(t, r, 40, func(*verbs.RCParams) {}); a.retransmits > 16 {
			t.Errorf("%v each way: %d packets resent on a network that lost none", oneWay, a.retransmits)
		}
	}
}

func TestFlightStaysWithinThePeersBurst(t *testing.T) {
	r := newRig(0)
	r.Delay = 100 * time.Microsecond
	bound := 0
	r.Filter = func(underlay.Packet) bool {
		for _, q := range r.nodes[0].rcs {
			bound = max(bound, q.high.Sub(q.unacked))
		}
		return true
	}
	stream(t, r, 20, func(p *verbs.RCParams) { p.Burst = 50 << 10 })
	if bound != 50 {
		t.Errorf("at most %d packets of 1 KiB were in flight toward a burst of 50 KiB", bound)
	}
}

func TestStrayPacketsAreCountedByReason(t *testing.T) {
	r := newRig(0)
	a, b := r.add(addrA), r.add(addrB)
	_, q := connect(a, b, func(*verbs.RCParams) {})
	u := must(b.CreateUD(verbs.UDConfig{PKey: 0x7fff, QKey: 7, SendDepth: 1, RecvDepth: 1}))
	send := roce.Header{Opcode: roce.SendOnly, PKey: 0xffff, DestQPN: q.QPN()}
	datagram := roce.Header{Opcode: roce.UDSend, PKey: 0xffff, DestQPN: u.QPN(), QKey: 7}
	for _, c := range []struct {
		want  drop.Reason
		h     roce.Header
		spoil func(*roce.Header)
	}{
		{drop.BadOpcode, send, func(h *roce.Header) { h.Opcode = 0x0a }},
		{drop.UnknownQP, send, func(h *roce.Header) { h.DestQPN++ }},
		{drop.UnknownQP, send, func(h *roce.Header) { h.DestQPN = u.QPN() }},
		{drop.BadPKey, send, func(h *roce.Header) { h.PKey = 0x8001 }},
		{drop.OutOfSequence, send, func(h *roce.Header) { h.Opcode = roce.Acknowledge }},
		{drop.UnknownQP, datagram, func(h *roce.Header) { h.DestQPN = q.QPN() }},
		{drop.BadPKey, datagram, func(h *roce.Header) { h.PKey = 0x7fff }},
		{drop.BadQKey, datagram, func(h *roce.Header) { h.QKey++ }},
		{drop.NoUDBuffer, datagram, func(*roce.Header) {}},
		{drop.WrongSource, send, func(*roce.Header) {}},
	} {
		want, src := b.drops, addrA
		if want[c.want]++; c.want == drop.WrongSource {
			src = addrB.Next()
		}
		c.spoil(&c.h)
		if r.inject(src, addrB, c.h, nil); b.drops != want || len(b.done)+len(r.wire) > 0 {
			t.Errorf("%+v: want one %v and nothing else, got %v, %v", c.h, c.want, b.drops.ByName(), b.done)
		}
	}
}

func TestBrokenSequenceEndsTheConnection(t *testing.T) {
	type packet struct {
		op   roce.Opcode
		size int
	}
	for name, packets := range map[string][]packet{
		"middle first": {{roce.SendMiddle, 1024}},
		"short first":  {{roce.SendFirst, 1020}},
		"long only":    {{roce.SendOnly, 1028}},
		"first twice":  {{roce.SendFirst, 1024}, {roce.SendFirst, 1024}},
		"empty last":   {{roce.SendFirst, 1024}, {roce.SendLast, 0}},
	} {
		r := newRig(0)
		a, b := r.add(addrA), r.add(addrB)
		_, q := connect(a, b, func(*verbs.RCParams) {})
		check(b.srq.PostRecv(0, buffer(4096)))
		for i, p := range packets {
			r.inject(addrA, addrB, roce.Header{Opcode: p.op, PKey: 0xffff, DestQPN: q.QPN(), PSN: verbs.PSN(i)}, make([]byte, p.size))
		}
		if len(r.wire) != 1 || r.wire[0].Syndrome != roce.NakInvalidRequest || len(b.completed(verbs.Failed)) != 1 {
			t.Errorf("%s: answered %+v, completed %+v", name, r.wire, b.done)
		}
		if len(b.completed(verbs.Received))+b.srqs[0].len() != 1 {
			t.Errorf("%s: the buffer is lost", name)
		}
	}
}

func FuzzReceive(f *testing.F) {
	f.Add([]byte{0x04, 0, 0xff, 0xff, 0, 0, 0, 0, 0x80, 0, 0, 0, 1, 2, 3, 4}, []byte{0x11, 0, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 1, 0x60, 0, 0, 0})
	f.Fuzz(func(t *testing.T, first, second []byte) {
		r := newRig(0)
		b := r.add(addrB)
		q, p := b.newRC(), params(addrA, 9)
		p.Path.MTU = verbs.MTU256
		check(q.Connect(p))
		check(b.srq.PostRecv(0, buffer(300)))
		check(q.PostSend(0, buffer(1000)))
		r.run(0)
		for _, data := range [][]byte{bytes.Clone(first), bytes.Clone(second)} {
			if len(data) >= roce.BTHLen {
				data[5], data[6], data[7] = byte(q.QPN()>>16), byte(q.QPN()>>8), byte(q.QPN())
			}
			r.Inject(r.now, underlay.Packet{Src: addrA, Dst: addrB, Data: data})
			r.run(time.Millisecond)
		}
		q.Close()
		r.run(0)
		if len(b.completed(verbs.Sent)) != 1 || len(b.completed(verbs.Received))+b.srqs[0].len() != 1 {
			t.Fatalf("a buffer is lost or doubled: %+v", b.done)
		}
	})
}

// A receiver that loses its CPU for a while has lost no packet.
func TestFalseTimeoutIsUndone(t *testing.T) {
	r := newRig(1)
	r.Delay = 50 * time.Microsecond
	a, b := r.add(addrA), r.add(addrB)
	qa, _ := connect(a, b, func(*verbs.RCParams) {})
	for id := range uint64(100) {
		check(b.srq.PostRecv(id, buffer(8192)))
		check(qa.PostSend(id, buffer(8192)))
	}
	before := qa.(*rc).window.size
	for end := r.now.Add(10 * time.Millisecond); r.now.Before(end); r.now = r.now.Add(time.Millisecond) {
		a.Poll(r.now, make([]verbs.Completion, 1))
		a.Flush(r.now)
	}
	if a.retransmits != 2 {
		t.Fatalf("%d packets were sent again at the timeout", a.retransmits)
	}
	r.run(10 * time.Millisecond)
	if got, now := len(b.completed(verbs.Received)), qa.(*rc).window.size; got != 100 || a.retransmits != 2 || now < before {
		t.Errorf("%d messages arrived, after %d retransmits; the window went from %d to %d", got, a.retransmits, before, now)
	}
}
