package pathd

import (
	"errors"
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// enter ends the present phase, and whatever that was waiting for.
func (c *Client) enter(p phase, wakeAt time.Time) {
	c.calls.cancel(c.step)
	c.phase, c.wakeAt, c.step = p, wakeAt, nil
}

// about returns a time from 3/4 of d to d ahead, so that hosts do not act in step.
func (c *Client) about(now time.Time, d time.Duration) time.Time {
	return now.Add(d - time.Duration(c.rand.Int64N(int64(d/4))))
}

func (c *Client) serverKey() sa.PathKey {
	return sa.PathKey{DGID: c.cfg.Server, PKey: verbs.DefaultPKey}
}

func (c *Client) startLocating(now time.Time) {
	c.enter(locating, now)
	c.poll = firstPoll
}

func (c *Client) relocate(now time.Time) {
	c.relocatedAt = now
	c.startLocating(now)
	c.sa.Stale(now, c.serverKey())
}

// locate polls, because the events of the SA's client go to its owner.
func (c *Client) locate(now time.Time) {
	switch path, err := c.sa.Path(now, c.serverKey()); {
	case errors.Is(err, sa.ErrPending):
		c.wakeAt, c.poll = now.Add(c.poll), min(2*c.poll, lastPoll)
	case err != nil:
		c.route = verbs.Path{}
		c.giveUp(now, fmt.Errorf("cannot find pathd at %v: %w", c.cfg.Server, err))
	case path.Global:
		c.giveUp(now, fmt.Errorf("pathd at %v is in another subnet", c.cfg.Server))
	default:
		c.route = path.Path
		c.subscribe(now)
	}
}

func (c *Client) subscription(on bool) samad.Message {
	info := samad.Subscription(samad.TrapUnPath, on)
	info.GID = c.sa.Port().GID
	return samad.Request(mad.MethodSet, 0, info)
}

func (c *Client) subscribe(now time.Time) {
	if !c.cfg.Notices {
		c.err = nil
		c.enter(ready, time.Time{})
		c.getNext(now)
		return
	}
	c.enter(subscribing, time.Time{})
	c.step = c.call(now, c.subscription(true), func(now time.Time, m pathmad.Message) {
		if m.Status != samad.OK {
			c.giveUp(now, refusal(m.Status))
			return
		}
		missed := c.token != 0 && m.Token != c.token
		c.token, c.wantTable = m.Token, c.wantTable || missed
		c.renewAt = c.about(now, renewPeriod)
		c.proceed(now)
		if missed {
			c.sa.Notify(now, samad.UnPath{}.Notice())
		}
	})
}

// proceed goes on from a subscription that is known to be good.
func (c *Client) proceed(now time.Time) {
	c.err, c.rest = nil, 0
	if c.wantTable {
		c.fetchTable(now)
		return
	}
	c.enter(ready, c.renewAt)
	c.getNext(now)
}

func refusal(status samad.Status) error {
	switch status {
	case noAnswer:
		return errSilent
	case samad.Denied:
		return errRefused
	default:
		return fmt.Errorf("pathd refuses to subscribe this port: %v", status)
	}
}

// giveUp leaves all paths to the SA for a time, which doubles.
func (c *Client) giveUp(now time.Time, why error) {
	c.err, c.rest = why, min(max(2*c.rest, firstRest), lastRest)
	c.enter(resting, c.about(now, c.rest))
	c.recall()
	for key, ok := c.toGet.TryPop(); ok; key, ok = c.toGet.TryPop() {
		delete(c.wanted, key)
		c.sa.Decline(now, key)
	}
}
