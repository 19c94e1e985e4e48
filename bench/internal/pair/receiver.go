package pair

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// recvFlow is a stream of messages, on one QP after another.
type recvFlow struct {
	qp   verbs.RC
	next uint64 // sequence number
	// successor is the sender's new QP, which waits until ours has Closed.
	successor *endpoint
	granting
}

// receiver is the server's half of one trial. Its clock starts with the first message.
//
// In a stall it goes on turning the device, which therefore answers, but acts on
// nothing. As in the daemon, a request for a new QP waits too.
type receiver struct {
	*end
	report
	pattern pattern
	flows   []recvFlow

	held    []verbs.Completion
	backlog int   // the messages among them
	due     []int // the flows that may be due a grant

	start     time.Time
	stalled   bool
	switchAt  time.Time // when the next stall begins, or this one ends
	finishing bool
	timeline  timeline
	meter     meter
}

func newReceiver(c Config, l *link, t params) (*receiver, error) {
	if err := checkMemory(t); err != nil {
		return nil, err
	}
	e, err := openEnd(c, l, t, t, 0)
	if err != nil {
		return nil, err
	}
	return &receiver{
		end: e, report: report{Shares: make([]share, t.Flows)},
		pattern: newPattern(make([]byte, patternLen)), flows: make([]recvFlow, t.Flows),
	}, nil
}

// checkMemory keeps a client from taking more than half of what this host has to spare.
func checkMemory(t params) error {
	spare, err := testbed.AvailableMemory()
	if err != nil || t.memory() <= spare/2 {
		return err
	}
	cure := "-r or -s"
	if t.credits() {
		cure = "--srq-memory"
	}
	return fmt.Errorf("the buffers may take %s, more than half of the %s that is available: lower %s",
		units.BytesSize(float64(t.memory())), units.BytesSize(float64(spare)), cure)
}

// run receives until the sender has finished and every QP has Closed.
func (r *receiver) run(ctx context.Context) (*report, error) {
	for !r.finishing || len(r.flowOf) > 0 {
		now, completions, err := r.turn(ctx, timer.Earliest(r.switchAt, r.timeline.due))
		if err != nil {
			return nil, err
		}
		r.hold(completions, now)
		if !r.start.IsZero() {
			r.keepTime(now)
		}
		if !r.stalled {
			if err := r.catchUp(now); err != nil {
				return nil, err
			}
		}
	}
	r.Counts = r.counts()
	if !r.start.IsZero() {
		r.sample(time.Now())
	}
	r.Timeline = r.timeline.samples
	if r.credits() {
		r.Memory = &r.meter.memoryUse
	}
	return &r.report, nil
}

func (r *receiver) hold(completions []verbs.Completion, now time.Time) {
	r.held = append(r.held, completions...)
	for _, c := range completions {
		if _, ours := r.flowOf[c.QPN]; ours && c.Kind == verbs.Received && c.Status == verbs.Success {
			r.backlog++
		}
	}
	r.PeakBacklog = max(r.PeakBacklog, r.backlog)
	r.timeline.backlog = max(r.timeline.backlog, r.backlog)
	if r.start.IsZero() && r.backlog > 0 {
		r.start = now
		if r.Stall > 0 {
			r.switchAt = now.Add(r.StallGap.Duration())
		}
	}
}

// keepTime takes samples, and begins and ends stalls.
func (r *receiver) keepTime(now time.Time) {
	if !now.Before(r.timeline.due) {
		r.sample(now)
	}
	switch {
	case r.finishing || r.over(now.Sub(r.start)):
		r.stalled, r.switchAt = false, time.Time{}
	case r.switchAt.IsZero() || now.Before(r.switchAt):
	case r.stalled:
		r.stalled, r.switchAt = false, now.Add(r.StallGap.Duration())
	default:
		r.stalled, r.switchAt = true, now.Add(r.Stall.Duration())
	}
}

