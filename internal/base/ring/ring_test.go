package ring

import (
	"testing"

	"pgregory.net/rapid"
)

func TestRingActsLikeASlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var r Ring[int]
		var model []int
		for i, op := range rapid.SliceOf(rapid.IntRange(0, 5)).Draw(t, "ops") {
			var got, want int
			switch last := len(model) - 1; {
			case op == 5:
				r.PushFront(i)
				model = append([]int{i}, model...)
				got, want = *r.At(0), i
			case op > 1 || last < 0:
				r.Push(i)
				model = append(model, i)
				got, want = *r.At(last + 1), i
			case op == 0:
				got, want, model = r.Pop(), model[0], model[1:]
			default:
				got, want, model = r.PopBack(), model[last], model[:last]
			}
			if got != want || r.Len() != len(model) {
				t.Fatalf("got %d of %d, want %d of %d", got, r.Len(), want, len(model))
			}
		}
	})
}
