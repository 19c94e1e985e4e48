package report

import (
	"image/color"
	"slices"

	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

const barsPerChart = 24

type barPanel struct {
	title, unit string
	colour      color.Color
	bar         func(record.Row) bar
}

var barPanels = []barPanel{
	{"RNR NAKs", "in a run", vermillion, figureBar(record.RNRNaks)},
	{"RNR wait", "ms, over all QPs", vermillion, figureBar(record.RNRWait)},
	{"QP errors", "in a run", vermillion, errorBar},
	{"Goodput", "Gb/s", green, figureBar(record.Goodput)},
	{"SRQ memory", "MiB, mean / peak", blue, memoryBar},
}

func figureBar(f record.Figure) func(record.Row) bar {
	return func(r record.Row) bar {
		m := metricOf(f)
		s, _ := m.stat(r)
		return bar{value: drawable(s.Mean), low: drawable(s.Min), high: drawable(s.Max), text: m.mean(r)}
	}
}

// errorBar is the QPs that were lost for either reason.
func errorBar(r record.Row) bar {
	rnr, knowsRNR := metricOf(record.RNRErrors).stat(r)
	timeout, knowsTimeout := metricOf(record.RetryErrors).stat(r)
	if !knowsRNR && !knowsTimeout {
		return bar{text: unknown}
	}
	b := bar{value: drawable(rnr.Mean + timeout.Mean), text: count(rnr.Mean + timeout.Mean)}
	if len(rnr.Runs) > 0 && len(rnr.Runs) == len(timeout.Runs) {
		var sums []float64
		for i, n := range rnr.Runs {
			sums = append(sums, drawable(n+timeout.Runs[i]))
		}
		b.low, b.high = slices.Min(sums), slices.Max(sums)
	}
	return b
}

func memoryBar(r record.Row) bar {
	mean, peak := figureBar(record.MeanMemory)(r), figureBar(record.PeakMemory)(r)
	if mean.text == unknown && peak.text == unknown {
		return mean
	}
	return bar{value: mean.value, peak: peak.value, text: mean.text + " / " + peak.text}
}

// summaries returns the charts that compare the profiles of g, if it has several.
func summaries(g group) []chart {
	if !slices.ContainsFunc(g.cases, func(c record.Case) bool { return c.Profile != g.cases[0].Profile }) {
		return nil
	}
	var panels []panel
	for _, p := range barPanels {
		drawn := panel{title: p.title, unit: p.unit}
		for _, r := range g.rows {
			b := p.bar(r.Row)
			b.colour = p.colour
			drawn.add(b)
		}
		if slices.ContainsFunc(drawn.bars, func(b bar) bool { return b.text != unknown }) {
			panels = append(panels, drawn)
		}
	}
	if len(panels) == 0 {
		return nil
	}
	var nameWidth vg.Length
	for _, r := range g.rows {
		nameWidth = min(max(nameWidth, bodyText.Width(r.label)), maxNameWidth)
	}

	var charts []chart
	for rows := range evenly(g.rows, barsPerChart) {
		first := rows[0].number - g.rows[0].number
		charts = append(charts, chart{
			kind: "summary", title: "RNR, goodput and memory",
			caption: "Bars are means, and thin lines run from the least to the most of the repeats. Shorter is better, except for goodput. " +
				"Memory is dark up to its mean and pale up to its peak.",
			height: barPitch * vg.Length(len(rows)+1),
			draw: func(c draw.Canvas) {
				var names [][]string
				for _, r := range rows {
					names = append(names, rowName(r, nameWidth, 2))
				}
				drawBars(c, names, nameWidth, panels, first)
			},
		})
	}
	return charts
}
