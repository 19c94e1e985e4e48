package ibcm

// queue is first in, first out. Its users bound it.
type queue[T any] []T

func (q *queue[T]) push(v T) { *q = append(*q, v) }

func (q *queue[T]) pop() (v T, ok bool) {
	if len(*q) == 0 {
		return v, false
	}
	v, (*q)[0] = (*q)[0], v // the zero left behind keeps nothing alive
	*q = (*q)[1:]
	return v, true
}
