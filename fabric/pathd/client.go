package pathd

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/internal/rmpp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	answerWait  = 400 * time.Millisecond // within what the SA's client waits for us
	renewPeriod = 30 * time.Second

	firstPoll, lastPoll = time.Millisecond, 100 * time.Millisecond
	firstRest, lastRest = 250 * time.Millisecond, 16 * time.Second

	maxWanted = 4096
	getWindow = 16
)

var (
	errSilent  = errors.New("pathd does not answer")
	errRefused = errors.New("pathd refuses the key: give both ends the same key file, or neither")
)

// ClientConfig describes a [Client].
type ClientConfig struct {
	Server verbs.GID
	Key    Key
	// Rand supplies transaction IDs, and spreads the hosts' timers.
	Rand rand.Source
	// Notices says that Reports of [Class] reach this client. Without them it only
	// asks for single paths.
	Notices bool
}

// phase is how far a client has come with its server.
type phase uint8

const (
	resting     phase = iota // until wakeAt, if that is set
	locating                 // the SA is asked for the path to the server
	subscribing              // which also shows that the server is alive
	fetching                 // the table
	ready                    // until wakeAt, when it subscribes again
)

// Client supplies an SA client with paths and notices from a server. It takes MADs
// of [Class]. A call on either of the two may give the other MADs, events and deadlines.
type Client struct {
	cfg  ClientConfig
	sa   *sa.Client
	rand *rand.Rand

	phase  phase
	wakeAt time.Time
	poll   time.Duration
	rest   time.Duration
	err    error

	route       verbs.Path // to the server; its DLID is 0 while that is unknown
	relocatedAt time.Time  // when the route was last asked for anew
	token       uint32
	renewAt     time.Time
	wantTable   bool
	step        *call // of subscribing or fetching

	wanted map[sa.PathKey]*want
	toGet  ring.Ring[sa.PathKey]
	gets   int

	calls  calls
	out    outbox
	tables *rmpp.Endpoint[verbs.LID]
}

// want is a path that the SA's client waits for.
type want struct {
	suspect bool
	call    *call
}

// NewClient makes itself the first source of paths for a client that has not had SetPort yet.
func NewClient(client *sa.Client, cfg ClientConfig) *Client {
	const largest = pathmad.DataAt + maxTable*samad.PathLen
	c := &Client{
		cfg: cfg, sa: client, rand: rand.New(cfg.Rand),
		wanted: map[sa.PathKey]*want{},
		calls:  newCalls(cfg.Rand.Uint64()),
		tables: rmpp.New[verbs.LID](rmpp.Limits{Message: largest, Transfers: 4, Bytes: 2 * largest}),
	}
	client.UseSource(source{c})
	return c
}

// Err says why paths come from the SA for now, or is nil.
func (c *Client) Err() error { return c.err }

// source keeps the methods of [sa.Source] out of the client's own.
type source struct{ *Client }

func (s source) Ask(now time.Time, key sa.PathKey, suspect bool) bool {
	c := s.Client
	switch w := c.wanted[key]; {
	case c.err != nil || c.phase == resting || key.DLID != 0 || key.SL.Given || key.DGID == c.cfg.Server || !sameSubnet(key.DGID, c.sa.Port().GID):
		return false
	case suspect && !c.cfg.Notices:
		return false // this client may lack the key
	case w != nil:
		w.suspect = w.suspect || suspect
	case len(c.wanted) == maxWanted:
		return false
	default:
		c.wanted[key] = &want{suspect: suspect}
		c.toGet.Push(key)
		c.getNext(now)
	}
	return true
}

func (s source) Flushed(now time.Time) {
	c := s.Client
	c.recall()
	c.route, c.err, c.rest, c.wantTable = verbs.Path{}, nil, 0, true
	c.startLocating(now)
}

// Receive handles one MAD, and keeps no reference to it. An error is for counting.
func (c *Client) Receive(now time.Time, from verbs.Source, b []byte) error {
	if len(b) != mad.Len || !pathmad.Is(b) {
		return ErrMalformed
	}
	h := pathmad.Header(b)
	if c.route.DLID == 0 || from.LID != c.route.DLID {
		if h.Method == mad.MethodReport && c.phase != locating && c.cfg.Notices && now.Sub(c.relocatedAt) >= time.Second {
			c.relocate(now) // the server may have moved. Only the SA can say, and the notice will come again.
		}
		return ErrStray
	}
	if h.Method == mad.MethodReport {
		return c.receiveNotice(now, b)
	}
	call := c.calls.find(from.LID, h)
	if rmpp.Active(b) && h.Method == mad.MethodGetTable.Response() {
		// A table that is no longer wanted is acknowledged too, which frees the server of it.
		var err error
		b, err = c.tables.Receive(now, from.LID, b)
		if b == nil {
			if call != nil && err == nil {
				c.calls.timers.Set(&call.timer, now.Add(answerWait))
			}
			return err
		}
	}
	if call == nil {
		return ErrStray
	}
	m, err := pathmad.Parse(b)
	if err == nil {
		c.calls.finish(now, call, m)
	}
	return err
}

func (c *Client) receiveNotice(now time.Time, b []byte) error {
	m, err := pathmad.Parse(b)
	if err != nil {
		return err
	}
	n, err := samad.ParseNotice(m.Data)
	if err != nil || m.Attribute != samad.AttrNotice || !n.Generic || n.Trap != samad.TrapUnPath {
		return ErrMalformed
	}
	m.Method = m.Method.Response()
	c.out.send(c.route, m.MAD())

	c.recall()
	c.wantTable = c.wantTable || n.UnPath().Mask&samad.UnPathDLID == 0
	if c.phase >= fetching && c.cfg.Notices {
		c.proceed(now)
	}
	c.sa.Notify(now, n)
	return nil
}

// Tick runs the timers that are due.
func (c *Client) Tick(now time.Time) {
	c.calls.tick(now)
	c.tables.Tick(now)
	switch {
	case !due(now, c.wakeAt):
	case c.phase == locating:
		c.locate(now)
	case errors.Is(c.err, errRefused) || c.phase == ready:
		c.subscribe(now)
	default:
		c.relocate(now)
	}
}

// Deadline returns when Tick next has work, or the zero time for never.
func (c *Client) Deadline() time.Time {
	return timer.Earliest(c.wakeAt, c.calls.timers.Deadline(), c.tables.Deadline())
}

// NextMAD takes a MAD that waits to be sent to QP 1. One that cannot be sent may be dropped.
func (c *Client) NextMAD() (sa.Outgoing, bool) {
	if out, ok := c.out.TryPop(); ok {
		return out, true
	}
	for lid, m, ok := c.tables.NextMAD(); ok; lid, m, ok = c.tables.NextMAD() {
		if lid == c.route.DLID {
			return sa.Outgoing{To: c.route, MAD: m}, true
		}
	}
	return sa.Outgoing{}, false
}

// Close ends the subscription. Drain NextMAD once more after it.
func (c *Client) Close(now time.Time) {
	if c.token != 0 && c.route.DLID != 0 {
		c.call(now, c.subscription(false), func(time.Time, pathmad.Message) {})
	}
}

func (c *Client) call(now time.Time, m samad.Message, done answered) *call {
	m.SMKey = c.cfg.Key.secret
	started := c.calls.start(&m, c.route.DLID, now.Add(answerWait), done)
	c.out.send(c.route, pathmad.Message{Message: m}.MAD())
	return started
}
