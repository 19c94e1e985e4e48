package pathd

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// A change is published once nothing more has changed for quiet, or maxDelay after it began.
	quiet    = 200 * time.Millisecond
	maxDelay = time.Second

	// maxNamed is how many LIDs a host is told of one by one. For more, it gets one wildcard.
	maxNamed = 4

	reportWindow = 256
	reportWait   = 250 * time.Millisecond
	reportTries  = 8

	lease = 3*renewPeriod + 10*time.Second
)

// notifier gathers changes, and sends each subscriber a bounded number of notices for them.
type notifier struct {
	stale       staleness
	first, last time.Time // of the changes that are not yet published

	toReport  ring.Ring[*port]
	reporting int
}

// staleness is a set of paths: those to a few LIDs, or all.
type staleness struct {
	all  bool
	lids []verbs.LID
}

func (s *staleness) empty() bool { return !s.all && len(s.lids) == 0 }

func (s *staleness) add(more staleness) {
	for _, lid := range more.lids {
		if !slices.Contains(s.lids, lid) {
			s.lids = append(s.lids, lid)
		}
	}
	if s.all || more.all || len(s.lids) > maxNamed {
		*s = staleness{all: true}
	}
}

// take removes as much as one notice can say.
func (s *staleness) take() (part staleness, u samad.UnPath) {
	if s.all {
		*s = staleness{}
		return staleness{all: true}, samad.UnPath{}
	}
	lid := s.lids[0]
	s.lids = s.lids[1:]
	return staleness{lids: []verbs.LID{lid}}, samad.UnPath{DLID: lid, Mask: samad.UnPathDLID}
}

type subscription struct {
	// token is new whenever the subscriber may have missed a notice.
	token   uint32
	back    verbs.Path // but for its LID, which is the port's
	expires time.Time
	owed    staleness
	tries   int
}

func (s *Server) subscribe(now time.Time, p *port, back verbs.Path) {
	if p.subscription == nil {
		p.subscription = &subscription{token: max(1, uint32(s.cfg.Rand.Uint64()))}
		s.stats.Subscribers++
	}
	p.subscription.back, p.subscription.expires = back, now.Add(lease)
}

func (s *Server) unsubscribe(p *port) {
	if p.subscription != nil {
		p.subscription = nil
		s.stats.Subscribers--
	}
}

// noteChange records that the paths from p, and those to its LID, are stale.
func (s *Server) noteChange(now time.Time, p *port, lid verbs.LID) {
	p.changed = true
	s.stale.add(staleness{lids: []verbs.LID{lid}})
	s.first, s.last = timer.Earliest(s.first, now), now
}

func (s *Server) publishDeadline() time.Time {
	switch {
	case s.first.IsZero():
		return time.Time{}
	case s.looking:
		return s.first.Add(maxDelay)
	default:
		return timer.Earliest(s.last.Add(quiet), s.first.Add(maxDelay))
	}
}

// publish tells every subscriber, since any may hold a path that it got from the SA itself.
func (s *Server) publish(now time.Time) {
	s.stats.Changes++
	s.purge()
	for _, p := range s.ports {
		if p.subscription != nil {
			p.subscription.owed.add(s.stale)
			p.subscription.owed.add(staleness{all: p.changed})
			s.enqueue(p)
		}
		p.changed = false
	}
	s.stale, s.first = staleness{}, time.Time{}
	s.reportNext(now)
}

func (p *port) awaitsNotice() bool {
	return p.lid != 0 && p.subscription != nil && !p.subscription.owed.empty()
}

func (s *Server) enqueue(p *port) {
	if !p.reporting && p.awaitsNotice() {
		p.reporting = true
		s.toReport.Push(p)
	}
}

func (s *Server) reportNext(now time.Time) {
	for s.reporting < reportWindow && s.toReport.Len() > 0 {
		p := s.toReport.Pop()
		p.reporting = p.awaitsNotice()
		if p.reporting {
			s.report(now, p, p.subscription)
		}
	}
}

// report sends one notice. A subscriber that answers none loses its subscription,
// and learns of that from the next token that it sees.
func (s *Server) report(now time.Time, p *port, sub *subscription) {
	part, unpath := sub.owed.take()
	notice := unpath.Notice()
	notice.IssuerLID, notice.IssuerGID = s.self.LID, s.self.GID
	m := pathmad.Message{Message: samad.Request(mad.MethodReport, 0, notice)}
	s.reporting++
	s.stats.Reports++
	s.calls.start(&m.Message, p.lid, now.Add(reportWait), func(now time.Time, answer pathmad.Message) {
		s.reporting--
		p.reporting = false
		sub.tries++
		switch {
		case answer.Status == samad.OK:
			sub.tries = 0
		case sub.tries < reportTries:
			sub.owed.add(part)
		case p.subscription == sub:
			s.unsubscribe(p)
		}
		s.enqueue(p)
		s.reportNext(now)
	})
	sub.back.DLID = p.lid
	s.out.send(sub.back, m.MAD())
}
