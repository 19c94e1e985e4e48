package pathd

import (
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

// fetchTable gets all the paths that the server holds for this port. If that fails,
// they are asked for one by one.
func (c *Client) fetchTable(now time.Time) {
	c.enter(fetching, time.Time{})
	request := samad.Request(mad.MethodGetTable, samad.PathSGID, samad.PathRecord{SGID: c.sa.Port().GID})
	c.step = c.call(now, request, func(now time.Time, m pathmad.Message) {
		var records []samad.PathRecord
		if m.Status == samad.OK {
			records, _ = pathmad.Paths(m.Message)
		}
		for _, r := range records {
			key := sa.PathKey{DGID: r.DGID, PKey: r.PKey.Full()}
			w := c.wanted[key]
			if c.fits(key, r) && key.DGID != c.cfg.Server && (w == nil || !w.suspect && w.call == nil) {
				delete(c.wanted, key)
				c.sa.Supply(now, key, r)
			}
		}
		for range c.toGet.Len() {
			key := c.toGet.Pop()
			if c.wanted[key] != nil {
				c.toGet.Push(key)
			}
		}
		c.wantTable = false
		c.proceed(now)
	})
}

// fits reports whether r is a path for key from this port as it is now.
func (c *Client) fits(key sa.PathKey, r samad.PathRecord) bool {
	port := c.sa.Port()
	return r.SGID == port.GID && r.SLID == port.LID && r.DGID == key.DGID && r.PKey.Full() == key.PKey.Full() &&
		r.DLID.IsUnicast() && r.MTU.Valid()
}

func (c *Client) getNext(now time.Time) {
	for c.phase == ready && c.gets < getWindow && c.toGet.Len() > 0 {
		key := c.toGet.Pop()
		w, method := c.wanted[key], mad.MethodGet
		if w.suspect {
			method = mad.MethodDelete
		}
		record := samad.PathRecord{SGID: c.sa.Port().GID, DGID: key.DGID, PKey: key.PKey}
		c.gets++
		w.call = c.call(now, samad.Request(method, onePath, record), func(now time.Time, m pathmad.Message) { c.got(now, key, m) })
	}
}

// got leaves to the SA every path that the server does not give. Even "no records"
// may only mean that the server is outside the partition.
func (c *Client) got(now time.Time, key sa.PathKey, m pathmad.Message) {
	c.gets--
	delete(c.wanted, key)
	if r, err := samad.ParsePath(m.Data); err == nil && m.Status == samad.OK && c.fits(key, r) {
		c.sa.Supply(now, key, r)
	} else {
		c.sa.Decline(now, key)
	}
	switch {
	case c.phase != ready:
	case m.Status == noAnswer || m.Status == samad.Denied:
		c.giveUp(now, refusal(m.Status))
	case m.Token != c.token && c.cfg.Notices:
		c.subscribe(now)
	default:
		c.getNext(now)
	}
}

// recall puts the questions that are on their way back in the queue. Their answers
// could be older than the news that has just come.
func (c *Client) recall() {
	for key, w := range c.wanted {
		if w.call != nil {
			c.calls.cancel(w.call)
			w.call = nil
			c.toGet.Push(key)
		}
	}
	c.gets = 0
}
