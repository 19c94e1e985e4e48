package sa

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

// An SA that refuses a trap will hardly change its mind.
const maxAfterRefusedTrap = 5 * time.Minute

// subscriptions are renewed after every join of a broadcast group. So they are never
// older than that membership, and a check of it vouches for them too.
type subscriptions []*subscription

type subscription struct {
	client   *Client
	trap     samad.Trap
	granted  bool
	failures int
	request  *request
	retry    alarm
}

func newSubscriptions(c *Client) (all subscriptions) {
	for trap := samad.TrapInService; c.cfg.Notices && trap <= samad.TrapUnPath; trap++ {
		s := &subscription{client: c, trap: trap}
		s.retry.Owner = s.subscribe
		all = append(all, s)
	}
	return all
}

// complete leaves UnPath aside, which few SAs know, unless that is all there is.
func (all subscriptions) complete() bool {
	if len(all) == 1 {
		return all[0].granted
	}
	return len(all) > 0 && !slices.ContainsFunc(all, func(s *subscription) bool { return !s.granted && s.trap != samad.TrapUnPath })
}

// reset leaves it to the caller to advance the queue.
func (all subscriptions) reset() {
	for _, s := range all {
		if s.request != nil {
			s.client.withdraw(s.request)
		}
		s.client.timers.Stop(&s.retry)
		s.granted, s.failures, s.request = false, 0, nil
	}
}

func (all subscriptions) renew(now time.Time) {
	all.reset()
	for _, s := range all {
		s.subscribe(now)
	}
}

func (all subscriptions) end(now time.Time) {
	for _, s := range all {
		if s.granted || s.request != nil {
			s.client.tell(now, samad.Request(mad.MethodSet, 0, samad.Subscription(s.trap, false)), func() {})
		}
	}
	all.reset()
}

func (s *subscription) subscribe(now time.Time) {
	c := s.client
	failed := func(now time.Time, maxBackOff time.Duration) {
		s.request = nil
		s.failures++
		c.timers.Set(&s.retry, now.Add(c.backOff(s.failures, maxBackOff)))
	}
	s.request = c.ask(now, &c.groupQueue, &request{
		message: samad.Request(mad.MethodSet, 0, samad.Subscription(s.trap, true)),
		fits: func(data []byte) bool {
			r, err := samad.ParseInform(data)
			return err == nil && r.Trap == s.trap
		},
		answered: func(now time.Time, status samad.Status, data []byte) {
			// A refusal may also be a success whose Subscribe is clear.
			if r, _ := samad.ParseInform(data); status != samad.OK || !r.Subscribe {
				failed(now, maxAfterRefusedTrap)
				return
			}
			s.request, s.granted = nil, true
		},
		silent: func(now time.Time) { failed(now, maxAfterSilence) },
	})
}
