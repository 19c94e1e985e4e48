package soft

import (
	"bytes"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
)

var anyDelay = rapid.SampledFrom([]time.Duration{20 * time.Microsecond, ms, 20 * ms})

func asCard(*verbs.RCParams) {}

func TestNarrowHopIsFound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		faults := netsim.Faults{Delay: anyDelay.Draw(t, "delay"), MTU: rapid.IntRange(340, 4100).Draw(t, "mtu"), TellsMTU: rapid.Bool().Draw(t, "told")}
		b := newBulk(0, faults, netsim.Bottleneck{})
		size := rapid.IntRange(4096, 20000).Draw(t, "size")
		mtu := verbs.MTU4096
		for ; ; b.run(time.Second) {
			s := b.join(mtu, asEngine)
			check(b.receiver.srq.PostRecv(0, b.message))
			check(s.qp.PostSend(0, b.message.Slice(0, size)))
			if b.run(time.Second); len(s.done) == 1 && s.done[0].Status == verbs.Success {
				break
			}
			f := s.qp.Advice()
			if f == nil || f.PathMTU >= mtu || !f.PathMTU.Valid() {
				t.Fatalf("at %v the send gave %v, and the finding is %v", mtu, s.done, f)
			}
			mtu = f.PathMTU
		}
		if mtu < verbs.MTU1024 && 2*mtu.Bytes()+linkOverhead <= faults.MTU {
			t.Fatalf("went down to %v", mtu)
		}
	})
}

// Loss, reordering, a full queue and a peer that stops are neither a narrow hop nor a broken offload.
func TestOrdinaryTroubleIsNoFinding(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		chance := rapid.SampledFrom([]float64{0, 0.01, 0.05})
		b := newBulk(rapid.Uint64().Draw(t, "seed"),
			netsim.Faults{Delay: anyDelay.Draw(t, "delay"), Loss: chance.Draw(t, "loss"), Reorder: chance.Draw(t, "reorder"), Duplicate: chance.Draw(t, "duplicate"), Jitter: ms},
			netsim.Bottleneck{Rate: hundredMbit, Queue: rapid.IntRange(16<<10, 1<<20).Draw(t, "queue")})
		s := b.join(verbs.MTU4096, rapid.SampledFrom([]func(*verbs.RCParams){asEngine, asCard}).Draw(t, "peer"))
		for range 3 {
			b.nodes = []*node{s.node} // the receiver is frozen, and its socket fills
			for end := b.now.Add(time.Duration(rapid.IntRange(0, 500).Draw(t, "frozen")) * ms); b.now.Before(end); b.now = b.now.Add(ms) {
				var out [64]verbs.Completion
				s.done = append(s.done, out[:s.Poll(b.now, out[:])]...)
				s.Flush(b.now)
			}
			b.nodes = append(b.nodes, b.receiver)
			b.flow(time.Duration(rapid.IntRange(1, 60).Draw(t, "running")) * ms)
		}
		if s.findings != nil {
			t.Fatal(s.findings)
		}
	})
}

func TestBrokenSegmentationIsLeftOut(t *testing.T) {
	for name, c := range map[string]struct {
		runs netsim.Runs
		peer func(*verbs.RCParams)
	}{
		"vanish, toward an engine":  {netsim.RunsVanish, asEngine},
		"vanish, toward a card":     {netsim.RunsVanish, asCard},
		"first only, toward engine": {netsim.RunsKeepFirst, asEngine},
		"first only, toward a card": {netsim.RunsKeepFirst, asCard},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBulk(0, netsim.Faults{Delay: 50 * time.Microsecond}, netsim.Bottleneck{Rate: hundredMbit, Queue: 1 << 20})
			s := b.join(verbs.MTU4096, c.peer)
			b.flow(20 * ms)
			b.Runs = c.runs
			b.flow(time.Second)
			if filled := b.flow(200 * ms)[0] / hundredMbit; filled < 0.8 || len(s.findings) != 1 || s.findings[0].PathMTU != 0 {
				t.Fatalf("filled %.2f, ended with %v, found %v", filled, s.failure, s.findings)
			}
			for _, runs := range []netsim.Runs{c.runs, netsim.RunsArrive} {
				b.Runs = runs
				s.link.singly[s.qp.peer] = b.now // as after trialEvery
				resent := s.retransmits
				var rate float64
				for range 400 {
					if rate += b.flow(ms)[0] / 400; s.qp.rtt.backoffs > 0 {
						t.Fatal("the trial has cost a timeout")
					}
				}
				if rate < 0.7*hundredMbit {
					t.Errorf("the flow fills %.2f around the trial", rate/hundredMbit)
				}
				if broken := runs == c.runs; s.link.sendsSingly(s.qp.peer) != broken || s.retransmits > resent != broken || len(s.findings) != 1 {
					t.Errorf("after a trial where runs are %v: resent %d, found %v, and sends singly to %v", runs, s.retransmits-resent, s.findings, s.link.singly)
				}
			}
		})
	}
}

