package srq

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ipoibd/ipoibd/verbs"
)

// chunk is one region. It is absent, then live, then retiring: its slots are no
// longer handed out, and it is freed when the last of them comes back.
type chunk struct {
	first, end Slot
	region     verbs.Region
	buffer     verbs.Buffer
	used       int
	retiring   int // place in Pool.retiring plus one, or 0
}

func (c *chunk) size() int { return int(c.end - c.first) }

// reserve sets about having n slots free, and a chunk more where set-up is slow.
func (p *Pool) reserve(n int) {
	for len(p.free) < n+p.ahead {
		switch {
		case len(p.retiring) > 0 && p.live+p.retiring[len(p.retiring)-1].size() <= p.limit:
			p.revive(p.retiring[len(p.retiring)-1])
		case p.allocating || !p.mayAllocate() || p.retry.waiting(p.now):
			return
		default:
			allocating := p.allocate(n + p.ahead - len(p.free))
			if !allocating {
				return
			}
		}
	}
}

// mayAllocate reports whether the limit has room for another chunk.
func (p *Pool) mayAllocate() bool {
	return len(p.absent) > 0 && p.claimed+p.absent[len(p.absent)-1].size() <= p.limit
}

// allocate starts one job that allocates chunks for up to n slots, and reports whether there was room for any.
func (p *Pool) allocate(n int) bool {
	var batch []*chunk
	for n > 0 && p.mayAllocate() && len(batch) < chunksPerJob {
		c := p.absent[len(p.absent)-1]
		claimed := p.claim(c.size())
		if !claimed {
			break
		}
		p.absent = p.absent[:len(p.absent)-1]
		batch = append(batch, c)
		n -= c.size()
	}
	if len(batch) == 0 {
		p.retry.until = p.now.Add(minBackoff) // by when another part may have given some back
		return false
	}
	var regions []verbs.Region
	var err error
	p.allocating = true
	slots, limit, pins := p.allocated, p.limit, p.ahead > 0
	p.run(func() {
		if pins { // a card takes its pages at once, and the last reading may be from before a long sleep
			limit = int(p.share.FreshLimit() / SlotSize)
		}
		for _, c := range batch {
			slots += c.size()
			if slots > limit {
				return
			}
			var r verbs.Region
			if r, err = p.dev.Alloc(c.size() * SlotSize); err != nil {
				return
			}
			regions = append(regions, r)
		}
	}, func() {
		p.allocating = false
		var fresh []Slot
		for i, r := range slices.Backward(regions) {
			c := batch[i]
			c.region, c.buffer = r, r.Buffer()
			p.allocated += c.size()
			fresh = p.appendFree(fresh, c)
		}
		p.live += len(fresh)
		p.free = slices.Insert(p.free, 0, fresh...) // behind those that are warm
		for _, c := range slices.Backward(batch[len(regions):]) {
			p.absent = append(p.absent, c)
			p.claim(-c.size())
		}
		if err != nil {
			p.err = fmt.Errorf("allocating buffers beyond %d MiB: %w", p.MemoryBytes()>>20, err)
			p.retry.fail(p.now)
		} else {
			p.err, p.retry = nil, backoff{}
		}
		p.Fit()
	})
	return true
}

// run starts a set-up job. One that ends at once leaves the rest to run's
// caller, so that nothing here or in the Queue is entered twice.
func (p *Pool) run(work, done func()) {
	p.jobs++
	returned := false
	p.setup(work, func() {
		p.jobs--
		done()
		if !returned {
			return
		}
		if p.ready != nil {
			p.ready()
		} else if len(p.free) == 0 {
			p.reserve(1)
		}
	})
	returned = true
}

func (p *Pool) appendFree(list []Slot, c *chunk) []Slot {
	for s := c.end; s > c.first; s-- {
		if !p.out[s-1] {
			list = append(list, s-1)
		}
	}
	return list
}

// retire gives up the least used chunks for as long as keep slots remain, and
// reports whether there were any.
func (p *Pool) retire(keep int) bool {
	if smallest := p.chunks[len(p.chunks)-1].size(); p.live-smallest < keep {
		return false
	}
	var live, leaving []*chunk
	for i := range p.chunks {
		if c := &p.chunks[i]; c.region != nil && c.retiring == 0 && c.first >= p.reserved {
			live = append(live, c)
		}
	}
	slices.SortFunc(live, func(a, b *chunk) int { return cmp.Or(a.used-b.used, cmp.Compare(b.first, a.first)) })
	for _, c := range live {
		if p.live-c.size() < keep {
			continue
		}
		p.retiring = append(p.retiring, c)
		c.retiring = len(p.retiring)
		p.live -= c.size()
		p.stranded += c.used
		p.spare += c.size() - c.used
		leaving = append(leaving, c)
	}
	p.free = slices.DeleteFunc(p.free, func(s Slot) bool { return p.chunks[s/chunkSlots].retiring != 0 })
	for _, c := range leaving {
		if c.used == 0 {
			p.release(c)
		}
	}
	return len(leaving) > 0
}

// unlist takes c out of the retiring chunks.
func (p *Pool) unlist(c *chunk) {
	last := p.retiring[len(p.retiring)-1]
	p.retiring[c.retiring-1], last.retiring = last, c.retiring
	p.retiring, c.retiring = p.retiring[:len(p.retiring)-1], 0
	p.stranded -= c.used
	p.spare -= c.size() - c.used
}

func (p *Pool) revive(c *chunk) {
	p.unlist(c)
	p.live += c.size()
	p.free = p.appendFree(p.free, c)
}

// release frees an empty retiring chunk. It counts against the limit until that is done.
func (p *Pool) release(c *chunk) {
	p.unlist(c)
	region := c.region
	c.region, c.buffer = nil, verbs.Buffer{}
	var err error
	p.run(func() { err = region.Free() }, func() {
		if err != nil {
			// The memory is still there, so its place is not given to more.
			p.err = fmt.Errorf("freeing buffers: %w", err)
			return
		}
		p.allocated -= c.size()
		p.claim(-c.size())
		p.absent = append(p.absent, c)
	})
}
