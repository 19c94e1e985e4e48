//go:build soak

// Package soak runs the built ipoibd under mixed traffic and faults, for a given time.
package soak

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

// The full soak breaks at least fullBreaks QPs, and a shorter one its part of them.
const (
	fullTime   = 20 * time.Minute
	fullBreaks = 10_000
	// maxPause is how long TCP may stand still once a fault has ended.
	maxPause = 5 * time.Second
)

var (
	duration = flag.Duration("soak.time", fullTime, "how long the faults go on")
	slack    = flag.Int("soak.slack", 1, "on a busy machine, allow so many times the pauses, and so many times fewer broken QPs")
	only     = flag.String("soak.faults", "", "deal only the faults whose names match this regular expression")
	// Kernels differ in their default, and BBR has pauses of its own: after a delay of a second it may pace itself to a segment a second.
	congestion = flag.String("soak.congestion", "cubic", "TCP's congestion control")
	seed       = flag.Uint64("soak.seed", 0, "chooses the faults and the data (0 for a new one)")
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestSoak(t *testing.T) {
	for *seed == 0 {
		*seed = uint64(rand.Uint32())
	}
	t.Logf("seed %d, for %v", *seed, *duration)
	s := newSite(t)
	l := startLoad(s, *seed)

	// TCP waits up to two minutes between tries.
	want := terms{patience: 150 * time.Second, kept: keptMemory, peak: peakMemory}
	want.pause, want.breaks = time.Duration(*slack)*maxPause, int(fullBreaks**duration/fullTime) / *slack
	if lab.UnderRaceDetector() { // which keeps a shadow of all memory that was ever used
		want.kept, want.peak = 5*want.kept, 5*want.peak
	}
	faults := l.harass(*seed, *duration, want.patience)
	v := s.judge(l, want)
	fmt.Printf("%-12s%v, seed %d\n%-12s%v\n", "time", *duration, *seed, "faults", faults)
	for _, c := range checks {
		fmt.Printf("%-12s%s\n", c, v.figures[c])
		for _, err := range v.failures[c] {
			t.Errorf("%s: %v", c, err)
		}
	}
	for _, n := range s.nodes {
		if len(v.failures[goroutines]) > 0 {
			_ = n.daemon.Stop(syscall.SIGQUIT) // which has it list them
		}
	}
}
