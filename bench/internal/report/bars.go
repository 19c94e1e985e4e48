package report

import (
	"image/color"

	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

const (
	barPitch     vg.Length = 28
	barHeight    vg.Length = 14
	maxNameWidth vg.Length = 170
)

// bar is one value of a panel. Its line runs from low to high, and its pale part to peak.
type bar struct {
	value, low, high, peak float64
	text                   string
	colour                 color.Color
}

func (b bar) end() float64 { return max(b.value, b.high, b.peak) }

// panel is bars on one scale.
type panel struct {
	title, unit string
	bars        []bar
	// top is the greatest value, and textWidth the longest text.
	top       float64
	textWidth vg.Length
}

func (p *panel) add(b bar) {
	p.bars, p.top, p.textWidth = append(p.bars, b), max(p.top, b.end(), 1e-9), max(p.textWidth, bodyText.Width(b.text))
}

// drawBars draws panels side by side, with a row for each name, from their bar of index first.
func drawBars(c draw.Canvas, names [][]string, nameWidth vg.Length, panels []panel, first int) {
	middle := func(i int) vg.Length { return c.Max.Y - barPitch*(vg.Length(i)+1.5) }
	for i, lines := range names {
		c.StrokeLine2(draw.LineStyle{Color: faint, Width: 0.5}, c.Min.X, middle(i)+barPitch/2, c.Max.X, middle(i)+barPitch/2)
		write(c, bodyText, c.Min.X, middle(i), draw.XLeft, lines...)
	}
	const padding = 14 // of a panel's text
	x := c.Min.X + nameWidth + margin
	room := c.Max.X - x
	for _, p := range panels {
		room -= p.textWidth + padding
	}
	length := max(room/vg.Length(len(panels)), 1)
	for _, p := range panels {
		write(c, strongText, x, c.Max.Y-6, draw.XLeft, p.title)
		write(c, smallText, x, c.Max.Y-18, draw.XLeft, p.unit)
		at := func(v float64) vg.Length { return length * vg.Length(v/p.top) }
		for i, b := range p.bars[first:][:len(names)] {
			y := middle(i)
			if b.peak > 0 {
				fill(c, sky, rectangle(x, y-barHeight/2, at(b.peak), barHeight))
			}
			if b.value > 0 {
				fill(c, b.colour, rectangle(x, y-barHeight/2, max(at(b.value), 1), barHeight))
			}
			if b.low < b.high {
				c.StrokeLine2(draw.LineStyle{Color: ink, Width: 1}, x+at(b.low), y, x+at(b.high), y)
			}
			write(c, bodyText, x+at(b.end())+4, y, draw.XLeft, b.text)
		}
		c.StrokeLine2(draw.LineStyle{Color: grey, Width: 0.5}, x, c.Min.Y, x, c.Max.Y-barPitch)
		x += length + p.textWidth + padding
	}
}
