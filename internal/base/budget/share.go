package budget

import (
	"slices"
	"sync/atomic"
	"time"
)

// Member is a loop that has pools.
type Member struct {
	budget  *Budget
	changed func()
}

// Join adds a member. changed is called on any goroutine when one of its limits has changed, and must not block.
func (b *Budget) Join(changed func()) *Member {
	if b == nil {
		return nil
	}
	return &Member{b, changed}
}

// Budget returns what m has joined.
func (m *Member) Budget() *Budget {
	if m == nil {
		return nil
	}
	return m.budget
}

// Touch says that the member is at work, which has a reading taken in the background if one is due.
func (m *Member) Touch(now time.Time) {
	if m == nil {
		return
	}
	b := m.budget
	due, since := b.due.Load(), now.Sub(b.epoch)
	if int64(since) >= due && b.due.CompareAndSwap(due, never) {
		go b.Refresh()
	}
}

// never is when the next reading is due while one is being taken.
const never = 1<<63 - 1

// Leave gives up all of the member's shares. It is not told of changes any more.
func (m *Member) Leave() { m.remove(func(s *Share) bool { return s.member == m }) }

func (m *Member) remove(leaves func(*Share) bool) {
	if m == nil {
		return
	}
	b := m.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.shares = slices.DeleteFunc(b.shares, leaves)
	b.divide()
}

// Share is the part of one pool.
type Share struct {
	member      *Member
	min, max    int64
	standby     bool
	held, limit atomic.Int64

	steps, lacks int64 // while the memory is being divided
}

// Share adds a pool that needs minBytes whatever the budget is, and has no use for more than maxBytes.
func (m *Member) Share(minBytes, maxBytes int64) *Share {
	return m.add(&Share{member: m, min: min(minBytes, maxBytes), max: maxBytes})
}

// Standby is Share for memory that the network can fill at any moment, such as a socket's. It always counts as wanted, and never as held.
func (m *Member) Standby(minBytes, maxBytes int64) *Share {
	return m.add(&Share{member: m, min: min(minBytes, maxBytes), max: maxBytes, standby: true})
}

func (m *Member) add(s *Share) *Share {
	if m == nil {
		s.limit.Store(s.max)
		return s
	}
	b := m.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.shares = append(b.shares, s)
	b.divide()
	return s
}

// demand leaves a pool room to double before the next reading.
func (s *Share) demand() int64 {
	if s.standby {
		return s.max
	}
	return min(2*s.held.Load(), s.max)
}

// Limit returns how many bytes the pool may hold: a number of steps, or its most.
func (s *Share) Limit() int64 { return s.limit.Load() }

// FreshLimit is Limit by a fresh reading. It can block as [Budget.Refresh] does.
func (s *Share) FreshLimit() int64 {
	if s.member != nil {
		s.member.budget.renew()
	}
	return s.Limit()
}

// SetMin changes what the pool needs whatever the budget is.
func (s *Share) SetMin(bytes int64) {
	if s.member == nil {
		return
	}
	b := s.member.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	s.min = min(bytes, s.max)
	b.divide()
}

// Hold says how many bytes the pool holds now.
func (s *Share) Hold(bytes int64) { s.held.Store(bytes) }

// Close gives the share to the others.
func (s *Share) Close() { s.member.remove(func(other *Share) bool { return other == s }) }
