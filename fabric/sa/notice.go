package sa

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

func (c *Client) reported(now time.Time, m samad.Message) error {
	n, err := samad.ParseNotice(m.Data)
	if err != nil {
		return ErrMalformed
	}
	m.Method, m.Status, m.Header, m.Data = m.Method.Response(), samad.OK, samad.Header{}, m.Data[:samad.NoticeLen]
	c.send(m)
	c.Notify(now, n)
	return nil
}

// Notify acts on a notice, whose sender the caller trusts. Receive does so for the SM's.
// A notice only ever makes the client ask again, so a repeated or a late one does no harm.
func (c *Client) Notify(now time.Time, n Notice) {
	if !n.Generic {
		return
	}
	switch n.Trap {
	case samad.TrapInService, samad.TrapOutOfService:
		c.paths.dropPort(n.Subject())
	case samad.TrapGroupCreated, samad.TrapGroupDeleted:
		for _, l := range c.links {
			if g := l.groups[n.Subject()]; g != nil {
				g.noticed(now, n.Trap)
			}
		}
	case samad.TrapUnPath:
		c.paths.unPath(n.UnPath())
	default:
		return
	}
	c.status.Notices++
	c.advance(now, &c.pathQueue)
}

func (p *cache) dropPort(gid verbs.GID) {
	for _, key := range p.client.port.PKeys {
		for _, sl := range p.sls {
			if e := p.entries[PathKey{DGID: gid, PKey: key.Full(), SL: sl}]; e != nil {
				p.drop(e)
			}
		}
	}
}

// unPath drops the paths that u names. Of a path yet to come, only the source and the
// partition are certain. If those match, an absence is forgotten, and the answer to
// an open question, which may be older than u, is used but asked for again.
func (p *cache) unPath(u samad.UnPath) {
	wide := u
	wide.Mask &= samad.UnPathSLID | samad.UnPathPKey
	p.dropIf(func(e *entry) bool {
		possible := wide.Matches(verbs.Path{SLID: p.client.port.LID, PKey: e.key.PKey})
		e.outdated = e.outdated || possible && e.asking()
		if e.known() {
			return u.Matches(e.path.Path)
		}
		return possible && !e.asking()
	})
}
