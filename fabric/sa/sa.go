// Package sa is an InfiniBand port's client of the subnet administrator (SA). It
// caches paths, keeps multicast groups joined, and starts afresh when the subnet
// changes. docs/internals/subnet.md describes its checks and notices.
//
// A [Client] does no I/O. Its one owner feeds it with SetPort, Receive and Tick, and
// after any call, on it or on a [Link], drains NextMAD and NextEvent. An owner of
// links also tries BeginListing.
package sa

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/rmpp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// Errors of [Client.Receive], for the caller to count.
var (
	ErrMalformed = errors.New("malformed SA MAD")
	ErrStray     = errors.New("SA MAD answers no request, or is not from the subnet manager")
)

// Errors of [Client.Path] and [Link.Group], possibly wrapped.
var (
	// ErrPending means that the SA is being asked. A PathChanged or GroupChanged event follows.
	ErrPending = errors.New("waiting for the subnet administrator")
	ErrSilent  = errors.New("the subnet administrator does not answer")
	ErrNoPath  = errors.New("no path")
	ErrNoGroup = errors.New("no such multicast group")
	ErrLimit   = errors.New("too many paths or groups")
)

// Config describes a [Client].
type Config struct {
	// Rand supplies transaction IDs, and the jitter that keeps hosts out of step.
	Rand rand.Source
	// Notices says that the port's Reports come to this client, which then subscribes.
	Notices bool
	// RefreshPeriod is the age at which a path in use is asked for again. 0 means 30 s.
	RefreshPeriod time.Duration

	// checkPeriod is how often the SA is asked whether it still has us in a broadcast
	// group. Other groups are checked a third as often. 0 means 10 s.
	checkPeriod time.Duration
	// maxPaths bounds the cache. 0 means 32,768.
	maxPaths int
}

// Outgoing is a MAD for QP 1 at the far end of a path, with [verbs.GSIQKey].
type Outgoing struct {
	To  verbs.Path
	MAD mad.MAD
}

// Status is a client's present state and its counts so far.
type Status struct {
	// Silent says that a request has gone unanswered, and nothing was heard since.
	Silent bool
	// Subscribed says that the SA reports the ports and groups that come and go. With a [Source], only UnPath is asked for.
	Subscribed bool
	// Paths counts the cache's entries, and Groups the groups that are joined.
	Paths, Groups int

	PathQueries     uint64 // to the SA, without repeats
	Timeouts        uint64 // requests that were given up
	Notices         uint64
	Reregistrations uint64
}

const maxOutgoing = 1024

type alarm = timer.Timer[func(now time.Time)]

// Client is the SA client of one port.
type Client struct {
	cfg     Config
	rand    *rand.Rand
	port    verbs.PortState
	started bool
	status  Status

	timers timer.Heap[func(now time.Time)]
	outbox ring.Ring[Outgoing]
	events ring.Ring[Event]

	// Paths have a queue of their own, so that a burst of them cannot hold up a join.
	pathQueue, groupQueue queue
	inFlight              map[uint32]*request
	serial                uint32
	tables                *rmpp.Endpoint[struct{}]

	paths         cache
	source        Source
	links         []*Link
	leaving       map[membership]*leave
	kernel        kernel
	subscriptions subscriptions
}

// New returns a client whose port is down until SetPort.
func New(cfg Config) *Client {
	cfg.checkPeriod = cmp.Or(cfg.checkPeriod, 10*time.Second)
	cfg.RefreshPeriod = cmp.Or(cfg.RefreshPeriod, 30*time.Second)
	cfg.maxPaths = cmp.Or(cfg.maxPaths, 1<<15)
	c := &Client{cfg: cfg, rand: rand.New(cfg.Rand), inFlight: map[uint32]*request{}, leaving: map[membership]*leave{}}
	c.tables = newTables()
	c.kernel.timer.Owner = func(time.Time) { c.listKernel() }
	c.serial = c.rand.Uint32()
	c.paths.client, c.paths.entries = c, map[PathKey]*entry{}
	c.subscriptions = newSubscriptions(c)
	return c
}

// Receive handles one MAD of the SA's class, and keeps no reference to it.
// An error is [ErrMalformed] or [ErrStray].
func (c *Client) Receive(now time.Time, from verbs.Source, payload []byte) error {
	m, err := samad.Parse(payload)
	switch {
	case errors.Is(err, samad.ErrClass):
		return ErrStray
	case err != nil:
		return ErrMalformed
	case !c.managed() || from.LID != c.port.SMLID:
		return ErrStray
	case m.Method == mad.MethodGetTable.Response() && rmpp.Active(payload):
		return c.receiveSegment(now, m, payload)
	case m.Method.IsResponse():
		return c.answered(now, m)
	case m.Method == mad.MethodReport && m.Attribute == samad.AttrNotice:
		return c.reported(now, m)
	default:
		return ErrStray
	}
}

// Tick runs the timers that are due.
func (c *Client) Tick(now time.Time) {
	for run, ok := c.timers.Expired(now); ok; run, ok = c.timers.Expired(now) {
		run(now)
	}
	c.tables.Tick(now)
	c.sendAcks()
}

// Deadline returns when Tick next has work, or the zero time for never.
func (c *Client) Deadline() time.Time {
	return timer.Earliest(c.timers.Deadline(), c.tables.Deadline())
}

// NextMAD takes the oldest MAD that waits to be sent. One that cannot be sent may
// be dropped, as the client itself does when 1024 wait: retries make up for it.
func (c *Client) NextMAD() (Outgoing, bool) { return c.outbox.TryPop() }

// Status describes the client.
func (c *Client) Status() Status {
	s := c.status
	s.Subscribed, s.Paths = c.subscriptions.complete(), len(c.paths.entries)
	for _, l := range c.links {
		for _, g := range l.groups {
			if g.joined {
				s.Groups++
			}
		}
	}
	return s
}

// Close closes the links and ends the subscriptions. The port may stay in its groups
// unless the client is fed and drained until [Client.Leaving] is 0.
func (c *Client) Close(now time.Time) {
	for len(c.links) > 0 {
		c.links[0].Close(now)
	}
	c.subscriptions.end(now)
}

func (c *Client) send(m samad.Message) { c.sendMAD(m.MAD()) }

func (c *Client) sendMAD(m mad.MAD) {
	if c.outbox.Len() < maxOutgoing {
		c.outbox.Push(Outgoing{c.pathToSA(), m})
	}
}

// jitter shortens d by up to a quarter.
func (c *Client) jitter(d time.Duration) time.Duration {
	return d - time.Duration(c.rand.Int64N(int64(d/4)+1))
}

// backOff returns the wait after so many failures in a row.
func (c *Client) backOff(failures int, maxBackOff time.Duration) time.Duration {
	return c.jitter(min(firstWait<<min(failures-1, 16), maxBackOff))
}

// absenceLife returns for how long to believe that a port or a group does not exist:
// longer if the SA will raise the trap when it appears.
func (c *Client) absenceLife(failures int, appears samad.Trap) time.Duration {
	if slices.ContainsFunc(c.subscriptions, func(s *subscription) bool { return s.trap == appears && s.granted }) {
		return c.backOff(failures, maxAfterRefusal)
	}
	return c.backOff(failures, time.Second)
}
