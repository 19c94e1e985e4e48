package pair

import (
	"context"
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

// recvFlow is a stream of messages, on one QP after another.
type recvFlow struct {
	qp   verbs.RC
	next uint64 // sequence number
	// successor is the sender's new QP, which waits until ours has Closed.
	successor *endpoint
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
	backlog int // the messages among them

	start     time.Time
	stalled   bool
	switchAt  time.Time // when the next stall begins, or this one ends
	finishing bool
	timeline  timeline
}

func newReceiver(c Config, l *link, t params) (*receiver, error) {
	if err := checkMemory(t); err != nil {
		return nil, err
	}
	e, err := openEnd(c, l, t, t.SRQSize, int(t.memory()))
	if err != nil {
		return nil, err
	}
	r := &receiver{
		end: e, report: report{Shares: make([]share, t.Flows)},
		pattern: newPattern(make([]byte, patternLen)), flows: make([]recvFlow, t.Flows),
	}
	for id := range uint64(t.SRQSize) {
		if err := r.srq.PostRecv(id, r.buffer(id)); err != nil {
			e.close()
			return nil, fmt.Errorf("post a receive: %w", err)
		}
	}
	return r, nil
}

// checkMemory keeps a client from taking more than half of what this host has to spare.
func checkMemory(t params) error {
	spare, err := testbed.AvailableMemory()
	if err == nil && t.memory() > spare/2 {
		return fmt.Errorf("%d buffers of %d bytes take %s, more than half of the %s that is available: lower -r or -s",
			t.SRQSize, t.Message, units.BytesSize(float64(t.memory())), units.BytesSize(float64(spare)))
	}
	return err
}

func (r *receiver) buffer(id uint64) verbs.Buffer {
	from := int(id) * r.slot()
	return r.region.Slice(from, from+r.Message)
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
	return &r.report, nil
}

func (r *receiver) hold(completions []verbs.Completion, now time.Time) {
	r.held = append(r.held, completions...)
	for _, c := range completions {
		if c.Kind == verbs.Received && c.Status == verbs.Success {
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
	r.timeline.add(now, record.Sample{
		Seconds: now.Sub(r.start).Seconds(), Posted: r.SRQSize - r.backlog,
		MemoryBytes: r.memory(), RNRNaks: r.counters().RNRNaksSent,
	})
}

func (r *receiver) catchUp(now time.Time) error {
	for _, c := range r.held {
		if err := r.complete(c, now.Sub(r.start)); err != nil {
			return err
		}
	}
	r.held, r.backlog = r.held[:0], 0
	for len(r.link.inbox) > 0 {
		if err := r.handle(<-r.link.inbox); err != nil {
			return err
		}
	}
	return nil
}

func (r *receiver) complete(c verbs.Completion, elapsed time.Duration) error {
	i, ours := r.flowOf[c.QPN]
	switch {
	case c.Kind == verbs.Received:
		b := r.buffer(c.ID)
		if c.Status == verbs.Success {
			if !ours || !r.pattern.matches(b.Data[:c.Len], r.flows[i].next, r.Message) {
				return fmt.Errorf("QP %v delivered a message that is damaged or out of order: suspect the link, a card or its driver", c.QPN)
			}
			r.deliver(i, elapsed)
		}
		return r.srq.PostRecv(c.ID, b)
	case c.Kind == verbs.Closed && ours:
		delete(r.flowOf, c.QPN)
		theirs := r.flows[i].successor
		if r.flows[i] = (recvFlow{}); theirs != nil && !r.finishing {
			return r.accept(*theirs)
		}
	}
	return nil // the sender learns of a failed QP by itself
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
	qp, ours, err := r.create(theirs.Flow, 1)
	if err != nil {
		return err
	}
	if err := r.connect(qp, ours, theirs); err != nil {
		return err
	}
	r.flows[theirs.Flow] = recvFlow{qp: qp, next: uint64(theirs.PSN)}
	r.link.send(message{QP: &ours})
	return nil
}