// Whatever is lost, a card is sent nothing that it would not send itself.
func TestCardGetsPlainRC(t *testing.T) {
	b := newBulk(0, netsim.Faults{Delay: 50 * time.Microsecond, Loss: 0.05}, netsim.Bottleneck{Rate: hundredMbit, Queue: 1 << 20})
	naks := 0
	b.Filter = func(p underlay.Packet) bool {
		var h roce.Header
		payload := must(h.Parse(p.Data))
		if isAck := h.Opcode == roce.Acknowledge; isAck != (len(payload) == 0) || isAck && h.Syndrome < roce.Ack {
			t.Fatalf("%+v with %d bytes", h, len(payload))
		}
		if h.Syndrome == roce.NakSequence {
			naks++
		}
		return true
	}
	b.join(verbs.MTU4096, asCard)
	b.join(verbs.MTU4096, asCard)
	if b.flow(500 * ms); naks == 0 {
		t.Error("nothing was out of sequence")
	}
}

func TestHeldPacketsAreBounded(t *testing.T) {
	r := newRig(0)
	a, b := r.add(addrA), r.add(addrB)
	var qps []verbs.RC
	for range 3 {
		_, q := connect(a, b, asEngine)
		qps = append(qps, q)
		for psn := 1; psn < 2*maxAhead; psn += 2 {
			r.inject(addrA, addrB, roce.Header{Opcode: roce.SendOnly, PKey: 0xffff, DestQPN: q.QPN(), PSN: verbs.PSN(psn)}, nil)
		}
	}
	if ack, last := r.wire[maxAhead-1], r.wire[len(r.wire)-1]; b.held != maxHeld || last.Syndrome != roce.NakSequence ||
		!bytes.Equal(ack.payload, bytes.Repeat([]byte{0xaa}, maxAhead/8)) {
		t.Errorf("%d are held; the first QP answered % x and the last %+v", b.held, ack.payload, last)
	}
	for _, q := range qps {
		q.Close()
	}
	if b.held != 0 {
		t.Errorf("%d are held for closed QPs", b.held)
	}
}

func TestHeldPacketsOutlastAnotherQPsEnd(t *testing.T) {
	r := newRig(0)
	a, b := r.add(addrA), r.add(addrB)
	_, ending := connect(a, b, asEngine)
	_, q := connect(a, b, asEngine)
	only := func(q verbs.RC, psn verbs.PSN) roce.Header {
		return roce.Header{Opcode: roce.SendOnly, PKey: 0xffff, DestQPN: q.QPN(), PSN: psn}
	}
	r.inject(addrA, addrB, only(ending, 1), nil)
	r.inject(addrA, addrB, only(q, 1), nil)
	for id := range uint64(2) {
		check(b.srq.PostRecv(id, buffer(1)))
	}
	gap := only(q, 0)
	r.Inject(r.now, underlay.Packet{Src: addrA, Dst: addrB, Data: gap.Append(nil, 0)})
	b.Poll(r.now, make([]verbs.Completion, 1)) // which leaves the held packet for the next
	ending.Close()
	if r.run(0); len(b.completed(verbs.Received)) != 1 || b.held != 0 {
		t.Errorf("%d are held, after %+v", b.held, b.done)
	}
}

// FuzzAnswers gives a requester whose peer is an engine any ACKs and NAKs, and bitmaps.
func FuzzAnswers(f *testing.F) {
	f.Add([]byte{0x1f, 0, 0xf6, 0x03, 0x60, 2, 0, 0, 0x21, 3, 0, 0, 0x04, 9, 1, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		r := newRig(0)
		b := r.add(addrB)
		q, p := b.newRC(), params(addrA, 9)
		asEngine(&p)
		check(q.Connect(p))
		for range 4 {
			check(q.PostSend(0, buffer(5000)))
		}
		r.run(0)
		for ; len(script) >= 4; script = script[4:] {
			h := roce.Header{Opcode: roce.Acknowledge, PKey: 0xffff, DestQPN: q.QPN(), Syndrome: roce.Syndrome(script[0] & 0x7f), PSN: verbs.PSN(0).Add(int(script[1]%32) - 1)}
			r.inject(addrA, addrB, h, script[2:4])
			r.run(time.Duration(script[1]/32) * ms)
		}
		if r.run(time.Hour); len(b.completed(verbs.Sent)) != 4 || !b.Deadline().IsZero() {
			t.Fatalf("a send hangs or is doubled: %+v", b.done)
		}
	})
}
