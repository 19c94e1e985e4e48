package record

import (
	"math"
	"reflect"
	"testing"
)

func TestSpread(t *testing.T) {
	o := Outcome{Figures: map[Figure]Spread{}}
	for i, c := range []struct {
		value float64
		want  Spread
	}{
		{math.NaN(), Spread{}},
		{5, Spread{5, 5, 5, []float64{5}}},
		{1, Spread{3, 1, 5, []float64{5, 1}}},
		{math.Inf(1), Spread{3, 1, 5, []float64{5, 1}}},
		{100, Spread{5, 1, 100, []float64{5, 1, 100}}},
		{2, Spread{3.5, 1, 100, []float64{5, 1, 100, 2}}},
	} {
		if o.Add(map[Figure]float64{Goodput: c.value}); !reflect.DeepEqual(o.Figures[Goodput], c.want) {
			t.Errorf("after round %d: %v, want %v", i+1, o.Figures[Goodput], c.want)
		}
	}
}
