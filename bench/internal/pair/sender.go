package pair

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// maxLatencies bounds the sample, and leaves 65 beyond its 99.9th percentile.
	maxLatencies = 1 << 16
	// drainTime, and one RNR wait, is how long sends may take to complete once the load is over.
	drainTime = time.Second
)

type phase uint8

const (
	settingUp phase = iota
	loading
	draining
	closing
)

type qpState uint8

const (
	offered qpState = iota // the receiver has yet to answer
	connected
	closed
)

// sendFlow is a stream of messages, on one QP after another.
type sendFlow struct {
	qp     verbs.RC
	ours   endpoint
	state  qpState
	lostAt time.Time // of the QP before

	next  uint64 // sequence number
	begun int
	// readyAt has the messages that wait or are in flight, so that a wait for a credit counts as latency.
	readyAt  ring.Ring[time.Time]
	inFlight int // the first of them
	spending
}

// sendStats is the sender's account of a trial.
type sendStats struct {
	posted, acked, failed  int64
	rnrErrors, retryErrors int
	otherError             verbs.Status
	starved                int // QPs given up for want of a grant
	reconnects             int
	reconnecting           time.Duration
	took                   time.Duration // from the first post to the last acknowledgement
	latencies              []time.Duration
	counts                 counts
	// stuck says that the trial was cut short, because nothing was acknowledged any more.
	stuck bool
}

// sender is the client's half of one trial.
type sender struct {
	*end
	sendStats
	pattern pattern
	key     uint32 // of its memory
	flows   []sendFlow
	phase   phase

	offers   int // that wait for an answer
	pending  int // sends that wait for their completion
	ackedAt  time.Time
	reviewAt time.Time // of the credits
}

func newSender(c Config, l *link, t params) (*sender, error) {
	e, err := openEnd(c, l, t, t.forGrants(), patternLen)
	if err != nil {
		return nil, err
	}
	region, err := e.device.Alloc(patternLen)
	if err != nil {
		e.close()
		return nil, err
	}
	s := &sender{end: e, pattern: newPattern(region.Buffer().Data), key: region.Buffer().Key, flows: make([]sendFlow, t.Flows)}
	for i := range s.flows {
		if s.flows[i].qp, s.flows[i].ours, err = s.create(i, t.SendDepth); err != nil {
			e.close()
			return nil, err
		}
	}
	return s, nil
}

// setUp connects every flow.
func (s *sender) setUp(ctx context.Context) error {
	for i := range s.flows {
		s.offer(&s.flows[i])
	}
	return s.until(ctx, time.Time{}, func(time.Time) bool { return s.offers == 0 })
}

// load keeps the send queues full until the case is done, or nothing has been acknowledged for the timeout.
func (s *sender) load(ctx context.Context, timeout time.Duration) error {
	start := time.Now()
	s.phase, s.ackedAt = loading, start
	for i := range s.flows {
		if err := s.fill(&s.flows[i], start); err != nil {
			return err
		}
	}
	var stop time.Time
	if s.Iterations == 0 {
		stop = start.Add(s.Duration.Duration())
	}
	all := int64(s.Iterations) * int64(s.Flows)
	err := s.until(ctx, stop, func(now time.Time) bool {
		s.stuck = now.Sub(s.ackedAt) > timeout
		return s.stuck || s.posted == all && s.pending == 0
	})
	if s.took = s.ackedAt.Sub(start); err != nil || s.stuck {
		return err
	}
	s.phase = draining
	return s.until(ctx, time.Now().Add(drainTime+s.rnrTimer().Duration()), func(time.Time) bool { return s.pending == 0 })
}

// finish closes the QPs, and returns the receiver's report.
func (s *sender) finish(ctx context.Context) (*report, error) {
	s.phase = closing
	for i := range s.flows {
		s.flows[i].qp.Close()
	}
	if err := s.until(ctx, time.Time{}, func(time.Time) bool { return len(s.flowOf) == 0 }); err != nil {
		return nil, err
	}
	s.sendStats.counts = s.end.counts()
	s.link.send(message{Finish: true})
	for ; ; s.offers-- {
		switch m, err := s.link.receive(ctx); {
		case err != nil:
			return nil, err
		case m.Report != nil && len(m.Report.Shares) == s.Flows:
			return m.Report, nil
		case m.QP == nil || s.offers == 0:
			return nil, s.link.outOfTurn()
		}
	}
}

