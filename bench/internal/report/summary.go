package report

import (
	"image/color"
	"slices"

	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

const (
	barsPerChart           = 24
	barPitch     vg.Length = 28
	barHeight    vg.Length = 14
)

// bar is one value of a summary. Its line runs from least to most, and its pale part to peak.
type bar struct {
	value, least, most, peak float64
	text                     string
}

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
		m := measureOf(f)
		s, _ := m.stat(r)
		return bar{value: drawable(s.Mean), least: drawable(s.Min), most: drawable(s.Max), text: m.mean(r)}
	}
}

// errorBar is the QPs that were lost for either reason.
func errorBar(r record.Row) bar {
	rnr, knowsRNR := measureOf(record.RNRErrors).stat(r)
	timeout, knowsTimeout := measureOf(record.RetryErrors).stat(r)
	if !knowsRNR && !knowsTimeout {
		return bar{text: unknown}
	}
	b := bar{value: drawable(rnr.Mean + timeout.Mean), text: count(rnr.Mean + timeout.Mean)}
	if len(rnr.Runs) > 0 && len(rnr.Runs) == len(timeout.Runs) {
		var sums []float64
		for i, n := range rnr.Runs {
			sums = append(sums, drawable(n+timeout.Runs[i]))
		}
		b.least, b.most = slices.Min(sums), slices.Max(sums)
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

func (b bar) end() float64 { return max(b.value, b.most, b.peak) }

// summaries returns the charts that compare the profiles of g, if it has several.
func summaries(g group) []chart {
	if !slices.ContainsFunc(g.cases, func(c record.Case) bool { return c.Profile != g.cases[0].Profile }) {
		return nil
	}
	var (
		panels    []barPanel
		scales    []barScale
		nameWidth vg.Length
	)
	for _, p := range barPanels {
		if slices.ContainsFunc(g.rows, func(r row) bool { return p.bar(r.Row).text != unknown }) {
			scale := barScale{top: 1e-9}
			for _, r := range g.rows {
				b := p.bar(r.Row)
				scale = barScale{max(scale.top, b.end()), max(scale.textWidth, bodyText.Width(b.text))}
			}
			panels, scales = append(panels, p), append(scales, scale)
		}
	}
	if len(panels) == 0 {
		return nil
	}
	for _, r := range g.rows {
		nameWidth = min(max(nameWidth, bodyText.Width(r.label)), 170)
	}

	var charts []chart
	for rows := range evenly(g.rows, barsPerChart) {
		charts = append(charts, chart{
			kind: "summary", title: "RNR, goodput and memory",
			caption: "Bars are means, and thin lines run from the least to the most of the repeats. Shorter is better, except for goodput. " +
				"Memory is dark up to its mean and pale up to its peak.",
			height: barPitch * vg.Length(len(rows)+1),
			draw:   func(c draw.Canvas) { drawSummary(c, rows, nameWidth, panels, scales) },
		})
	}
	return charts
}

// barScale is the greatest value of a panel, and its longest text.
type barScale struct {
	top       float64
	textWidth vg.Length
}

func drawSummary(c draw.Canvas, rows []row, nameWidth vg.Length, panels []barPanel, scales []barScale) {
	middle := func(i int) vg.Length { return c.Max.Y - barPitch*(vg.Length(i)+1.5) }
	for i, r := range rows {
		c.StrokeLine2(draw.LineStyle{Color: faint, Width: 0.5}, c.Min.X, middle(i)+barPitch/2, c.Max.X, middle(i)+barPitch/2)
		write(c, bodyText, c.Min.X, middle(i), draw.XLeft, rowName(r, nameWidth, 2)...)
	}
	const padding = 14 // of a panel's text
	x := c.Min.X + nameWidth + margin
	room := c.Max.X - x
	for _, s := range scales {
		room -= s.textWidth + padding
	}
	length := max(room/vg.Length(len(panels)), 1)
	for j, p := range panels {
		write(c, strongText, x, c.Max.Y-6, draw.XLeft, p.title)
		write(c, smallText, x, c.Max.Y-18, draw.XLeft, p.unit)
		at := func(v float64) vg.Length { return length * vg.Length(v/scales[j].top) }
		for i, r := range rows {
			b, y := p.bar(r.Row), middle(i)
			if b.peak > 0 {
				fill(c, sky, rectangle(x, y-barHeight/2, at(b.peak), barHeight))
			}
			if b.value > 0 {
				fill(c, p.colour, rectangle(x, y-barHeight/2, max(at(b.value), 1), barHeight))
			}
			if b.least < b.most {
				c.StrokeLine2(draw.LineStyle{Color: ink, Width: 1}, x+at(b.least), y, x+at(b.most), y)
			}
			write(c, bodyText, x+at(b.end())+4, y, draw.XLeft, b.text)
		}
		c.StrokeLine2(draw.LineStyle{Color: grey, Width: 0.5}, x, c.Min.Y, x, c.Max.Y-barPitch)
		x += length + scales[j].textWidth + padding
	}
}
