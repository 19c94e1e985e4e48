package sa

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// Fault is why a link has no carrier. The client keeps trying, so each ends with its cause.
type Fault uint8

// The faults.
const (
	NoFault Fault = iota
	Joining
	PortDown
	NoSM
	NoPKey
	NoBroadcastGroup
	GroupMTUTooLarge
	JoinRefused
)

// LinkState is what an interface gets from its broadcast group.
type LinkState struct {
	Fault Fault
	// Reason tells an operator the fault and its cure. The rest is set only without a fault.
	Reason string

	PKey verbs.PKey // as the port's table has it, so perhaps a limited member's
	QKey verbs.QKey
	MTU  verbs.MTU
	SL   uint8
}

// The most groups of a link.
const (
	maxMemberships = 4096
	maxSendOnly    = 1024
)

// Link is an interface's part in the multicast groups of a partition (RFC 4391 §5).
type Link struct {
	client    *Client
	partition verbs.PKey
	state     LinkState
	broadcast *group
	groups    map[verbs.GID]*group // nil once closed
	sendOnly  int
	checked   time.Time
	unlisted  int // checks in a row that did not find the port in the broadcast group, up to 2
}

// Open starts to join a broadcast group, whose MGID names the partition. A LinkChanged event follows.
func (c *Client) Open(now time.Time, broadcast verbs.GID) *Link {
	l := &Link{client: c, partition: partitionOf(broadcast), groups: map[verbs.GID]*group{}}
	l.broadcast = l.add(broadcast, samad.FullMember)
	l.state.Fault = Joining
	c.links = append(c.links, l)
	l.restart(now)
	c.listKernel()
	return l
}

func partitionOf(mgid verbs.GID) verbs.PKey {
	return verbs.PKey(binary.BigEndian.Uint16(mgid[4:])).Full()
}

// State returns the link's present state.
func (l *Link) State() LinkState { return l.state }

// SetGroups makes the link a full member of these groups, and of no other but the
// broadcast group. It takes the first 4096, and returns [ErrLimit] if there are more.
func (l *Link) SetGroups(now time.Time, mgids []verbs.GID) (err error) {
	if l.groups == nil {
		return nil
	}
	wanted := map[verbs.GID]bool{}
	for _, mgid := range mgids {
		if len(wanted) == maxMemberships && !wanted[mgid] {
			err = ErrLimit
			break
		}
		wanted[mgid] = true
	}
	for _, g := range l.sorted() {
		if g.as == samad.FullMember && g != l.broadcast && !wanted[g.mgid] {
			g.leave(now)
		}
	}
	for _, mgid := range mgids {
		g := l.groups[mgid]
		switch {
		case !wanted[mgid] || g != nil && g.as == samad.FullMember:
			continue
		case g == nil:
			g = l.add(mgid, samad.FullMember)
		default:
			g.as = samad.FullMember
			l.sendOnly--
		}
		g.rejoin(now)
	}
	return err
}

// Group returns the path for a datagram to a group, which it joins as a sender if the
// link is no member. It is cheap enough to call for every datagram. An error is
// [ErrPending], [ErrNoGroup], [ErrSilent] or [ErrLimit].
func (l *Link) Group(now time.Time, mgid verbs.GID) (verbs.Path, error) {
	if l.state.Fault != NoFault {
		return verbs.Path{}, ErrNoGroup
	}
	g := l.groups[mgid]
	if g == nil {
		if l.sendOnly >= maxSendOnly {
			l.evict(now)
		}
		if l.sendOnly >= maxSendOnly {
			return verbs.Path{}, ErrLimit
		}
		g = l.add(mgid, samad.SendOnly)
	}
	g.used = now
	if g.as == samad.SendOnly && !g.joined && g.request == nil && !now.Before(g.retryAt) {
		g.err = ErrPending
		g.join(now)
	}
	if g.err != nil {
		return verbs.Path{}, g.err
	}
	r := &g.record
	return verbs.Path{
		DGID: mgid, DLID: r.MLID, SLID: l.client.port.LID, PKey: l.state.PKey, SL: r.SL, MTU: r.MTU, Rate: r.Rate,
		Global: true, HopLimit: r.HopLimit, TrafficClass: r.TrafficClass, FlowLabel: r.FlowLabel,
	}, nil
}

// Close leaves what may be left, and detaches the rest. The broadcast group is never
// left: the SM keeps it anyway, and another daemon on the port would take that for a new SM.
func (l *Link) Close(now time.Time) {
	c := l.client
	c.links = slices.DeleteFunc(c.links, func(other *Link) bool { return other == l })
	l.broadcast.claimed = 0
	for _, g := range l.sorted() {
		g.leave(now)
	}
	l.groups, l.state = nil, LinkState{Fault: PortDown, Reason: "the link is closed"}
}

