package report

import (
	"cmp"
	"image/color"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

const (
	timelinesPerChart           = 8
	timelinePitch     vg.Length = 92
	timelineHead      vg.Length = 30
	// maxPoints is about one for each point of a panel's width.
	maxPoints = 150
)

// series is one line of a timeline.
type series struct {
	name   string
	colour color.Color
	value  func(record.Sample) (v float64, known bool)
}

type timePanel struct {
	title  string
	series []series
}

var timePanels = []timePanel{
	{"Memory, MiB", []series{
		{"SRQ memory", blue, func(s record.Sample) (float64, bool) { return float64(s.MemoryBytes) / mebibyte, true }},
		{"open windows", orange, func(s record.Sample) (float64, bool) { return float64(s.OpenWindowBytes) / mebibyte, true }},
	}},
	{"Buffers", []series{
		{"posted", blue, func(s record.Sample) (float64, bool) { return float64(s.Posted), true }},
		{"backlog", vermillion, func(s record.Sample) (float64, bool) { return float64(s.Backlog), true }},
	}},
	{"RNR NAKs", []series{
		{"sent so far", vermillion, func(s record.Sample) (float64, bool) {
			if s.RNRNaks == nil {
				return 0, false
			}
			return float64(*s.RNRNaks), true
		}},
	}},
}

// points returns the line of s through a timeline. It is thinned, and keeps the peaks.
func (s series) points(timeline []record.Sample) plotter.XYs {
	var all, kept plotter.XYs
	for _, sample := range timeline {
		if v, known := s.value(sample); known {
			all = append(all, plotter.XY{X: drawable(sample.Seconds), Y: drawable(v)})
		}
	}
	for near := range slices.Chunk(all, len(all)/maxPoints+1) {
		p := slices.MaxFunc(near, byHeight)
		if n := len(kept); n > 1 && kept[n-1].Y == p.Y && kept[n-2].Y == p.Y {
			kept = kept[:n-1]
		}
		kept = append(kept, p)
	}
	return kept
}

func byHeight(a, b plotter.XY) int { return cmp.Compare(a.Y, b.Y) }

// timelines returns a line of panels for each row of g, all on the same axes.
func timelines(g group, level record.Level) []chart {
	rows := slices.DeleteFunc(slices.Clone(g.rows), func(r row) bool { return len(r.Timeline) < 2 })
	panels := slices.Clone(timePanels)
	if level == record.Verbs { // which has no windows
		panels[0].series = panels[0].series[:1]
	}
	var end float64
	tops := make([]float64, len(panels))
	for _, r := range rows {
		for _, sample := range r.Timeline {
			end = max(end, drawable(sample.Seconds))
			for i, p := range panels {
				for _, s := range p.series {
					v, _ := s.value(sample)
					tops[i] = max(tops[i], drawable(v))
				}
			}
		}
	}
	var charts []chart
	for rows := range evenly(rows, timelinesPerChart) {
		charts = append(charts, chart{
			kind: "timeline", title: "the receiver over time",
			caption: "The first repeat of each row, with one scale down each column. The backlog is messages that wait for delivery: " +
				"when it reaches the posted buffers, RNR NAKs rise. On one machine, grey bands are stalls, as told by gaps between samples; the lines cross them straight, since a stalled receiver cannot be asked.",
			height: timelineHead + timelinePitch*vg.Length(len(rows)) + lineHeight,
			draw:   func(c draw.Canvas) { drawTimelines(c, rows, panels, end, tops) },
		})
	}
	return charts
}

func drawTimelines(c draw.Canvas, rows []row, panels []timePanel, end float64, tops []float64) {
	const nameWidth vg.Length = 112
	width := (innerWidth - nameWidth) / vg.Length(len(panels))
	bottom := func(i int) vg.Length { return c.Max.Y - timelineHead - timelinePitch*vg.Length(i+1) }
	for i, r := range rows {
		write(c, bodyText, c.Min.X, bottom(i)+timelinePitch/2, draw.XLeft, rowName(r, nameWidth, 6)...)
	}
	for j, panel := range panels {
		var data draw.Canvas
		for i, r := range rows {
			p := newPlot(roundTicks(end, 6), roundTicks(max(tops[j], 3), 3))
			if end > 0 {
				p.X.Max = end
			}
			p.Add(stallsOf(r.Row), &plotter.Grid{Horizontal: draw.LineStyle{Color: faint, Width: 0.5}})
			var peaks []string
			for _, s := range panel.series {
				points := s.points(r.Timeline)
				if len(points) == 0 {
					peaks = append(peaks, "unknown")
					continue
				}
				p.Add(&plotter.Line{XYs: points, LineStyle: draw.LineStyle{Color: s.colour, Width: 1.1}})
				peaks = append(peaks, count(slices.MaxFunc(points, byHeight).Y))
			}
			area := part(c, c.Min.X+nameWidth+width*vg.Length(j)+6, bottom(i), width-6, timelinePitch-lineHeight)
			p.Draw(area)
			data = p.DataCanvas(area)
			write(c, smallText, data.Max.X, data.Max.Y+7, draw.XRight, "peak "+strings.Join(peaks, " / "))
		}
		write(c, strongText, data.Min.X, c.Max.Y-6, draw.XLeft, panel.title)
		write(c, smallText, data.Center().X, c.Min.Y+lineHeight/2, draw.XCenter, "seconds")
		x, y := data.Min.X, c.Max.Y-19
		for _, s := range panel.series {
			c.StrokeLine2(draw.LineStyle{Color: s.colour, Width: 2}, x, y, x+10, y)
			write(c, smallText, x+13, y, draw.XLeft, s.name)
			x += 21 + smallText.Width(s.name)
		}
	}
}

// stalls shades stretches of time.
type stalls []struct{ from, to float64 }

// stallsOf returns the gaps in a timeline that are about as long as a stall, if those stand out from the rest.
func stallsOf(r record.Row) stalls {
	if r.Case.Traffic == record.Send {
		return nil // between two hosts the samples go on through a stall, so a gap is something else
	}
	var gaps []float64
	for i, s := range r.Timeline[1:] {
		gaps = append(gaps, s.Seconds-r.Timeline[i].Seconds)
	}
	usual := slices.Sorted(slices.Values(gaps))[len(gaps)/4]
	if float64(r.Case.Stall) <= 2*max(usual, 0) {
		return nil
	}
	var found stalls
	for i, gap := range gaps {
		if gap >= 0.75*float64(r.Case.Stall) { // a sample's time is not exact
			found = append(found, struct{ from, to float64 }{drawable(r.Timeline[i].Seconds), drawable(r.Timeline[i+1].Seconds)})
		}
	}
	return found
}

// Plot implements [plot.Plotter].
func (s stalls) Plot(c draw.Canvas, p *plot.Plot) {
	x, _ := p.Transforms(&c)
	for _, stall := range s {
		fill(c, faint, rectangle(x(stall.from), c.Min.Y, x(stall.to)-x(stall.from), c.Size().Y))
	}
}
