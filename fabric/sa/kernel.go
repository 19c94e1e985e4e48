package sa

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// kernelPeriod is how often the kernel's groups are listed while it has any.
const kernelPeriod = time.Second

// KernelGroups are the groups of which the kernel's IPoIB interfaces on the port are full members.
type KernelGroups struct {
	Groups map[verbs.GID]bool
	// Complete says that the kernel needs no others. Without it, no such membership is given up.
	Complete bool
}

// kernel is what the client knows of the kernel's groups.
type kernel struct {
	KernelGroups
	before map[verbs.GID]bool // in the listing before the last

	// Listings are numbered from 1.
	wanted, begun, done uint64
	timer               alarm
}

// listKernel asks for a listing that begins after now, and returns its number.
func (c *Client) listKernel() uint64 {
	c.kernel.wanted = c.kernel.begun + 1
	return c.kernel.wanted
}

// BeginListing reports whether the owner is to list the kernel's groups now, and give them to
// SetKernelGroups. A listing that is still under way at the next call must be thrown away.
func (c *Client) BeginListing() bool {
	k := &c.kernel
	if k.wanted <= k.done {
		return false
	}
	k.begun++
	return true
}

// SetKernelGroups ends the listing that was last begun. The client keeps the map.
func (c *Client) SetKernelGroups(now time.Time, groups KernelGroups) {
	k := &c.kernel
	// The kernel's leave takes the port out for us too. It is sent a moment after the
	// group has gone from the list, so our join is repeated after the next listing.
	for _, l := range c.links {
		for _, g := range l.sorted() {
			left := (k.Groups[g.mgid] || k.before[g.mgid]) && !groups.Groups[g.mgid]
			if left && g.as == samad.FullMember && g.joined {
				c.cancel(now, g.request)
				g.join(now)
			}
		}
	}
	k.before, k.KernelGroups, k.done = k.Groups, groups, k.begun
	c.continueLeaves(now)
	c.listKernelLater(now)
}

func (c *Client) listKernelLater(now time.Time) {
	switch k := &c.kernel; {
	case len(c.links) == 0:
		c.timers.Stop(&k.timer)
	case len(k.Groups)+len(k.before) > 0:
		c.timers.Set(&k.timer, now.Add(kernelPeriod))
	default:
		c.timers.Set(&k.timer, now.Add(c.cfg.checkPeriod))
	}
}