func (l *Link) add(mgid verbs.GID, as samad.JoinState) *group {
	g := &group{link: l, mgid: mgid, as: as, err: ErrPending}
	g.timer.Owner = g.due
	l.groups[mgid] = g
	if as == samad.SendOnly {
		l.sendOnly++
	}
	return g
}

// evict leaves the send-only group that was used longest ago, of those that nobody waits for.
func (l *Link) evict(now time.Time) {
	var oldest *group
	for _, g := range l.groups {
		if g.as == samad.SendOnly && !pending(g.err) && (oldest == nil || g.used.Before(oldest.used)) {
			oldest = g
		}
	}
	if oldest != nil {
		oldest.leave(now)
	}

}

// sorted gives the groups an order, so that a run can be repeated from its seed.
func (l *Link) sorted() []*group {
	return slices.SortedFunc(maps.Values(l.groups), func(a, b *group) int { return bytes.Compare(a.mgid[:], b.mgid[:]) })
}

// restart joins everything anew, if the port allows it.
func (l *Link) restart(now time.Time) {
	c := l.client
	l.broadcast.stop(now)
	for _, g := range l.sorted() {
		if g.as == samad.SendOnly {
			g.remove(now)
		} else if g != l.broadcast {
			g.rejoin(now)
		}
	}
	_, member := c.pkey(l.partition)
	switch {
	case !c.managed() && (c.port.Active || c.port.SMLID == 0):
		l.fail(now, NoSM, "no subnet manager has set up the port: check the cable, and that OpenSM or a switch's manager runs")
	case !c.managed():
		l.fail(now, PortDown, "the port is not active: check the cable, and that a subnet manager runs")
	case !member:
		l.fail(now, NoPKey, fmt.Sprintf("P_Key %v is not in the port's table: add the port to that partition at the subnet manager", l.partition))
	default:
		if f := l.state.Fault; f == Joining || f == PortDown || f == NoSM || f == NoPKey {
			l.fail(now, Joining, fmt.Sprintf("joining the broadcast group %v", l.broadcast.mgid))
		}
		l.broadcast.join(now)
	}
}

// up follows every join of the broadcast group.
func (l *Link) up(now time.Time) {
	r := l.broadcast.record
	key, _ := l.client.pkey(l.partition)
	l.setState(LinkState{PKey: key, QKey: r.QKey, MTU: r.MTU, SL: r.SL})
	l.client.subscriptions.renew(now)
	for _, g := range l.sorted() {
		if g.as == samad.FullMember && !g.joined {
			g.rejoin(now)
		}
	}
	if l.unlisted == 1 { // a new SM lists the port now, and a proxy never does
		l.broadcast.check(now)
	}
}

// fail takes the carrier away, and every group with it.
func (l *Link) fail(now time.Time, fault Fault, reason string) {
	if l.state.Fault == NoFault {
		for _, g := range l.sorted() {
			if g.as == samad.SendOnly {
				g.remove(now)
				continue
			}
			if g != l.broadcast { // which keeps trying
				g.stop(now)
			}
			g.publish(samad.MemberRecord{}, ErrNoGroup)
		}
	}
	l.setState(LinkState{Fault: fault, Reason: reason})
}

func (l *Link) setState(s LinkState) {
	if s != l.state {
		l.state = s
		l.client.emit(Event{Kind: LinkChanged, Link: l})
	}
}

// unanswered follows a join of the broadcast group. A link that is up stays so.
func (l *Link) unanswered(now time.Time) {
	if l.state.Fault != NoFault {
		l.fail(now, NoSM, fmt.Sprintf("the subnet manager at LID %d does not answer: check that it runs", l.client.port.SMLID))
	}
}

// diagnose finds out why the broadcast join was refused. OpenSM has one status for
// many causes, so it takes a look at the group.
func (l *Link) diagnose(now time.Time, refusal samad.Status) {
	c, g := l.client, l.broadcast
	g.ask(now, query(samad.MemberMGID, samad.MemberRecord{MGID: g.mgid}),
		func(now time.Time, status samad.Status, r samad.MemberRecord) {
			switch {
			case status == samad.NoRecords:
				l.fail(now, NoBroadcastGroup, fmt.Sprintf(
					"the subnet has no broadcast group %v: give partition %v the flag ipoib at the subnet manager", g.mgid, l.partition))
			case status == samad.OK && r.MTU > c.port.MTU:
				l.tooLarge(now, r.MTU)
			default:
				l.fail(now, JoinRefused, fmt.Sprintf(
					"the subnet manager refuses to add the port to the broadcast group %v (%v): see its log, and whether the group's rate is above the port's",
					g.mgid, refusal))
			}
			g.failed(now, ErrNoGroup, maxAfterRefusal)
		}, g.joinUnanswered)
}

func (l *Link) tooLarge(now time.Time, mtu verbs.MTU) {
	l.fail(now, GroupMTUTooLarge, fmt.Sprintf(
		"the broadcast group's MTU, %v, is above the port's, %v: lower the mtu of partition %v at the subnet manager",
		mtu, l.client.port.MTU, l.partition))
}
