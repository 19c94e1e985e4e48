package sa

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

// The records that a [Source] hands over.
type (
	// PathRecord is a path as the SA encodes it.
	PathRecord = samad.PathRecord
	// Notice is news of the subnet as the SA encodes it.
	Notice = samad.Notice
)

// Source is asked for paths before the SA is. Its methods may call the client's Path
// and Port, and nothing else of it.
type Source interface {
	// Ask reports whether Supply or Decline will follow. If neither has within 500 ms,
	// the SA is asked. suspect says that the last path for key has stopped working.
	Ask(now time.Time, key PathKey, suspect bool) bool
	// Flushed says that the client has dropped all paths, and joins and subscribes anew.
	Flushed(now time.Time)
}

const sourceTimeout = 500 * time.Millisecond

// UseSource puts s before the SA, and must come before SetPort. News of ports is then
// left to s, and groups to their checks: the SM would report each port that comes or
// goes, and each of its own IPv6 groups, to each host.
func (c *Client) UseSource(s Source) {
	c.source = s
	c.subscriptions = slices.DeleteFunc(c.subscriptions, func(s *subscription) bool { return s.trap != samad.TrapUnPath })
}

// Supply gives a path from the source, which need not have been asked for. It does
// not displace another path, and a record that cannot be used counts as Decline.
func (c *Client) Supply(now time.Time, key PathKey, r PathRecord) {
	key = key.full()
	if !answers(r, key) || r.SLID != c.port.LID { // from before our LID changed
		c.Decline(now, key)
		return
	}
	e := c.paths.entries[key]
	if e == nil && len(c.paths.entries) < c.cfg.maxPaths {
		e, _ = c.paths.add(now, key)
		if e != nil {
			e.err, e.path.Path = nil, r.Path() // nobody waits, so there is no news
			c.paths.byUse.MoveToBack(e.place)
			c.paths.learn(now, e, r, true)
		}
	} else if e != nil && (e.sourceWait.Running() || !e.known()) {
		c.paths.learn(now, e, r, true)
	}
}

// Decline says that the source has no answer to Ask, so the SA is asked at once.
func (c *Client) Decline(now time.Time, key PathKey) {
	if e := c.paths.entries[key.full()]; e != nil && e.sourceWait.Running() {
		c.paths.querySA(now, e)
	}
}