func (r *receiver) sample(now time.Time) {
	stats := r.buffers.Stats()
	r.timeline.add(now, record.Sample{
		Seconds: now.Sub(r.start).Seconds(), Posted: stats.Posted - r.backlog,
		MemoryBytes: stats.MemoryBytes, RNRNaks: r.counters().RNRNaksSent,
	})
}

func (r *receiver) catchUp(now time.Time) error {
	for _, c := range r.held {
		if err := r.complete(c, now); err != nil {
			return err
		}
	}
	r.held, r.backlog = r.held[:0], 0
	for len(r.link.inbox) > 0 {
		if err := r.handle(<-r.link.inbox); err != nil {
			return err
		}
	}
	err := cmp.Or(r.grant(now), r.tend(now))
	if !r.start.IsZero() {
		r.meter.add(now.Sub(r.start), r.buffers.Stats())
	}
	return err
}

func (r *receiver) complete(c verbs.Completion, now time.Time) error {
	handled := r.buffers.Handle(now, c)
	i, ours := r.flowOf[c.QPN]
	switch {
	case handled:
	case c.Kind == verbs.Received:
		slot, message := r.buffers.Take(c)
		defer r.buffers.Release(now, slot)
		if c.Status == verbs.Success {
			return r.receive(c.QPN, message, now)
		}
	case c.Kind == verbs.Sent && ours:
		r.granted(now, i, c.Status)
	case c.Kind == verbs.Closed && ours:
		delete(r.flowOf, c.QPN)
		if g := r.flows[i].grantor; g != nil {
			g.Close()
		}
		theirs := r.flows[i].successor
		if r.flows[i] = (recvFlow{}); theirs != nil && !r.finishing {
			return r.accept(*theirs)
		}
	}
	return nil // the sender learns of a failed QP by itself
}

func (r *receiver) receive(qpn verbs.QPN, message []byte, now time.Time) error {
	i, ours := r.flowOf[qpn]
	if ours && r.credits() {
		data, err := r.flows[i].grantor.Received(now, message)
		if err != nil {
			return r.link.violation(err.Error())
		}
		r.considerGrant(i)
		if !data {
			return nil
		}
	}
	if !ours || !r.pattern.matches(message, r.flows[i].next, r.Message) {
		return fmt.Errorf("QP %v delivered a message that is damaged or out of order: suspect the link, a card or its driver", qpn)
	}
	r.deliver(i, now.Sub(r.start))
	return nil
}

func (r *receiver) deliver(flow int, elapsed time.Duration) {
	r.flows[flow].next++
	r.Messages++
	if !r.over(elapsed) {
		s := &r.Shares[flow]
		s.Bytes, s.Time = s.Bytes+int64(r.Message), elapsed
	}
}

func (r *receiver) handle(m message) error {
	switch {
	case r.finishing:
		return r.link.outOfTurn()
	case m.Finish:
		r.finishing = true
		for _, f := range r.flows {
			if f.qp != nil {
				f.qp.Close()
			}
		}
		return nil
	case m.QP == nil || m.QP.Flow >= len(r.flows) || r.flows[m.QP.Flow].successor != nil:
		return r.link.outOfTurn()
	}
	if f := &r.flows[m.QP.Flow]; f.qp != nil {
		f.successor = m.QP
		f.qp.Close()
		return nil
	}
	return r.accept(*m.QP)
}

func (r *receiver) accept(theirs endpoint) error {
	qp, ours, err := r.create(theirs.Flow, credit.GrantDepth)
	if err != nil {
		return err
	}
	if err := r.connect(qp, ours, theirs); err != nil {
		return err
	}
	r.flows[theirs.Flow] = recvFlow{qp: qp, next: uint64(theirs.PSN)}
	if r.credits() {
		now := time.Now()
		r.flows[theirs.Flow].grantor = r.queue.Grant(now, srq.Peer(theirs.Flow))
		r.device.Flush(now) // a card has the first credits' buffers only then
	}
	r.link.send(message{QP: &ours})
	return nil
}
