package soft

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/capture"
	"github.com/ipoibd/ipoibd/verbs"
)

// exchange reads the SENDs from B to A in a capture of Linux, and A's answers.
func exchange(t *testing.T, name string) (sends, answers []seen) {
	for _, d := range capture.RoCE(t, capture.RXE(name)) {
		var s seen
		s.payload = must(s.Parse(d.Data[:len(d.Data)-roce.ICRCLen]))
		fromA := d.Src.Addr().AsSlice()[d.Src.Addr().BitLen()/8-1] == 1
		if isAck := s.Opcode == roce.Acknowledge; isAck && fromA {
			answers = append(answers, s)
		} else if !isAck && !fromA {
			sends = append(sends, s)
		}
	}
	if len(sends) == 0 {
		t.Fatal("no SENDs in the capture")
	}
	return sends, answers
}

var cleanCaptures = map[string]verbs.MTU{
	"rc-small-mtu1024": verbs.MTU1024, "rc-small-mtu4096": verbs.MTU4096,
	"rc-65524-mtu1024": verbs.MTU1024, "rc-65524-mtu4096": verbs.MTU4096,
	"rc-psn-wrap": verbs.MTU1024, "ipv6-rc": verbs.MTU1024,
}

// requesterFor connects a QP on B to the receiver of a capture, and posts the capture's messages.
func requesterFor(sends []seen, mtu verbs.MTU, rnrRetry verbs.Retries) (*rig, *node, verbs.RC) {
	r := newRig(0)
	b := r.add(addrB)
	q, p := b.newRC(), params(addrA, sends[0].DestQPN)
	p.Path.MTU, p.SendPSN, p.RNRRetry, p.Retry, p.AckTimeout = mtu, sends[0].PSN, rnrRetry, 2, 18
	check(q.Connect(p))
	var message []byte
	next := sends[0].PSN
	for _, s := range sends {
		if s.PSN != next {
			continue // resent
		}
		next, message = next.Add(1), append(message, s.payload...)
		if s.Opcode.Ends() {
			check(q.PostSend(0, verbs.Buffer{Data: message}))
			message = nil
		}
	}
	r.run(0)
	return r, b, q
}

func (r *rig) answer(q verbs.RC, answers ...seen) {
	for _, a := range answers {
		a.DestQPN = q.QPN()
		r.inject(addrA, addrB, a.Header, nil)
	}
}

func statuses(all []verbs.Completion) (s []verbs.Status) {
	for _, c := range all {
		s = append(s, c.Status)
	}
	return s
}

func TestRequesterSendsWhatLinuxSent(t *testing.T) {
	for name, mtu := range cleanCaptures {
		t.Run(name, func(t *testing.T) {
			sends, answers := exchange(t, name)
			r, b, q := requesterFor(sends, mtu, 0)
			r.answer(q, answers...)
			same := slices.EqualFunc(r.wire, sends, func(ours, theirs seen) bool {
				// We may ask for more ACKs, and set MigReq as cards do.
				asks := ours.AckReq || !theirs.AckReq
				ours.MigReq, ours.AckReq = false, theirs.AckReq
				return asks && ours.Header == theirs.Header && bytes.Equal(ours.payload, theirs.payload)
			})
			if !same {
				t.Errorf("our %d packets differ from Linux's %d", len(r.wire), len(sends))
			}
			if got := statuses(b.completed(verbs.Sent)); !slices.Equal(got, make([]verbs.Status, len(answers))) {
				t.Errorf("%d ACKs gave %v", len(answers), got)
			}
		})
	}
}

func TestResponderAnswersAsLinuxDid(t *testing.T) {
	captures := map[string]verbs.MTU{"loss-middle-receiver": verbs.MTU1024, "loss-ack": verbs.MTU1024}
	for name, mtu := range cleanCaptures {
		captures[name] = mtu
	}
	for name, mtu := range captures {
		t.Run(name, func(t *testing.T) {
			sends, answers := exchange(t, name)
			r := newRig(0)
			a := r.add(addrA)
			for range 8 {
				check(a.srq.PostRecv(0, buffer(65524)))
			}
			q, p := a.newRC(), params(addrB, answers[0].DestQPN)
			p.Path.MTU, p.RecvPSN = mtu, sends[0].PSN
			check(q.Connect(p))
			for _, s := range sends {
				s.DestQPN = q.QPN()
				r.inject(addrB, addrA, s.Header, s.payload)
				r.run(ackDelay)
			}
			if !slices.EqualFunc(r.wire, answers, func(ours, theirs seen) bool {
				ours.MigReq = false
				return ours.Header == theirs.Header
			}) {
				t.Errorf("we answered\n%+v\nLinux answered\n%+v", r.wire, answers)
			}
		})
	}
}

// Linux follows each RNR NAK with a sequence NAK, which must neither cut the wait short nor spend a retry.
func TestRequesterWaitsOutLinuxRNRNaks(t *testing.T) {
	for name, c := range map[string]struct {
		rnrRetry verbs.Retries
		want     []verbs.Status
	}{
		"rnr-recover":   {verbs.RetryForever, []verbs.Status{verbs.Success, verbs.Success}},
		"rnr-exhausted": {3, []verbs.Status{verbs.RNRRetryExceeded, verbs.Flushed}},
	} {
		t.Run(name, func(t *testing.T) {
			sends, answers := exchange(t, name)
			r, b, q := requesterFor(sends, verbs.MTU1024, c.rnrRetry)
			for pair := range slices.Chunk(answers, 2) {
				if len(b.done) > 0 {
					t.Fatalf("completed early: %v", b.done)
				}
				before := len(r.wire)
				r.answer(q, pair...)
				if wait, ok := pair[0].Syndrome.RNRTimer(); ok {
					if r.run(wait.Duration() - time.Microsecond); len(r.wire) != before {
						t.Fatal("resent before the RNR timer ran out")
					}
					r.run(time.Microsecond)
				}
			}
			if got := statuses(b.completed(verbs.Sent)); !slices.Equal(got, c.want) {
				t.Errorf("got %v, want %v", got, c.want)
			}
		})
	}
}

func TestRequesterActsOnLinuxNaks(t *testing.T) {
	sends, answers := exchange(t, "loss-middle-sender")
	r, _, q := requesterFor(sends, verbs.MTU1024, 0)
	r.wire = nil
	if r.answer(q, answers[0]); len(r.wire) == 0 || r.wire[0].PSN != answers[0].PSN {
		t.Errorf("a sequence NAK for %#x drew %+v", answers[0].PSN, r.wire)
	}

	sends, answers = exchange(t, "rc-too-long")
	r, b, q := requesterFor(sends, verbs.MTU1024, 0)
	r.answer(q, answers...)
	if got := statuses(b.completed(verbs.Sent)); !slices.Equal(got, []verbs.Status{verbs.RemoteOperationError}) {
		t.Errorf("a message that was too long gave %v", got)
	}

	sends, _ = exchange(t, "loss-retry-exhausted")
	r, b, _ = requesterFor(sends, verbs.MTU1024, 0)
	r.run(time.Minute)
	if got := statuses(b.completed(verbs.Sent)); len(r.wire) != len(sends) || got[0] != verbs.RetryExceeded {
		t.Errorf("a silent peer gave %v after %d packets; Linux sent %d", got, len(r.wire), len(sends))
	}
}
