package sa

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// membership is what one leave gives up.
type membership struct {
	mgid verbs.GID
	as   samad.JoinState
}

// leave is a membership that no link needs any more. It is the port's, so the kernel's
// IPoIB may need it, and would never find out that it was gone. So the kernel's groups
// are listed before the Delete, and again after it, in case it has crossed a join.
type leave struct {
	membership
	record  samad.MemberRecord // the group's, if it is known
	deleted bool
	// It waits for its request, or else for a listing with at least this number.
	request *request
	listing uint64
}

// leave forgets the group, and takes the port out of it if nothing else needs it there.
func (g *group) leave(now time.Time) {
	c, record := g.link.client, g.record
	g.remove(now)
	for _, l := range c.links {
		if other := l.groups[g.mgid]; other != nil {
			other.claimed |= g.claimed
			return
		}
	}
	// OpenSM and mlx4 refuse a leave that names any state which the port does not hold.
	for _, as := range []samad.JoinState{samad.SendOnly, samad.FullMember} {
		m := membership{g.mgid, as}
		if g.claimed&as == 0 || !c.managed() || c.leaving[m] != nil || len(c.leaving) >= maxMemberships+maxSendOnly {
			continue
		}
		v := &leave{membership: m, record: record}
		c.leaving[m] = v
		if as == samad.SendOnly { // the kernel sends as a send-only full member, which is another state
			c.sendDelete(now, v)
		} else {
			v.listing = c.listKernel()
		}
	}
}

// Leaving counts the leaves that wait for a listing, their turn or their answer, or is 0 if the SA is silent.
func (c *Client) Leaving() (n int) {
	for _, v := range c.leaving {
		if !c.status.Silent && (v.request != nil || v.listing > c.kernel.done) {
			n++
		}
	}
	return n
}

// cancelLeave is for a membership that is wanted again. It returns the state that was being left, if any.
func (c *Client) cancelLeave(now time.Time, m membership) samad.JoinState {
	v := c.leaving[m]
	if v == nil {
		return 0
	}
	delete(c.leaving, m)
	c.cancel(now, v.request)
	return m.as
}

// continueLeaves follows a listing of the kernel's groups.
func (c *Client) continueLeaves(now time.Time) {
	inOrder := func(a, b *leave) int { return cmp.Or(bytes.Compare(a.mgid[:], b.mgid[:]), cmp.Compare(a.as, b.as)) }
	for _, v := range slices.SortedFunc(maps.Values(c.leaving), inOrder) {
		switch needed := c.kernel.Groups[v.mgid]; {
		case v.request != nil || v.listing > c.kernel.done:
		case v.deleted && (needed || !c.kernel.Complete):
			c.restore(now, v)
		case v.deleted, needed: // if needed, the kernel leaves it in its own time
			delete(c.leaving, v.membership)
		case c.kernel.Complete:
			c.sendDelete(now, v)
		}
	}
}

func (c *Client) sendDelete(now time.Time, v *leave) {
	r := samad.MemberRecord{MGID: v.mgid, PortGID: c.port.GID, JoinState: v.as}
	v.request = c.tell(now, samad.Request(mad.MethodDelete, memberMask|samad.MemberJoinState, r), func() {
		if v.as == samad.SendOnly {
			delete(c.leaving, v.membership)
			return
		}
		v.deleted, v.request, v.listing = true, nil, c.listKernel()
	})
}

// restore joins again for the kernel. If the group went with the leave, OpenSM
// makes it anew at the MLID in the record, to which the kernel's QP is attached.
func (c *Client) restore(now time.Time, v *leave) {
	mask, r := createMask, v.record
	if r.MLID == 0 {
		mask, r.PKey = joinMask, partitionOf(v.mgid)
	}
	r.MGID, r.PortGID, r.JoinState = v.mgid, c.port.GID, v.as
	r.MTUSelector, r.RateSelector = samad.Exactly, samad.Exactly
	v.request = c.tell(now, samad.Request(mad.MethodSet, mask, r), func() {
		v.deleted, v.request, v.listing = false, nil, c.listKernel()
	})
}
