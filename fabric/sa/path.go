package sa

import (
	"container/list"
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// PathKey names a path from this port.
type PathKey struct {
	DGID verbs.GID
	PKey verbs.PKey // either kind of membership
	// DLID is 0 for the SA to choose, or the LID of the router that a peer was heard through.
	DLID verbs.LID
	// SL is a wish. The SA may refuse it, or change the bits that its routing needs.
	SL verbs.Optional
}

func (k PathKey) full() PathKey {
	k.PKey = k.PKey.Full()
	return k
}

// Path is the SA's answer, with the P_Key as the port's table has it.
type Path struct {
	verbs.Path
	PacketLife verbs.Timeout
	// Supplied says that it came from the [Source].
	Supplied bool
}

const (
	// freshFor is how long an answer is too new to be called stale.
	freshFor = 100 * time.Millisecond
	// A stale path is withheld for this long. Then it is better than none.
	withholdFor = firstWait
)

var errNoPartition = fmt.Errorf("%w: the port is not in that partition", ErrNoPath)

// cache holds what is known of paths, in the order of their last use.
type cache struct {
	client  *Client
	entries map[PathKey]*entry
	byUse   list.List
	sls     []verbs.Optional // all that keys have had
}

type entry struct {
	key   PathKey
	place *list.Element

	// path is the last that was known. err is what callers get instead, if not nil.
	path     Path
	err      error
	learned  time.Time
	expires  time.Time // from then on, a use asks again
	failures int

	// While a question is open, either the source has it or the SA.
	sourceWait alarm
	request    *request
	outdated   bool // a notice has come since it was put
	withheld   alarm
}

func (e *entry) known() bool { return e.path.DLID != 0 }

func (e *entry) asking() bool { return e.request != nil || e.sourceWait.Running() }

// Path returns a path from the cache, and asks for one that is missing or old. It is
// cheap enough to call for every datagram, and only a path in use is refreshed.
// An error is [ErrPending], [ErrNoPath], [ErrSilent] or [ErrLimit].
func (c *Client) Path(now time.Time, key PathKey) (Path, error) {
	key = key.full()
	e := c.paths.entries[key]
	if e == nil {
		var err error
		if e, err = c.paths.add(now, key); err != nil {
			return Path{}, err
		}
	}
	c.paths.byUse.MoveToFront(e.place)
	if !now.Before(e.expires) && !e.asking() {
		if !e.known() {
			e.err = ErrPending
		}
		c.paths.query(now, e, false)
	}
	if e.err != nil {
		return Path{}, e.err
	}
	return e.path, nil
}

// Stale says that a path has stopped working. It is asked for again, and Path withholds
// it for up to 250 ms meanwhile. The SM may have restarted, so that is checked too.
func (c *Client) Stale(now time.Time, key PathKey) {
	c.checkLinks(now)
	e := c.paths.entries[key.full()]
	if e == nil || !e.known() || e.asking() || now.Sub(e.learned) < freshFor {
		return
	}
	if !c.status.Silent {
		e.err = ErrPending
		e.withheld.Owner = func(time.Time) { c.paths.publish(e, e.path, nil) }
		c.timers.Set(&e.withheld, now.Add(withholdFor))
	}
	c.paths.query(now, e, true)
}

func (p *cache) add(now time.Time, key PathKey) (*entry, error) {
	c := p.client
	_, member := c.pkey(key.PKey)
	switch {
	case !c.managed():
		return nil, ErrSilent
	case !member:
		return nil, errNoPartition
	case key.DGID == verbs.GID{} || key.DGID[0] == 0xff || key.DLID != 0 && !key.DLID.IsUnicast():
		return nil, ErrNoPath
	case len(p.entries) >= c.cfg.maxPaths:
		evicted := p.evict(now)
		if !evicted {
			return nil, ErrLimit
		}
	}
	e := &entry{key: key, err: ErrPending}
	e.place = p.byUse.PushFront(e)
	p.entries[key] = e
	if !slices.Contains(p.sls, key.SL) {
		p.sls = append(p.sls, key.SL)
	}
	return e, nil
}

// evict removes one of the least recently used entries that nobody waits for.
func (p *cache) evict(now time.Time) bool {
	const looks = 8
	for range looks {
		e := p.byUse.Back().Value.(*entry)
		if !pending(e.err) {
			p.remove(e)
			p.client.advance(now, &p.client.pathQueue)
			return true
		}
		p.byUse.MoveToFront(e.place)
	}
	return false
}

// remove, and so drop, leave it to the caller to advance the queue.
func (p *cache) remove(e *entry) {
	p.endQuery(e)
	p.client.timers.Stop(&e.withheld)
	p.byUse.Remove(e.place)
	delete(p.entries, e.key)
}

func (p *cache) drop(e *entry) {
	p.remove(e)
	p.client.emit(Event{Kind: PathChanged, Key: e.key})
}

func (p *cache) dropIf(stale func(*entry) bool) {
	for place := p.byUse.Front(); place != nil; {
		e := place.Value.(*entry)
		place = place.Next()
		if stale(e) {
			p.drop(e)
		}
	}
}

func (p *cache) query(now time.Time, e *entry, suspect bool) {
	c := p.client
	e.outdated = false
	if c.source != nil {
		// The timer is set first: Ask may call Path, which must find the question open.
		e.sourceWait.Owner = func(now time.Time) { p.querySA(now, e) }
		c.timers.Set(&e.sourceWait, now.Add(sourceTimeout))
		if c.source.Ask(now, e.key, suspect) || p.entries[e.key] != e {
			return
		}
	}
	p.querySA(now, e)
}

func (p *cache) querySA(now time.Time, e *entry) {
	c := p.client
	c.timers.Stop(&e.sourceWait)
	// Without a P_Key, OpenSM would choose a partition.
	mask := samad.PathDGID | samad.PathSGID | samad.PathNumPath | samad.PathPKey
	if e.key.DLID != 0 {
		mask |= samad.PathDLID
	}
	if e.key.SL.Given {
		mask |= samad.PathSL
	}
	question := samad.PathRecord{DGID: e.key.DGID, SGID: c.port.GID, DLID: e.key.DLID, NumPath: 1, PKey: e.key.PKey, SL: e.key.SL.Value}
	c.status.PathQueries++
	e.request = c.ask(now, &c.pathQueue, &request{
		message: samad.Request(mad.MethodGet, mask, question),
		fits: func(data []byte) bool {
			r, err := samad.ParsePath(data)
			return err == nil && answers(r, e.key)
		},
		answered: func(now time.Time, status samad.Status, data []byte) {
			switch status {
			case samad.OK:
				r, _ := samad.ParsePath(data)
				p.learn(now, e, r, false)
			case samad.NoResources:
				p.unanswered(now, e)
			default:
				p.refused(now, e, status)
			}
		},
		silent: func(now time.Time) { p.unanswered(now, e) },
	})
}

// answers reports whether r is a usable path for key. The SA may have put the
// subnet's own prefix in the place of a link-local one.
func answers(r samad.PathRecord, key PathKey) bool {
	return [8]byte(r.DGID[8:]) == [8]byte(key.DGID[8:]) && r.PKey.Full() == key.PKey &&
		r.DLID.IsUnicast() && r.SLID.IsUnicast() && (key.DLID == 0 || key.DLID == r.DLID) && r.MTU.Valid()
}

func (p *cache) endQuery(e *entry) {
	p.client.timers.Stop(&e.sourceWait)
	if e.request != nil {
		p.client.withdraw(e.request)
		e.request = nil
	}
}

func (p *cache) learn(now time.Time, e *entry, r samad.PathRecord, supplied bool) {
	c := p.client
	path := Path{r.Path(), min(r.PacketLife, verbs.MaxTimeout), supplied}
	path.PKey, _ = c.pkey(e.key.PKey)
	path.MTU = min(path.MTU, c.port.MTU)
	e.learned, e.failures = now, 0
	p.conclude(now, e, c.jitter(c.cfg.RefreshPeriod))
	p.publish(e, path, nil)
}

func (p *cache) refused(now time.Time, e *entry, status samad.Status) {
	e.failures++
	p.conclude(now, e, p.client.absenceLife(e.failures, samad.TrapInService))
	p.publish(e, Path{}, fmt.Errorf("%w (%v)", ErrNoPath, status))
}

// unanswered keeps a known path: switches go on forwarding without an SM.
func (p *cache) unanswered(now time.Time, e *entry) {
	e.failures++
	p.conclude(now, e, p.client.backOff(e.failures, maxWait))
	if e.known() {
		p.publish(e, e.path, nil)
	} else {
		p.publish(e, Path{}, ErrSilent)
	}
}

// conclude ends the question, whose outcome holds for life.
func (p *cache) conclude(now time.Time, e *entry, life time.Duration) {
	p.endQuery(e)
	p.client.advance(now, &p.client.pathQueue)
	if e.outdated {
		life = 0
	}
	e.expires = now.Add(life)
}

// publish sets what Path returns, and tells the owner if that is news.
func (p *cache) publish(e *entry, path Path, err error) {
	p.client.timers.Stop(&e.withheld)
	if e.err != nil || path.Path != e.path.Path || e.outdated {
		p.client.emit(Event{Kind: PathChanged, Key: e.key})
	}
	e.path, e.err = path, err
}

func pending(err error) bool { return err == ErrPending } //nolint:errorlint // never wrapped
