package sa

import (
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// sendOnlyLife is how long a group that is only sent to outlasts its last use.
const sendOnlyLife = 2 * time.Minute

const (
	memberMask = samad.MemberMGID | samad.MemberPortGID
	joinMask   = memberMask | samad.MemberPKey | samad.MemberJoinState
	createMask = joinMask | samad.MemberQKey | samad.MemberMTU | samad.MemberTrafficClass | samad.MemberRate |
		samad.MemberSL | samad.MemberFlowLabel | samad.MemberHopLimit
)

// group is a link's membership of one group. A full member tries until it has joined.
// A sender tries only while there is something to send.
type group struct {
	link *Link
	mgid verbs.GID
	as   samad.JoinState

	joined  bool            // as far as is known, the SA has us as we wish
	claimed samad.JoinState // all that was ever asked for, and so is to be left
	// record serves while err is nil, also while the group is joined again.
	record   samad.MemberRecord
	err      error
	attached verbs.LID

	request  *request
	timer    alarm
	failures int
	retryAt  time.Time
	used     time.Time
}

// membership is what one leave gives up.
type membership struct {
	mgid verbs.GID
	as   samad.JoinState
}

func (g *group) ask(now time.Time, m samad.Message, answered func(time.Time, samad.Status, samad.MemberRecord), silent func(time.Time)) {
	c := g.link.client
	c.timers.Stop(&g.timer)
	g.request = c.ask(now, &c.groupLane, &request{
		message: m,
		fits: func(data []byte) bool {
			r, err := samad.ParseMember(data)
			return err == nil && r.MGID == g.mgid && isMulticast(r.MLID) && r.MTU.Valid()
		},
		answered: func(now time.Time, status samad.Status, data []byte) {
			g.request = nil
			r, _ := samad.ParseMember(data)
			answered(now, status, r)
		},
		silent: func(now time.Time) {
			g.request = nil
			silent(now)
		},
	})
}

func (g *group) join(now time.Time) {
	l, c := g.link, g.link.client
	mask, r := joinMask, samad.MemberRecord{MGID: g.mgid, PortGID: c.port.GID, PKey: l.partition, JoinState: g.as}
	// A member creates a missing group in the likeness of the broadcast group. That is
	// refused if it exists with other values, so every second try takes it as it is.
	if g != l.broadcast && g.as == samad.FullMember && g.failures%2 == 0 {
		b := l.broadcast.record
		mask = createMask
		r.QKey, r.TrafficClass, r.SL, r.FlowLabel, r.HopLimit = b.QKey, b.TrafficClass, b.SL, b.FlowLabel, b.HopLimit
		r.MTUSelector, r.MTU, r.RateSelector, r.Rate = samad.Exactly, b.MTU, samad.Exactly, b.Rate
	}
	g.claimed |= g.as
	c.cancel(now, c.leaving[membership{g.mgid, g.as}])
	delete(c.leaving, membership{g.mgid, g.as})
	g.ask(now, samad.Request(mad.MethodSet, mask, r), g.joinAnswered, g.joinUnanswered)
}

func (g *group) joinAnswered(now time.Time, status samad.Status, r samad.MemberRecord) {
	l := g.link
	switch {
	case status == samad.OK && r.MTU <= l.client.port.MTU:
		g.joined, g.failures = true, 0
		g.settle(r, nil)
		g.checkLater(now)
		if g == l.broadcast {
			l.up(now)
		}
	case g != l.broadcast:
		g.failed(now, ErrNoGroup, longestAfterRefusal)
	case status == samad.OK:
		l.tooLarge(now, r.MTU)
		g.failed(now, ErrNoGroup, longestAfterRefusal)
	default:
		l.diagnose(now, status)
	}
}

func (g *group) joinUnanswered(now time.Time) {
	if g == g.link.broadcast {
		g.link.unanswered(now)
	}
	if g.err == nil { // the old record is all that there is to go by
		g.failed(now, nil, longestAfterSilence)
	} else {
		g.failed(now, ErrSilent, longestAfterSilence)
	}
}

func (g *group) failed(now time.Time, err error, longest time.Duration) {
	c := g.link.client
	g.joined = false
	g.failures++
	if err != nil {
		g.settle(samad.MemberRecord{}, err)
	}
	if g.as == samad.SendOnly {
		g.retryAt = now.Add(min(c.absenceLife(g.failures, samad.TrapGroupCreated), longest))
		c.timers.Set(&g.timer, now.Add(sendOnlyLife))
	} else {
		c.timers.Set(&g.timer, now.Add(c.backOff(g.failures, longest)))
	}
}

// settle sets what Group returns and what the QP receives, and tells the owner what is news.
func (g *group) settle(r samad.MemberRecord, err error) {
	emit := func(kind EventKind, mlid verbs.LID) {
		g.link.client.emit(Event{Kind: kind, Link: g.link, MGID: g.mgid, MLID: mlid})
	}
	if g.as == samad.FullMember && g.attached != r.MLID {
		if g.attached != 0 {
			emit(Detach, g.attached)
		}
		if g.attached = r.MLID; g.attached != 0 {
			emit(Attach, g.attached)
		}
	}
	if pending(g.err) || r != g.record {
		emit(GroupChanged, r.MLID)
	}
	g.record, g.err = r, err
}

func (g *group) due(now time.Time) {
	switch {
	case g.as == samad.SendOnly && now.Sub(g.used) >= sendOnlyLife:
		g.leave(now)
	case g.joined:
		g.check(now)
	case g.as == samad.SendOnly:
		g.link.client.timers.Set(&g.timer, g.used.Add(sendOnlyLife))
	default:
		g.join(now)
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
	l, c := g.link, g.link.client
	if g != l.broadcast && g.as == samad.FullMember && g.record.JoinState != g.as {
		// The port is a sender too, and OpenSM would not tell which of the two it still is.
		g.join(now)
		return
	}
	g.ask(now, samad.Request(mad.MethodGet, memberMask, samad.MemberRecord{MGID: g.mgid, PortGID: c.port.GID}),
		func(now time.Time, status samad.Status, r samad.MemberRecord) {
			g.failures = 0
			changed := r.MLID != g.record.MLID || r.QKey != g.record.QKey || r.MTU != g.record.MTU || r.SL != g.record.SL
			switch lost := status == samad.NoRecords || status == samad.OK && changed; {
			case !lost:
				g.checkLater(now)
			case g == l.broadcast:
				c.Reregister(now)
			case g.as == samad.SendOnly:
				g.remove(now)
			default:
				g.rejoin(now)
			}
		},
		func(now time.Time) {
			if g != l.broadcast {
				g.checkLater(now)
				return
			}
			g.failures++
			c.timers.Set(&g.timer, now.Add(c.backOff(g.failures, longestAfterSilence)))
		})
}

// noticed follows the creation or the deletion of the group. The SM gives a deleted
// group's MLID to the next new one.
func (g *group) noticed(now time.Time, trap samad.Trap) {
	switch {
	case g.as == samad.SendOnly:
		g.remove(now)
	case trap == samad.TrapGroupDeleted || !g.joined && g.request == nil:
		g.rejoin(now)
	}
}

// rejoin waits for the broadcast group, whose values it needs.
func (g *group) rejoin(now time.Time) {
	l := g.link
	g.stop(now)
	_, member := l.client.pkey(l.partition)
	if l.broadcast.joined || g == l.broadcast && l.client.managed() && member {
		if g.err != nil {
			g.err = ErrPending
		}
		g.join(now)
	} else if l.state.Fault == NoFault && pending(g.err) {
		g.settle(samad.MemberRecord{}, ErrSilent) // there is no telling for how long
	}
}

// stop ends all activity, and leaves the record in use.
func (g *group) stop(now time.Time) {
	c := g.link.client
	c.cancel(now, g.request)
	c.timers.Stop(&g.timer)
	g.request, g.joined, g.failures = nil, false, 0
}

// remove forgets the group without a word to the SA.
func (g *group) remove(now time.Time) {
	g.stop(now)
	g.settle(samad.MemberRecord{}, ErrNoGroup)
	delete(g.link.groups, g.mgid)
	if g.as == samad.SendOnly {
		g.link.sendOnly--
	}
}

// leave forgets the group, and takes the port out of it if nothing else can need it there.
func (g *group) leave(now time.Time) {
	c := g.link.client
	g.remove(now)
	for _, l := range c.links {
		if other := l.groups[g.mgid]; other != nil {
			other.claimed |= g.claimed
			return
		}
	}
	if g.claimed == 0 || !c.managed() || c.cfg.Alone == nil || !c.cfg.Alone() {
		return
	}
	// OpenSM refuses a leave that names any state which the port does not hold.
	for _, as := range []samad.JoinState{samad.SendOnly, samad.FullMember} {
		m := membership{g.mgid, as}
		if g.claimed&as != 0 && c.leaving[m] == nil && len(c.leaving) < maxMemberships {
			r := samad.MemberRecord{MGID: g.mgid, PortGID: c.port.GID, JoinState: as}
			c.leaving[m] = c.tell(now, samad.Request(mad.MethodDelete, memberMask|samad.MemberJoinState, r), func() { delete(c.leaving, m) })
		}
	}
}
