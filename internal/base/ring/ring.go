// Package ring is a double-ended queue that allocates only when it grows.
// Its users bound its length.
package ring

// Ring is a queue of T. The zero value is empty.
type Ring[T any] struct {
	items     []T // the length is a power of two
	head, len int
}

// Len returns the number of items.
func (r *Ring[T]) Len() int { return r.len }

// At returns the item i places from the front. It is valid until the next push.
func (r *Ring[T]) At(i int) *T {
	if uint(i) >= uint(r.len) {
		panic("ring: index out of range")
	}
	return &r.items[(r.head+i)&(len(r.items)-1)]
}

// Push adds v at the back.
func (r *Ring[T]) Push(v T) {
	if r.len == len(r.items) {
		grown := make([]T, max(4, 2*r.len))
		n := copy(grown, r.items[r.head:])
		copy(grown[n:], r.items[:r.head])
		r.items, r.head = grown, 0
	}
	r.len++
	*r.At(r.len - 1) = v
}

// PushFront adds v at the front.
func (r *Ring[T]) PushFront(v T) {
	r.Push(v) // for the room
	r.PopBack()
	r.head = (r.head - 1) & (len(r.items) - 1)
	r.len++
	*r.At(0) = v
}

// Pop removes the front item.
func (r *Ring[T]) Pop() T {
	v := r.take(0)
	r.head = (r.head + 1) & (len(r.items) - 1)
	return v
}

// TryPop removes the front item, if there is one.
func (r *Ring[T]) TryPop() (v T, ok bool) {
	if r.len == 0 {
		return v, false
	}
	return r.Pop(), true
}

// PopBack removes the back item.
func (r *Ring[T]) PopBack() T { return r.take(r.len - 1) }

func (r *Ring[T]) take(i int) T {
	var zero T
	p := r.At(i)
	v := *p
	*p = zero
	r.len--
	return v
}
