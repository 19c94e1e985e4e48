package report

import (
	"image/color"
	"math"
	"slices"
	"strconv"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// curveStyles differ in both colour and dashes.
var curveStyles = []draw.LineStyle{
	curveStyle(vermillion), curveStyle(orange, 7, 2), curveStyle(blue), curveStyle(green, 2, 2),
	curveStyle(purple, 7, 2, 2, 2), curveStyle(sky, 4, 3), curveStyle(ink, 1, 2), curveStyle(grey, 12, 3),
}

func curveStyle(c color.Color, dashes ...vg.Length) draw.LineStyle {
	return draw.LineStyle{Color: c, Width: 1.6, Dashes: dashes}
}

// tail returns the distribution of r as nines against the logarithm of seconds.
func tail(r record.Row) plotter.XYs {
	var points plotter.XYs
	for _, q := range r.Latency {
		if q.Fraction >= 0 && q.Fraction < 1 && q.Seconds > 0 {
			points = append(points, plotter.XY{X: min(-math.Log10(1-q.Fraction), 8), Y: min(max(math.Log10(q.Seconds), -8), 4)})
		}
	}
	return points
}

// latencies returns the distributions of g, a few to a chart, all on the same axes.
func latencies(g group) []chart {
	rows := slices.DeleteFunc(slices.Clone(g.rows), func(r row) bool { return len(tail(r.Row)) < 2 })
	nines, low, high := 1.0, math.Inf(1), math.Inf(-1)
	for _, r := range rows {
		for _, p := range tail(r.Row) {
			nines, low, high = max(nines, p.X+0.05), min(low, p.Y), max(high, p.Y)
		}
	}
	var charts []chart
	for rows := range evenly(rows, len(curveStyles)) {
		charts = append(charts, chart{
			kind: "latency", title: "latency",
			caption: "Each curve gives the round trip within which that share of the answered probes came back, over all repeats. " +
				"Lower is better, and the tail is to the right. A curve ends where there are too few probes to tell more.",
			height: 250,
			draw:   func(c draw.Canvas) { drawLatency(c, rows, nines, decadeTicks(low, high)) },
		})
	}
	return charts
}

func nineTicks(nines float64) plot.ConstantTicks {
	ticks := plot.ConstantTicks{{Value: 0, Label: "0%"}, {Value: math.Log10(2), Label: "50%"}}
	for n := 1; float64(n) <= nines; n++ {
		share := 100 - math.Pow10(2-n)
		ticks = append(ticks, plot.Tick{Value: float64(n), Label: strconv.FormatFloat(share, 'f', max(0, n-2), 64) + "%"})
	}
	return ticks
}

func decadeTicks(low, high float64) plot.ConstantTicks {
	var ticks plot.ConstantTicks
	for n := int(math.Floor(low)); n <= int(math.Floor(high))+1; n++ {
		label := count(math.Pow10(n)) + "s"
		if n < 0 {
			label = time.Duration(math.Pow10(n + 9)).String()
		}
		ticks = append(ticks, plot.Tick{Value: float64(n), Label: label})
	}
	return ticks
}

func drawLatency(c draw.Canvas, rows []row, nines float64, y plot.ConstantTicks) {
	const keyWidth, sample, pitch = 220, 26, 30
	p := newPlot(nineTicks(nines), y)
	p.X.Max = nines
	p.X.Label.Text, p.Y.Label.Text = "share of answered probes", "round trip"
	grid := draw.LineStyle{Color: faint, Width: 0.5}
	p.Add(&plotter.Grid{Vertical: grid, Horizontal: grid})
	for i, r := range rows {
		p.Add(&plotter.Line{XYs: tail(r.Row), LineStyle: curveStyles[i]})
		if lost, _ := metricOf(record.ProbesLost).stat(r.Row); lost.Mean > 0 {
			r.label += " (" + count(lost.Mean) + "% lost)"
		}
		left, middle := c.Max.X-keyWidth+margin, c.Max.Y-pitch*(vg.Length(i)+0.5)
		c.StrokeLine2(curveStyles[i], left, middle, left+sample, middle)
		write(c, bodyText, left+sample+6, middle, draw.XLeft, rowName(r, keyWidth-margin-sample-6, 2)...)
	}
	p.Draw(draw.Crop(c, 0, -keyWidth, 0, 0))
}
