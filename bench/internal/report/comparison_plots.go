package report

import (
	"slices"

	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// pick is one figure of one measure, under a title.
type pick struct {
	measure     string
	figure      record.Figure
	title, unit string
}

// headlines is what the overview draws.
var headlines = []pick{
	{"flow", record.Goodput, "One flow", "Gb/s"},
	{"flows", record.Goodput, "Eight flows", "Gb/s"},
	{"udp", record.PacketRate, "Small UDP", "1000 packets/s"},
	{"request", record.P50, "Round trip", "µs; less is better"},
	{"flow", record.CPUPerGB, "CPU, one flow", "s/GB; less is better"},
}

func overviewCharts(r record.Comparison) [][]chart {
	return pathCharts(chart{title: "ipoibd beside other paths", settings: "Two network namespaces on a veth of MTU 9000. Both hosts and the load share the machine."},
		r.Measures, headlines)
}

func measureCharts(m record.Measure, s section) [][]chart {
	if len(m.Paths) < 2 {
		return nil
	}
	var picks []pick
	for _, g := range pathMetricsOf(m) {
		if !g.trouble {
			picks = append(picks, pick{m.Name, g.figure, g.head.Top, g.head.Bottom})
		}
	}
	return pathCharts(chart{title: s.Heading, settings: s.Lead}, []record.Measure{m}, picks)
}

// pathCharts completes c with a row for each path and a panel for each pick, if any of those was measured.
func pathCharts(c chart, measures []record.Measure, picks []pick) [][]chart {
	var (
		paths     []record.Path
		names     [][]string
		nameWidth vg.Length
		panels    []panel
	)
	find := func(p pick) int {
		return slices.IndexFunc(measures, func(m record.Measure) bool { return m.Name == p.measure && len(pathMetricsOf(m)) > 0 })
	}
	picks = slices.DeleteFunc(slices.Clone(picks), func(p pick) bool { return find(p) < 0 })
	for _, p := range picks {
		for _, o := range measures[find(p)].Paths {
			if name := clip(o.Label, nameLength); !slices.Contains(paths, o.Path) {
				paths, names, nameWidth = append(paths, o.Path), append(names, []string{name}), min(max(nameWidth, bodyText.Width(name)), maxNameWidth)
			}
		}
	}
	for _, p := range picks {
		drawn := panel{title: p.title, unit: p.unit}
		g := pathMetrics[slices.IndexFunc(pathMetrics, func(g pathMetric) bool { return g.figure == p.figure })]
		for _, path := range paths {
			drawn.add(g.bar(measures[find(p)], path))
		}
		panels = append(panels, drawn)
	}
	if len(panels) == 0 {
		return nil
	}
	c.caption = "Bars are medians, and thin lines run from the least to the most of the rounds. ipoibd's are blue."
	c.height = barPitch * vg.Length(len(names)+1)
	c.draw = func(canvas draw.Canvas) { drawBars(canvas, names, nameWidth, panels, 0) }
	return [][]chart{{c}}
}

func (g pathMetric) bar(m record.Measure, p record.Path) bar {
	s, known := m.Spread(p, g.figure)
	if !known {
		return bar{text: unknown}
	}
	b := bar{value: drawable(s.Median), low: drawable(s.Min), high: drawable(s.Max), text: g.text(s.Median), colour: pale}
	if p == record.Connected {
		b.colour = blue
	} else if p.IsIpoibd() {
		b.colour = sky
	}
	return b
}
