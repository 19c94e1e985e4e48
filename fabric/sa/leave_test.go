package sa

import (
	"maps"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// kernelSender is the state in which Linux joins a group that it only sends to.
const kernelSender samad.JoinState = 8

func (r *rig) leaves() int { return r.count(mad.MethodDelete, samad.AttrMember) }

func (r *rig) kernelJoins(g verbs.GID) {
	if r.sa.groups[g] == nil {
		r.sa.create(g, verbs.MTU2048)
	}
	r.kernel.Groups[g] = true
	r.sa.groups[g].JoinState |= samad.FullMember
}

func (r *rig) kernelLeaves(g verbs.GID) {
	delete(r.kernel.Groups, g)
	if r.sa.groups[g] != nil {
		r.sa.groups[g].JoinState &^= samad.FullMember
	}
}

func TestLeavesWhatNothingElseNeeds(t *testing.T) {
	r := newRig(t, Config{Notices: true})
	l, other := r.up(mgid(1), mgid(2), mgid(3), mgid(4), mgid(5)), r.up(mgid(2), mgid(5))
	r.kernelJoins(mgid(3))
	r.kernelJoins(mgid(5))
	r.sa.groups[mgid(4)].JoinState |= kernelSender
	states := func() (all [5]samad.JoinState) {
		for n := range all {
			all[n] = r.sa.state(mgid(1 + n))
		}
		return all
	}
	_ = l.SetGroups(r.now, nil)
	r.run(moment)
	equal(t, "states", states(), [5]samad.JoinState{0, samad.FullMember, samad.FullMember, kernelSender, samad.FullMember})
	equal(t, "attached", r.attached[attachment{l, mgid(3)}], 0)
	r.wantGroup(other, mgid(2), nil)

	r.Close(r.now)
	equal(t, "leaving", r.Leaving(), 2)
	r.run(moment)
	equal(t, "states after Close", states(), [5]samad.JoinState{0, 0, samad.FullMember, kernelSender, samad.FullMember})
	equal(t, "leaves, and those under way", [2]int{r.leaves(), r.Leaving()}, [2]int{3, 0})
	equal(t, "the broadcast group", r.sa.state(broadcast), samad.FullMember)
	equal(t, "subscribed", r.sa.subscribed[samad.TrapInService], false)
	equal(t, "attachments", len(r.attached), 0)
}

func TestLeaveWaitsWhileTheKernelIsOutOfSight(t *testing.T) {
	r := newRig(t, Config{})
	r.kernel.Complete = false
	r.sa.create(mgid(2), verbs.MTU2048)
	l := r.up(mgid(1))
	r.wantGroup(l, mgid(2), ErrPending)
	_ = l.SetGroups(r.now, nil)
	r.run(2 * sendOnlyLife)
	equal(t, "a member's state and a sender's", [2]samad.JoinState{r.sa.state(mgid(1)), r.sa.state(mgid(2))}, [2]samad.JoinState{samad.FullMember, 0})
	equal(t, "leaves that an exit would wait for", r.Leaving(), 0)
	r.kernel.Complete = true
	r.run(10*time.Second + moment)
	equal(t, "state", r.sa.state(mgid(1)), 0)
}

// Listings take time here, so the kernel may join at any point of a leave.
func TestKernelNeverLosesAGroup(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(t, Config{})
		l := r.up()
		r.manual = true
		aGroup := rapid.Map(rapid.IntRange(0, 1), mgid)
		var wanted []verbs.GID
		var listing *KernelGroups
		step := func(*rapid.T) {
			if listing != nil {
				r.SetKernelGroups(r.now, *listing)
				listing = nil
			} else if r.BeginListing() {
				listing = &KernelGroups{maps.Clone(r.kernel.Groups), true}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"listen": func(t *rapid.T) {
				wanted = rapid.SliceOfN(aGroup, 0, 2).Draw(t, "groups")
				_ = l.SetGroups(r.now, wanted)
			},
			"kernel joins": func(t *rapid.T) { r.kernelJoins(aGroup.Draw(t, "group")) },
			"list":         step,
			"wait":         func(*rapid.T) { r.run(moment) },
		})
		for range 8 {
			step(t)
			r.run(moment)
		}
		needed := maps.Clone(r.kernel.Groups)
		for _, g := range wanted {
			needed[g] = true
		}
		for _, g := range []verbs.GID{mgid(0), mgid(1)} {
			equal(t, "a member", r.sa.state(g) == samad.FullMember, needed[g])
		}
	})
}

func TestJoinCancelsALeaveInFlight(t *testing.T) {
	r := newRig(t, Config{})
	l := r.up(mgid(1))
	r.delay = lost
	_ = l.SetGroups(r.now, nil)
	r.run(moment)
	r.delay = prompt
	_ = l.SetGroups(r.now, []verbs.GID{mgid(1)})
	r.run(ResponseWindow)
	r.wantGroup(l, mgid(1), nil)
	equal(t, "leaves", r.leaves(), 1)
}

func TestGroupThatTheKernelLeavesIsJoinedAgain(t *testing.T) {
	for _, g := range []verbs.GID{broadcast, mgid(1)} {
		r := newRig(t, Config{})
		r.kernelJoins(g)
		r.up(mgid(1))
		r.kernelLeaves(g)
		r.run(kernelPeriod + moment)
		equal(t, "state", r.sa.state(g), samad.FullMember)
		r.kernelLeaves(g) // its Delete may come after our join
		r.run(kernelPeriod + moment)
		equal(t, "state after a late Delete", r.sa.state(g), samad.FullMember)
		equal(t, "reregistrations", r.Status().Reregistrations, 0)
	}
}

func TestMembershipThatWentUnseenIsRestored(t *testing.T) {
	for _, c := range []struct{ before, after samad.JoinState }{{0, 0}, {samad.SendOnly, samad.SendOnly}, {0, kernelSender}} {
		r := newRig(t, Config{})
		r.sa.create(mgid(1), verbs.MTU2048)
		r.sa.groups[mgid(1)].JoinState = c.before
		r.up(mgid(1))
		r.run(time.Hour)
		equal(t, "joins while nothing changes", r.count(mad.MethodSet, samad.AttrMember), 2)
		r.sa.groups[mgid(1)].JoinState = c.after
		r.run(30*time.Second + moment)
		equal(t, "state", r.sa.state(mgid(1)), c.after|samad.FullMember)
	}
}
