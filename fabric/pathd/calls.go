package pathd

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// noAnswer is the status of a call that timed out. Nobody sends it.
const noAnswer samad.Status = 0xffff

// answered takes the response to a request, which is valid until it returns.
type answered func(now time.Time, m pathmad.Message)

// call is a request that awaits its response. It is never repeated: a new try is a
// new call, since the kernel refuses a transaction ID that it is still waiting on.
type call struct {
	tid       uint32 // the kernel replaces the other half
	to        verbs.LID
	method    mad.Method
	attribute mad.Attribute
	done      answered
	timer     timer.Timer[*call]
}

// calls matches responses to requests. Its users bound it.
type calls struct {
	lastTID uint32
	pending map[uint32]*call
	timers  timer.Heap[*call]
}

func newCalls(seed uint64) calls { return calls{lastTID: uint32(seed), pending: map[uint32]*call{}} }

// start gives m its transaction ID. Unless the call is cancelled, done runs once.
func (cs *calls) start(m *samad.Message, to verbs.LID, deadline time.Time, done answered) *call {
	cs.lastTID++
	m.TID = uint64(cs.lastTID)
	c := &call{tid: cs.lastTID, to: to, method: m.Method, attribute: m.Attribute, done: done}
	c.timer.Owner = c
	cs.pending[c.tid] = c
	cs.timers.Set(&c.timer, deadline)
	return c
}

// find returns the call that a response is for, or nil.
func (cs *calls) find(from verbs.LID, h mad.Header) *call {
	c := cs.pending[uint32(h.TID)]
	if c == nil || c.to != from || h.Method != c.method.Response() || h.Attribute != c.attribute {
		return nil
	}
	return c
}

func (cs *calls) cancel(c *call) {
	if c != nil {
		delete(cs.pending, c.tid)
		cs.timers.Stop(&c.timer)
	}
}

func (cs *calls) finish(now time.Time, c *call, m pathmad.Message) {
	cs.cancel(c)
	c.done(now, m)
}

func (cs *calls) tick(now time.Time) {
	for c, ok := cs.timers.Expired(now); ok; c, ok = cs.timers.Expired(now) {
		cs.finish(now, c, failure(noAnswer))
	}
}

func failure(status samad.Status) pathmad.Message {
	return pathmad.Message{Message: samad.Message{Status: status}}
}

func due(now, deadline time.Time) bool { return !deadline.IsZero() && !now.Before(deadline) }

// outbox holds MADs to send. One that finds no room counts as lost on the way.
type outbox struct{ ring.Ring[sa.Outgoing] }

const maxOutbox = 4096

func (o *outbox) send(to verbs.Path, m mad.MAD) {
	if o.Len() < maxOutbox {
		o.Push(sa.Outgoing{To: to, MAD: m})
	}
}
