package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

const comparisonLegend = `Figures are medians over the rounds, with their range. "ipoibd ÷ this" is the median of the row "ipoibd", ` +
	`which is connected mode, over the row's own, and "this ÷ 1 worker" is the row's over that of one worker. "-" was not measured.`

// pathMetric is how one figure of a comparison is shown.
type pathMetric struct {
	metric
	// ratio says that paths are compared by it.
	ratio bool
}

var pathMetrics = []pathMetric{
	{metric{record.Before, head{"before", "Gb/s"}, gigabit, number, false, "Goodput before the loss or the freeze began."}, false},
	{metric{record.Goodput, head{"goodput", "Gb/s"}, gigabit, number, false, "What the receiving programs got."}, true},
	{metric{record.CPUPerGB, head{"CPU", "s/GB"}, 1, number, false, "Seconds that all cores worked for each gigabyte received, from /proc/stat."}, true},
	{metric{record.BusiestWorker, head{"busiest", "worker %"}, percent, number, false, "The largest part that one worker had of the time that all were busy, on either host."}, false},
	{metric{record.SentPerCPU, head{"sent", "Gb/CPU s"}, gigabit, number, false, "Gigabits delivered for each second of CPU that the sending daemon used."}, false},
	{metric{record.ReceivedPerCPU, head{"received", "Gb/CPU s"}, gigabit, number, false, "The same of the receiving daemon."}, false},
	{metric{record.PacketRate, head{"received", "1000/s"}, 1e3, number, false, "Thousands of packets a second that the receiving program read."}, true},
	{metric{record.P50, head{"median", "µs"}, microsecond, number, false, "The median round trip."}, true},
	{metric{record.P99, head{"p99", "µs"}, microsecond, number, false, "The round trip that 99% were within."}, true},
	{metric{record.EchoP99, head{"UDP p99", "µs"}, microsecond, number, false, "The same of UDP between two programs, which must wait for a CPU. The kernel answers a ping."}, true},
	{metric{record.ProbesLost, head{"pings", "lost %"}, percent, count, true, "Pings without an answer."}, false},
	{metric{record.Kept, head{"kept", "of before"}, 1, number, false, "Goodput over that before."}, false},
	{metric{record.KeptOfAlone, head{"kept", "of alone"}, 1, number, false, "Goodput over what the flow had before the second began."}, false},
	{metric{record.Share, head{"share", "of both"}, 1, number, false, "The path's part of what both flows delivered. Even is 0.5."}, false},
	{metric{record.Filled, head{"filled", "of link"}, 1, number, false, "Goodput of all flows over the bottleneck's rate, which also pays for headers."}, false},
	{metric{record.LeastShare, head{"least", "of fair"}, 1, number, false, "The slowest sender's goodput over the mean."}, false},
	{metric{record.CatchUp, head{"caught up", "ms"}, millisecond, number, false, "From SIGCONT until all that was sent to the frozen peer had arrived."}, false},
	{metric{record.TCPLost, head{"TCP", "lost"}, 1, count, true, "Connections that were reset, or had not caught up after 20 s."}, false},
	{metric{record.Resident, head{"resident", "MiB"}, mebibyte, number, false, "The daemon's VmRSS."}, false},
	{metric{record.Anonymous, head{"its own", "MiB"}, mebibyte, number, false, "The part that is not pages of the binary: RssAnon."}, false},
	{metric{record.PeakResident, head{"peak", "MiB"}, mebibyte, number, false, "The most that was ever resident: VmHWM."}, false},
	{metric{record.QPErrors, head{"QPs", "lost"}, 1, count, true, "Connections that ran out of retries and were replaced, on all hosts."}, false},
}

// pathMetricsOf returns those that some path of m has a figure for.
func pathMetricsOf(m record.Measure) []pathMetric {
	return slices.DeleteFunc(slices.Clone(pathMetrics), func(g pathMetric) bool {
		return !slices.ContainsFunc(m.Paths, func(o record.Outcome) bool { _, ok := o.Figures[g.figure]; return ok })
	})
}

func (g pathMetric) text(v float64) string { return g.format(v / g.unit) }

func comparisonDocument(r record.Comparison) document {
	d := document{origin: comparisonOrigin(r), Legend: comparisonLegend}
	if s := overview(r); len(s.Blocks) > 0 || len(s.charts()) > 0 {
		d.Sections = append(d.Sections, s)
	}
	said, shown := map[string]bool{}, map[record.Figure]bool{}
	for _, m := range r.Measures {
		s := section{
			Heading: clip(m.Title, headingLength), Blocks: measureBlocks(m),
			Lead: fmt.Sprintf("%s Measured for %s s.", clip(m.Method, noteLength), count(float64(m.Seconds))),
		}
		s.charts = func() [][]chart { return measureCharts(m, s) }
		for _, o := range m.Paths {
			// Most measures set a path up in the same way.
			if note := clip(o.Label, nameLength) + ": " + clip(o.Settings, noteLength); o.Settings != "" && !said[note] {
				s.Notes, said[note] = append(s.Notes, note), true
			}
			if len(o.Failures) > 0 {
				s.Notes = append(s.Notes, clip(o.Label, nameLength)+" FAILED in "+clip(strings.Join(o.Failures, "; in "), noteLength))
			}
			for f := range o.Figures {
				shown[f] = true
			}
		}
		d.Sections = append(d.Sections, s)
	}
	for _, g := range pathMetrics {
		if shown[g.figure] {
			d.Terms = append(d.Terms, g.term())
		}
	}
	return d
}

