package report

import (
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"gonum.org/v1/plot/plotter"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestPlots(t *testing.T) {
	plots := plotTexts(t, sampleResult())
	want := []string{
		"stalls-latency.svg", "stalls-summary.svg", "stalls-timeline.svg",
		"timers-latency-2.svg", "timers-latency.svg", "timers-timeline-2.svg", "timers-timeline.svg", "timers-timer-by-retry.svg",
	}
	if got := slices.Sorted(maps.Keys(plots)); !slices.Equal(got, want) {
		t.Fatalf("the files are %q", got)
	}
	for file, wants := range map[string][]string{
		"stalls-summary.svg":  {"RNR NAKs in a run 120 900 0 0", "QP errors in a run 120 6 0 0", "Gb/s 3.31 1.46 4.10 4.10", "96.0 / 192"},
		"stalls-timeline.svg": {"peak 1536 / 250", "peak 900"},
		"stalls-latency.svg":  {"99.9%", "100µs 1ms 10ms 100ms 1s", "infinite (9% lost)"},
		// Timers run from the shortest to the longest, which is code 0.
		"timers-timer-by-retry.svg": {"0 3 forever 1 (10µs) 0.820 Gb/s QP errors 2000 wait 10240 ms", "p99 17.6 ms 0 (655.36ms) 3.64 Gb/s QP errors 62"},
	} {
		mustHave(t, file, strings.Join(plots[file], " "), wants...)
	}
}

func TestEachMapHasOnlyLikeRows(t *testing.T) {
	rows := gridRows([]uint8{1, 18}, []verbs.Retries{0, 7})
	for _, r := range slices.Clone(rows) {
		r.Case.Senders = 2
		rows = append(rows, r)
	}
	plots := plotTexts(t, resultOf(rows...))
	mustHave(t, "the first map", strings.Join(plots["timers-timer-by-retry.svg"], " "), " 32 senders")
	mustHave(t, "the second map", strings.Join(plots["timers-timer-by-retry-2.svg"], " "), " 2 senders")
}

func TestTimelineKeepsPeaksAndFindsStalls(t *testing.T) {
	r := sampleRow(sampleCase("", record.Kernel), 0)
	r.Timeline[200].Backlog = 999
	backlog := timePanels[1].series[1]
	if points := backlog.points(r.Timeline); len(points) > maxPoints || !slices.Contains(points, plotter.XY{X: r.Timeline[200].Seconds, Y: 999}) {
		t.Errorf("the backlog is drawn as %v", points)
	}
	if got := stallsOf(r); len(got) != 4 || math.Abs(got[0].from-0.534) > 1e-9 || math.Abs(got[0].to-0.6) > 1e-9 {
		t.Errorf("the stalls are %v", got)
	}
	twoHosts := r
	twoHosts.Case.Traffic = record.Send
	if got := stallsOf(twoHosts); len(got) != 0 {
		t.Errorf("between two hosts, gaps are taken for the stalls %v", got)
	}
	r.Case.Stall = 0
	if got := stallsOf(r); len(got) != 0 {
		t.Errorf("with no stall set, the stalls are %v", got)
	}
}

func TestLargePage(t *testing.T) {
	var timers []uint8
	for code := range uint8(25) {
		timers = append(timers, code)
	}
	page := render(t, Sweep.HTML, resultOf(gridRows(timers, []verbs.Retries{0, 1, 2, 3, 4, 5, 6, 7})...))
	t.Logf("200 rows make %d KiB, with %d plots", len(page)>>10, strings.Count(page, "<svg "))
	if len(page) > 6<<20 {
		t.Error("the page is over 6 MiB")
	}
}
