// Package timer keeps many deadlines for one goroutine that is handed the time.
package timer

import (
	"container/heap"
	"time"
)

// Timer is one deadline, embedded in its owner. It must not be copied once set.
type Timer[T any] struct {
	// Owner is what [Heap.Expired] returns for this timer.
	Owner T

	at    time.Time
	place int // index in the heap plus one; 0 when stopped
}

// Running reports whether t is set and has not expired.
func (t *Timer[T]) Running() bool { return t.place != 0 }

// Heap orders timers by deadline. The zero value is empty.
type Heap[T any] struct{ timers byDeadline[T] }

// Set starts t, or moves it.
func (h *Heap[T]) Set(t *Timer[T], at time.Time) {
	t.at = at
	if t.Running() {
		heap.Fix(&h.timers, t.place-1)
	} else {
		heap.Push(&h.timers, t)
	}
}

// Stop cancels t if it is running.
func (h *Heap[T]) Stop(t *Timer[T]) {
	if t.Running() {
		heap.Remove(&h.timers, t.place-1)
	}
}

// Deadline returns the earliest deadline, or the zero time if there is none.
func (h *Heap[T]) Deadline() time.Time {
	if len(h.timers) == 0 {
		return time.Time{}
	}
	return h.timers[0].at
}

// Expired stops the earliest timer and returns its owner, if it is due at now.
func (h *Heap[T]) Expired(now time.Time) (owner T, ok bool) {
	if len(h.timers) == 0 || h.timers[0].at.After(now) {
		return owner, false
	}
	t := h.timers[0]
	h.Stop(t)
	return t.Owner, true
}

// Earliest returns the earliest of some deadlines, of which the zero time is never.
func Earliest(first time.Time, more ...time.Time) time.Time {
	for _, t := range more {
		if first.IsZero() || !t.IsZero() && t.Before(first) {
			first = t
		}
	}
	return first
}

type byDeadline[T any] []*Timer[T]

func (s byDeadline[T]) Len() int           { return len(s) }
func (s byDeadline[T]) Less(i, j int) bool { return s[i].at.Before(s[j].at) }

func (s byDeadline[T]) Swap(i, j int) {
	s[i], s[j] = s[j], s[i]
	s[i].place, s[j].place = i+1, j+1
}

func (s *byDeadline[T]) Push(x any) {
	t := x.(*Timer[T])
	*s = append(*s, t)
	t.place = len(*s)
}

func (s *byDeadline[T]) Pop() any {
	last := len(*s) - 1
	t := (*s)[last]
	(*s)[last], *s = nil, (*s)[:last]
	t.place = 0
	return t
}
