package sa

import (
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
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
	claimed samad.JoinState // all that may have been granted, and so is to be left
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

func (g *group) ask(now time.Time, m samad.Message, answered func(time.Time, samad.Status, samad.MemberRecord), silent func(time.Time)) {
	c := g.link.client
	c.timers.Stop(&g.timer)
	g.request = c.ask(now, &c.groupQueue, &request{
		message: m,
		fits: func(data []byte) bool {
			r, err := samad.ParseMember(data)
			return m.Method == mad.MethodGetTable && len(data) == 0 || err == nil && r.MGID == g.mgid && r.MLID.IsMulticast() && r.MTU.Valid()
		},
		answered: func(now time.Time, status samad.Status, data []byte) {
			g.request = nil
			r, err := samad.ParseMember(data)
			if err != nil && status == samad.OK { // an empty table
				status = samad.NoRecords
			}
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
	g.claimed |= c.cancelLeave(now, membership{g.mgid, g.as})
	added := g.as &^ g.claimed
	g.claimed |= g.as
	g.ask(now, samad.Request(mad.MethodSet, mask, r), func(now time.Time, status samad.Status, r samad.MemberRecord) {
		if status != samad.OK {
			g.claimed &^= added // OpenSM logs an error at a leave of what was refused, and mlx4 does not answer it
		}
		g.joinAnswered(now, status, r)
	}, g.joinUnanswered)
}

func (g *group) joinAnswered(now time.Time, status samad.Status, r samad.MemberRecord) {
	l := g.link
	switch {
	case status == samad.OK && r.MTU <= l.client.port.MTU:
		isNews := !g.joined || r.MLID != g.record.MLID || !l.proxied()
		g.joined, g.failures = true, 0
		g.publish(r, nil)
		g.checkLater(now)
		if g == l.broadcast && isNews {
			l.up(now)
		}
	case g != l.broadcast:
		g.failed(now, ErrNoGroup, maxAfterRefusal)
	case status == samad.OK:
		l.tooLarge(now, r.MTU)
		g.failed(now, ErrNoGroup, maxAfterRefusal)
	default:
		l.diagnose(now, status)
	}
}

func (g *group) joinUnanswered(now time.Time) {
	if g == g.link.broadcast {
		g.link.unanswered(now)
	}
	if g.err == nil { // the old record is all that there is to go by
		g.failed(now, nil, maxAfterSilence)
	} else {
		g.failed(now, ErrSilent, maxAfterSilence)
	}
}

func (g *group) failed(now time.Time, err error, maxBackOff time.Duration) {
	c := g.link.client
	g.joined = false
	g.failures++
	if err != nil {
		g.publish(samad.MemberRecord{}, err)
	}
	if g.as == samad.SendOnly {
		g.retryAt = now.Add(min(c.absenceLife(g.failures, samad.TrapGroupCreated), maxBackOff))
		c.timers.Set(&g.timer, now.Add(sendOnlyLife))
	} else {
		c.timers.Set(&g.timer, now.Add(c.backOff(g.failures, maxBackOff)))
	}
}

// publish sets what Group returns and what the QP receives, and tells the owner what is news.
func (g *group) publish(r samad.MemberRecord, err error) {
	emit := func(kind EventKind, mlid verbs.LID) {
		g.link.client.emit(Event{Kind: kind, Link: g.link, MGID: g.mgid, MLID: mlid})
	}
	if g.as == samad.FullMember && g.attached != r.MLID {
		if g.attached != 0 {
			emit(Detach, g.attached)
		}
		g.attached = r.MLID
		if g.attached != 0 {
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
		g.publish(samad.MemberRecord{}, ErrSilent) // there is no telling for how long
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
	g.publish(samad.MemberRecord{}, ErrNoGroup)
	delete(g.link.groups, g.mgid)
	if g.as == samad.SendOnly {
		g.link.sendOnly--
	}
}
