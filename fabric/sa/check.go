package sa

import (
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

// checkGap is the least time between checks that trouble sets off.
const checkGap = time.Second

// query asks for one MCMemberRecord. It is a GetTable, because mlx4 drops a Get of one while SR-IOV is on.
func query(mask samad.Mask, r samad.MemberRecord) samad.Message {
	return samad.Request(mad.MethodGetTable, mask, r)
}

// proxied reports whether the SA grants the link's joins and yet does not list the port.
// That is so on a virtual function of mlx4, whose driver joins with the physical
// function's GID, and answers a repeated join by itself.
func (l *Link) proxied() bool { return l.unlisted > 1 }

// checkLinks looks at once for an SM that has restarted without a word.
func (c *Client) checkLinks(now time.Time) {
	for _, l := range c.links {
		if g := l.broadcast; g.joined && g.request == nil && now.Sub(l.checked) >= checkGap {
			l.checked = now
			g.check(now)
		}
	}
}

func (g *group) checkLater(now time.Time) {
	c := g.link.client
	period := c.cfg.checkPeriod
	if g != g.link.broadcast {
		period *= 3
	}
	c.timers.Set(&g.timer, now.Add(c.jitter(period)))
}

// check asks whether the SA still has the port in the group: a kernel interface may have
// left it, or the SM restarted. To join again would make OpenSM route the group anew.
func (g *group) check(now time.Time) {
	mask, r := memberMask, samad.MemberRecord{MGID: g.mgid, PortGID: g.link.client.port.GID}
	if g != g.link.broadcast && g.as == samad.FullMember {
		// The port may be left as a mere sender. An answer hides the JoinState, but a query can name it.
		mask, r.JoinState = mask|samad.MemberJoinState, g.record.JoinState
	}
	g.ask(now, query(mask, r), g.checkAnswered, g.checkUnanswered)
}

func (g *group) checkAnswered(now time.Time, status samad.Status, r samad.MemberRecord) {
	l := g.link
	g.failures = 0
	listed, unlisted := status == samad.OK, status == samad.NoRecords
	changed := listed && (r.MLID != g.record.MLID || r.QKey != g.record.QKey || r.MTU != g.record.MTU || r.SL != g.record.SL)
	if g == l.broadcast && listed {
		changed = changed || l.proxied() // it was not: the SM restarted twice
		l.unlisted = 0
	} else if g == l.broadcast && unlisted && !l.proxied() {
		l.unlisted++
	}
	switch {
	case !unlisted && !changed:
		g.checkLater(now)
	case unlisted && l.proxied():
		g.join(now)
	case g == l.broadcast:
		l.client.Reregister(now)
	case g.as == samad.SendOnly:
		g.remove(now)
	default:
		g.rejoin(now)
	}
}

func (g *group) checkUnanswered(now time.Time) {
	if g != g.link.broadcast {
		g.checkLater(now)
		return
	}
	c := g.link.client
	g.failures++
	c.timers.Set(&g.timer, now.Add(c.backOff(g.failures, maxAfterSilence)))
}
