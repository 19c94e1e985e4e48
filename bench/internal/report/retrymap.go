package report

import (
	"cmp"
	"image/color"
	"slices"

	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	mapHead  vg.Length = 30
	mapPitch vg.Length = 56
)

// retryMap is rows that differ only in RNR timer and RNR retry.
type retryMap struct {
	cells   map[mapPlace]record.Row
	cases   []record.Case
	timers  []uint8
	retries []verbs.Retries
}

type mapPlace struct {
	timer uint8
	retry verbs.Retries
}

// retryMaps returns a map for each set of rows of g that crosses timers with retry counts.
func retryMaps(g group) []chart {
	var maps []*retryMap
	byRest := map[record.Case]*retryMap{}
	var best float64
	for _, r := range g.rows {
		rest := r.Case
		rest.Profile, rest.RNRTimer, rest.RNRRetry = "", 0, 0 // kernel and infinite are two columns of one map
		m := byRest[rest]
		if m == nil {
			m = &retryMap{cells: map[mapPlace]record.Row{}}
			byRest[rest], maps = m, append(maps, m)
		}
		m.cells[mapPlace{r.Case.RNRTimer, r.Case.RNRRetry}] = r.Row
		m.cases, m.timers, m.retries = append(m.cases, r.Case), append(m.timers, r.Case.RNRTimer), append(m.retries, r.Case.RNRRetry)
		best = max(best, figureBar(record.Goodput)(r.Row).value)
	}

	var charts []chart
	for _, m := range maps {
		slices.SortFunc(m.timers, func(a, b uint8) int { return cmp.Compare(a-1, b-1) }) // code 0 is the longest
		slices.Sort(m.retries)
		m.timers, m.retries = slices.Compact(m.timers), slices.Compact(m.retries)
		// Two profiles that happen to differ in both make no map.
		if len(m.timers) < 2 || len(m.retries) < 2 || len(m.cells) < 3 {
			continue
		}
		charts = append(charts, chart{
			kind: "timer-by-retry", title: "goodput and QP errors", settings: shared(m.cases),
			caption: "The deeper the blue, the more goodput. A bar at a cell's left edge marks settings that lost QPs. " +
				"A QP outlasts a stall if timer times retries is longer than the stall; a long timer pays for that by waiting after buffers are back.",
			height: mapHead + mapPitch*vg.Length(len(m.timers)),
			draw:   func(c draw.Canvas) { m.draw(c, best) },
		})
	}
	return charts
}

func (m *retryMap) draw(c draw.Canvas, best float64) {
	const nameWidth vg.Length = 76
	width := (innerWidth - nameWidth) / vg.Length(len(m.retries))
	left := func(j int) vg.Length { return c.Min.X + nameWidth + width*vg.Length(j) }
	write(c, strongText, c.Min.X, c.Max.Y-6, draw.XLeft, "RNR timer")
	write(c, smallText, c.Min.X, c.Max.Y-19, draw.XLeft, "code (time)")
	write(c, strongText, (left(0)+c.Max.X)/2, c.Max.Y-6, draw.XCenter, "RNR retry")
	for j, retry := range m.retries {
		write(c, bodyText, left(j)+width/2, c.Max.Y-20, draw.XCenter, retryText(retry))
	}
	for i, timer := range m.timers {
		bottom := c.Max.Y - mapHead - mapPitch*vg.Length(i+1)
		write(c, bodyText, c.Min.X, bottom+mapPitch/2, draw.XLeft, timerText(timer))
		for j, retry := range m.retries {
			if r, ok := m.cells[mapPlace{timer, retry}]; ok {
				drawMapCell(part(c, left(j)+1, bottom+1, width-2, mapPitch-2), r, best)
			}
		}
	}
}

func drawMapCell(c draw.Canvas, r record.Row, best float64) {
	goodput, lost := figureBar(record.Goodput)(r), errorBar(r)
	share := goodput.value / max(best, 1e-9)
	tint := func(full uint8) uint8 { return uint8(0xf6 - share*(0xf6-float64(full))) }
	fill(c, color.RGBA{tint(sky.R), tint(sky.G), tint(sky.B), 0xff}, c.Rectangle)
	detail := bodyText
	detail.Font.Size = 9
	lostStyle := detail
	if lost.value > 0 {
		fill(c, vermillion, rectangle(c.Min.X, c.Min.Y, 4, c.Size().Y))
		lostStyle.Font.Weight = strongText.Font.Weight
	}
	x, y := c.Center().X+2, c.Center().Y
	write(c, strongText, x, y+17, draw.XCenter, goodput.text+" Gb/s")
	write(c, lostStyle, x, y+5, draw.XCenter, "QP errors "+lost.text)
	write(c, detail, x, y-12, draw.XCenter, "wait "+metricOf(record.RNRWait).mean(r)+" ms", "p99 "+metricOf(record.P99).mean(r)+" ms")
}