// until takes turns until done says so, or the deadline passes. The zero deadline is never.
func (s *sender) until(ctx context.Context, deadline time.Time, done func(now time.Time) bool) error {
	for now := time.Now(); !done(now) && (deadline.IsZero() || now.Before(deadline)); {
		var completions []verbs.Completion
		var err error
		if now, completions, err = s.turn(ctx, deadline); err != nil {
			return err
		}
		for _, c := range completions {
			if err := s.complete(c, now); err != nil {
				return err
			}
		}
		for len(s.link.inbox) > 0 {
			if err := s.answered(<-s.link.inbox); err != nil {
				return err
			}
		}
		if err := cmp.Or(s.review(now), s.tend(now)); err != nil {
			return err
		}
	}
	return nil
}

func (s *sender) offer(f *sendFlow) {
	f.state, f.next = offered, uint64(f.ours.PSN)
	s.offers++
	s.link.send(message{QP: &f.ours})
}

func (s *sender) answered(m message) error {
	if m.QP == nil || m.QP.Flow >= s.Flows || s.flows[m.QP.Flow].state != offered {
		return s.link.outOfTurn()
	}
	f := &s.flows[m.QP.Flow]
	if s.offers--; s.phase > loading {
		return nil
	}
	if err := s.connect(f.qp, f.ours, *m.QP); err != nil {
		return err
	}
	now := time.Now()
	if s.credits() {
		f.spending = spending{promise: s.queue.ExpectGrants(now), credits: credit.NewSender()}
	}
	if f.state = connected; !f.lostAt.IsZero() {
		s.reconnects++
		s.reconnecting += now.Sub(f.lostAt)
	}
	return s.fill(f, now)
}

func (s *sender) fill(f *sendFlow, now time.Time) error {
	if s.phase != loading || f.state != connected {
		return nil
	}
	for ; f.readyAt.Len() < s.SendDepth && (s.Iterations == 0 || f.begun < s.Iterations); f.begun++ {
		f.readyAt.Push(now)
	}
	for f.inFlight < min(f.readyAt.Len(), s.SendDepth-f.returns) {
		allowed := s.spend(f, now)
		if !allowed {
			break
		}
		if err := f.qp.PostSend(f.next, verbs.Buffer{Data: s.pattern.message(f.next, s.Message), Key: s.key}); err != nil {
			return fmt.Errorf("post a send: %w", err)
		}
		f.next++
		f.inFlight++
		s.posted++
		s.pending++
	}
	return nil
}

func (s *sender) sent(f *sendFlow, c verbs.Completion, now time.Time) error {
	if c.ID == returnID {
		f.returns--
	} else {
		f.inFlight--
		s.pending--
		readyAt := f.readyAt.Pop()
		if c.Status == verbs.Success {
			s.acknowledged(now.Sub(readyAt), now)
		} else if s.phase != closing {
			s.failed++
		}
	}
	if c.Status != verbs.Success {
		s.countError(c.Status)
		f.lose(now)
	}
	return s.fill(f, now)
}

func (s *sender) complete(c verbs.Completion, now time.Time) (err error) {
	handled := s.buffers.Handle(now, c)
	i, ok := s.flowOf[c.QPN]
	if handled || !ok {
		return nil
	}
	switch f := &s.flows[i]; c.Kind {
	case verbs.Sent:
		return s.sent(f, c, now)
	case verbs.Received:
		slot, message := s.buffers.Take(c)
		if c.Status == verbs.Success && s.credits() {
			err = s.takeGrant(f, now, message)
		}
		s.buffers.Release(now, slot)
	case verbs.Failed:
		f.lose(now)
	case verbs.Closed:
		if f.promise != nil {
			f.promise.Close()
			f.promise = nil
		}
		if delete(s.flowOf, c.QPN); s.phase > loading {
			return nil
		}
		if f.qp, f.ours, err = s.create(i, s.SendDepth); err == nil {
			s.offer(f)
		}
	default:
	}
	return err
}

// lose gives up a QP. Its successor is made when it has Closed.
func (f *sendFlow) lose(now time.Time) {
	if f.state == connected {
		f.state, f.lostAt = closed, now
		f.qp.Close()
	}
}

// acknowledged gives every send the same chance to be in the sample (Vitter's algorithm R).
func (s *sender) acknowledged(latency time.Duration, now time.Time) {
	s.acked++
	s.ackedAt = now
	if len(s.latencies) < maxLatencies {
		s.latencies = append(s.latencies, latency)
	} else if i := rand.Int64N(s.acked); i < maxLatencies {
		s.latencies[i] = latency
	}
}

func (s *sender) countError(status verbs.Status) {
	if s.phase == closing {
		return // our own doing
	}
	switch status {
	case verbs.Flushed:
	case verbs.RNRRetryExceeded:
		s.rnrErrors++
	case verbs.RetryExceeded:
		s.retryErrors++
	default:
		s.otherError = status
	}
}
