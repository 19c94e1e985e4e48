package sa

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// SetPort gives the port's state, at the start and whenever it may have changed.
// A change has the effect of Reregister.
func (c *Client) SetPort(now time.Time, p verbs.PortState) {
	old := c.port
	if p.Active == old.Active && p.GID == old.GID && p.LID == old.LID && p.MTU == old.MTU &&
		p.SMLID == old.SMLID && p.SMSL == old.SMSL && slices.Equal(p.PKeys, old.PKeys) {
		return
	}
	p.PKeys = slices.Clone(p.PKeys)
	c.port = p
	c.Reregister(now)
}

// Port returns what SetPort was last given. Its table must not be changed.
func (c *Client) Port() verbs.PortState { return c.port }

// Reregister assumes that the SA has forgotten this port and that any LID may have
// changed. It drops all paths, then joins and subscribes again. A link keeps its
// carrier meanwhile, so that connections which still work go on.
func (c *Client) Reregister(now time.Time) {
	c.status.Reregistrations++
	if !c.started {
		c.status.Reregistrations, c.started = 0, true
	}
	c.status.Silent = false
	c.emit(Event{Kind: Flushed})
	c.abandonRequests()
	c.paths.dropIf(func(*entry) bool { return true })
	c.subscriptions.reset()
	clear(c.leaving)
	c.tables = newTables()
	for _, l := range c.links {
		l.restart(now)
	}
	if c.source != nil {
		c.source.Flushed(now)
	}
}

// managed reports whether there is an SA to talk to.
func (c *Client) managed() bool {
	return c.port.Active && c.port.LID.IsUnicast() && c.port.SMLID.IsUnicast()
}

// pkey returns the table's key for a partition: the full member's if it has both.
func (c *Client) pkey(partition verbs.PKey) (verbs.PKey, bool) {
	i := c.port.PKeyIndex(partition.Full())
	if i < 0 {
		return 0, false
	}
	return c.port.PKeys[i], true
}

// pathToSA leads through the default partition, of which an SM makes every port a member.
func (c *Client) pathToSA() verbs.Path {
	key, ok := c.pkey(verbs.DefaultPKey)
	if !ok {
		key = verbs.DefaultPKey
	}
	return verbs.Path{DLID: c.port.SMLID, SLID: c.port.LID, SL: c.port.SMSL, PKey: key, MTU: verbs.MTU256}
}
