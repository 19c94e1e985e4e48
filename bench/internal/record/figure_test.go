package record

import (
	"math"
	"reflect"
	"testing"
	"time"
)

func TestNewRow(t *testing.T) {
	first := Trial{Figures: map[Figure]float64{RNRNaks: 0, Reconnect: 0.25}}
	for n := 1000; n > 0; n-- {
		first.Latencies = append(first.Latencies, time.Duration(n)*time.Second)
	}
	for n := range 5000 {
		first.Timeline = append(first.Timeline, Sample{Seconds: float64(n)})
	}
	first.Timeline[1234].Backlog = 77
	row := NewRow(Case{}, []Trial{first, {Figures: map[Figure]float64{RNRNaks: 3}, Note: "slow"}})

	for f, want := range map[Figure]*Stat{
		RNRNaks: {1.5, 0, 3, []float64{0, 3}}, Reconnect: {0.25, 0.25, 0.25, []float64{0.25}},
		P50: {500, 500, 500, []float64{500}}, P999: {999, 999, 999, []float64{999}}, Goodput: nil,
	} {
		if got, listed := row.Figures[f]; !listed || !reflect.DeepEqual(got, want) {
			t.Errorf("%s is %+v, want %+v", f, got, want)
		}
	}
	if last := row.Latency[len(row.Latency)-1]; math.Abs(last.Fraction-0.999) > 1e-3 || last.Seconds < 999 || row.Note != "slow" {
		t.Errorf("the distribution ends at %+v, and the note is %q", last, row.Note)
	}
	peak := 0
	for _, s := range row.Timeline {
		peak = max(peak, s.Backlog)
	}
	if len(row.Timeline) > maxSamples || peak != 77 {
		t.Errorf("%d samples, with a peak of %d", len(row.Timeline), peak)
	}
}

func TestJain(t *testing.T) {
	equal, _ := Jain([]float64{3, 3, 3, 3})
	hog, _ := Jain([]float64{0, 8, 0, 0})
	if _, ok := Jain([]float64{0, 0}); ok || equal != 1 || hog != 0.25 {
		t.Errorf("equal shares give %v, one taking all %v, and none is known: %v", equal, hog, ok)
	}
}
