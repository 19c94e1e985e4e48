package sa

import (
	"container/list"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

// A request is sent four times, and waits 250 ms, 500 ms, 1 s and 1 s.
const (
	tries     = 1 << tryBits
	tryBits   = 2
	firstWait = 250 * time.Millisecond
	maxWait   = time.Second

	// ResponseWindow is the longest that an answer is of use after its request was sent.
	ResponseWindow = 3 * time.Second
)

// The most that passes before a request that failed is made anew.
const (
	maxAfterSilence = 2 * time.Second
	maxAfterRefusal = 8 * time.Second
)

// maxInFlight is how many requests of a queue the SA has at once.
const maxInFlight = 16

// request is one question to the SA. Unless it is cancelled, it ends in one call of
// answered or of silent.
type request struct {
	message samad.Message
	// fits reports whether the data of a successful answer is whole, and answers this question.
	fits     func(data []byte) bool
	answered func(now time.Time, status samad.Status, data []byte)
	silent   func(now time.Time)

	queue  *queue
	queued *list.Element
	id     uint32
	sent   uint32
	timer  alarm
}

// takes reports whether a method answers r. With SR-IOV on, mlx4 answers a Delete itself, with GetResp.
func (r *request) takes(method mad.Method) bool {
	return method == r.message.Method.Response() || r.message.Method == mad.MethodDelete && method == mad.MethodGet.Response()
}

// queue holds requests back, so that one host cannot flood the SA.
type queue struct {
	active  int
	waiting list.List
}

func (l *queue) next() *request {
	r := l.waiting.Remove(l.waiting.Front()).(*request)
	r.queued = nil
	return r
}

func (c *Client) ask(now time.Time, l *queue, r *request) *request {
	r.queue, r.queued = l, l.waiting.PushBack(r)
	c.advance(now, l)
	return r
}

func (c *Client) advance(now time.Time, l *queue) {
	for l.active < maxInFlight && l.waiting.Len() > 0 {
		c.launch(now, l.next())
	}
}

func (c *Client) launch(now time.Time, r *request) {
	c.serial++
	r.id = c.serial << tryBits
	r.timer.Owner = func(now time.Time) { c.try(now, r) }
	r.queue.active++
	c.inFlight[r.id] = r
	c.try(now, r)
}

// try gives each sending a TID of its own, because the kernel refuses one that still
// awaits its answer. The kernel also keeps the top half of a TID for itself.
func (c *Client) try(now time.Time, r *request) {
	if r.sent == tries {
		c.cancel(now, r)
		c.status.Timeouts++
		c.status.Silent = true
		c.emit(Event{Kind: Unanswered})
		r.silent(now)
		return
	}
	r.message.TID = uint64(r.id | r.sent)
	c.send(r.message)
	c.timers.Set(&r.timer, now.Add(min(firstWait<<r.sent, maxWait)))
	r.sent++
}

func (c *Client) answered(now time.Time, m samad.Message) error {
	r := c.inFlight[uint32(m.TID)&^(tries-1)]
	switch {
	case r == nil || !r.takes(m.Method) || m.Attribute != r.message.Attribute:
		return ErrStray
	case m.Status&samad.Busy != 0:
		return nil // the timer asks again
	case m.Status == samad.BadAttribute:
		// Every SA has the attributes that we use. Linux gives this answer to any Get or Set
		// that no program takes, and so on the host of an SM that has stopped. It is silence.
		return nil
	case m.Status == samad.OK && !r.fits(m.Data):
		return ErrMalformed
	}
	wasSilent := c.status.Silent
	c.status.Silent = false
	c.cancel(now, r)
	r.answered(now, m.Status, m.Data)
	if wasSilent { // it may be another SM that speaks
		c.checkLinks(now)
	}
	return nil
}

// cancel ends r without a word, and lets the next request go.
func (c *Client) cancel(now time.Time, r *request) {
	if r != nil {
		c.withdraw(r)
		c.advance(now, r.queue)
	}
}

// withdraw does nothing to a request that has ended.
func (c *Client) withdraw(r *request) {
	switch {
	case r.queued != nil:
		r.queue.waiting.Remove(r.queued)
		r.queued = nil
	case c.inFlight[r.id] == r:
		delete(c.inFlight, r.id)
		c.timers.Stop(&r.timer)
		r.queue.active--
	}
}

// abandonRequests withdraws them all, so that no answer from before a change is believed.
func (c *Client) abandonRequests() {
	for _, l := range []*queue{&c.pathQueue, &c.groupQueue} {
		for l.waiting.Len() > 0 {
			l.next()
		}
	}
	for _, r := range c.inFlight {
		c.withdraw(r)
	}
}

// tell makes a request whose outcome changes nothing.
func (c *Client) tell(now time.Time, m samad.Message, ended func()) *request {
	return c.ask(now, &c.groupQueue, &request{
		message:  m,
		fits:     func([]byte) bool { return true },
		answered: func(time.Time, samad.Status, []byte) { ended() },
		silent:   func(time.Time) { ended() },
	})
}