func comparisonOrigin(r record.Comparison) origin {
	o := origin{
		Title: "ipoibd beside other paths, between hosts on one machine",
		Run:   started(r.Started, r.Program), Command: command(r.Args),
		Machines: []string{describeMachine(r.Machine), fmt.Sprintf("Rounds: %d; TCP with %s; socket buffers up to %s; %s", r.Rounds,
			clip(r.Congestion, nameLength), units.BytesSize(float64(r.SocketBuffer)), cmp.Or(clip(strings.Join(r.Tools, ", "), noteLength), "no outside tools"))},
	}
	for _, w := range r.Warnings {
		o.Warnings = append(o.Warnings, clip(w, noteLength))
	}
	if r.Finished < r.Planned {
		o.Warnings = append(o.Warnings, fmt.Sprintf("The run was cut short: %d of %d trials were finished.", r.Finished, r.Planned))
	}
	if failed := r.Failed(); failed > 0 {
		o.Warnings = append(o.Warnings, fmt.Sprintf("%d of %d trials failed, and are in no figure.", failed, r.Finished))
	}
	return o
}

// overview is the targets, and the plot of the default measures.
func overview(r record.Comparison) section {
	s := section{Heading: "Overview", Lead: "The project's targets for ipoibd, as far as this run measured them.", charts: func() [][]chart { return overviewCharts(r) }}
	b := block{{Head: head{"", "target"}, Setting: true}, {Head: head{"", "measured"}, First: true}, {Head: head{"", "wanted"}, Setting: true}, {Setting: true}}
	for _, t := range r.Targets {
		bound, verdict := "at least ", "met"
		if t.AtMost {
			bound = "at most "
		}
		if !t.Met {
			verdict = "MISSED"
		}
		for i, text := range []string{clip(t.Name, 2*nameLength), count(t.Value), bound + count(t.Bound), verdict} {
			b[i].Cells = append(b[i].Cells, cell{Text: text, Trouble: !t.Met && i%2 == 1})
		}
	}
	if len(r.Targets) > 0 {
		s.Blocks = []block{b}
	} else {
		s.Lead = "This run measured none of the project's targets."
	}
	return s
}

// measureBlocks lays out the figures of m in tables that fit.
func measureBlocks(m record.Measure) (blocks []block) {
	names := column{Head: head{"", "path"}, Setting: true}
	for _, o := range m.Paths {
		names.Cells = append(names.Cells, cell{Text: clip(o.Label, nameLength)})
	}
	for _, g := range pathMetricsOf(m) {
		columns := g.columns(m)
		if last := len(blocks) - 1; last < 0 || slices.Concat(blocks[last], columns).width() > tableWidth {
			blocks = append(blocks, block{names})
		}
		blocks[len(blocks)-1] = append(blocks[len(blocks)-1], columns...)
	}
	return blocks
}

// columns returns the medians, and their ranges and ratios if there are any.
func (g pathMetric) columns(m record.Measure) block {
	b := block{{Head: g.head, First: true}, {Head: head{"", "min..max"}}, {Head: head{"ipoibd", "÷ this"}}, {Head: head{"this ÷", "1 worker"}}}
	ratio := func(p, over record.Path) cell {
		if v, ok := m.Ratio(p, over, g.figure); ok && g.ratio && p != over {
			return cell{Text: number(v)}
		}
		return cell{Text: unknown}
	}
	for _, o := range m.Paths {
		median, spread := cell{Text: unknown}, cell{Text: unknown}
		if s, ok := o.Figures[g.figure]; ok {
			var runs []string
			for _, v := range s.Runs {
				runs = append(runs, g.text(v))
			}
			median = cell{g.text(s.Median), clip(strings.Join(runs, ", "), noteLength), g.trouble && s.Max != 0}
			if s.Min != s.Max {
				spread.Text = g.text(s.Min) + ".." + g.text(s.Max)
			}
		}
		for i, c := range []cell{median, spread, ratio(record.Connected, o.Path), ratio(o.Path, record.Workers1)} {
			b[i].Cells = append(b[i].Cells, c)
		}
	}
	return slices.DeleteFunc(b, column.empty)
}
