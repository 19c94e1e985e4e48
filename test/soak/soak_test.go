//go:build soak

// Package soak runs the built ipoibd under mixed traffic and faults, for a given time.
package soak

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

// The full soak breaks at least fullBreaks QPs, and a shorter one its part of them.
const (
	fullTime   = 20 * time.Minute
	fullBreaks = 10_000
)

var (
	duration = flag.Duration("soak.time", fullTime, "how long the faults go on")
	seed     = flag.Uint64("soak.seed", 0, "chooses the faults and the data (0 for a new one)")
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestSoak(t *testing.T) {
	for *seed == 0 {
		*seed = uint64(rand.Uint32())
	}
	t.Logf("seed %d, for %v", *seed, *duration)
	s := newSite(t)
	l := startLoad(s, *seed)
	faults := s.harass(*seed, *duration, l.sound)

	// TCP waits up to two minutes between tries.
	want := terms{patience: 150 * time.Second, breaks: int(fullBreaks * *duration / fullTime), kept: keptMemory, peak: peakMemory}
	if lab.UnderRaceDetector() { // which keeps a shadow of all memory that was ever used
		want.kept, want.peak = 5*want.kept, 5*want.peak
	}
	v := s.judge(l, want)
	fmt.Printf("%-12s%v, seed %d\n%-12s%v\n", "time", *duration, *seed, "faults", faults)
	for _, c := range checks {
		fmt.Printf("%-12s%s\n", c, v.figures[c])
		for _, err := range v.failures[c] {
			t.Errorf("%s: %v", c, err)
		}
	}
}
