package report

import (
	"fmt"
	"html"
	"image/color"
	"iter"
	"math"
	"slices"
	"strings"

	xfont "golang.org/x/image/font"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

// Lengths are in points.
const (
	chartWidth vg.Length = 720
	margin     vg.Length = 12
	innerWidth           = chartWidth - 2*margin
	lineHeight vg.Length = 13
)

// The colours that carry meaning are Okabe and Ito's, which colour-blind readers can tell apart.
var (
	blue       = color.RGBA{0x00, 0x72, 0xb2, 0xff}
	sky        = color.RGBA{0x56, 0xb4, 0xe9, 0xff}
	green      = color.RGBA{0x00, 0x9e, 0x73, 0xff}
	orange     = color.RGBA{0xe6, 0x9f, 0x00, 0xff}
	vermillion = color.RGBA{0xd5, 0x5e, 0x00, 0xff}
	purple     = color.RGBA{0xcc, 0x79, 0xa7, 0xff}

	ink   = color.RGBA{0x1f, 0x23, 0x28, 0xff}
	grey  = color.RGBA{0x59, 0x63, 0x6e, 0xff}
	pale  = color.RGBA{0xaf, 0xb8, 0xc1, 0xff}
	faint = color.RGBA{0xe4, 0xe7, 0xeb, 0xff}
)

var (
	titleText  = textStyle(13, xfont.WeightBold, ink)
	strongText = textStyle(10, xfont.WeightBold, ink)
	bodyText   = textStyle(10, xfont.WeightNormal, ink)
	smallText  = textStyle(9, xfont.WeightNormal, grey)
)

func textStyle(size vg.Length, weight xfont.Weight, c color.Color) text.Style {
	return text.Style{Color: c, Font: font.Font{Typeface: "Liberation", Variant: "Sans", Weight: weight, Size: size}, Handler: plot.DefaultTextHandler}
}

// chart is one picture.
type chart struct {
	kind     string // in its file's name
	title    string
	settings string
	// caption says how to read it.
	caption string
	height  vg.Length
	draw    func(draw.Canvas)
}

// svg draws c between its title and its origin, so that it can stand alone.
func (c chart) svg(o origin) string {
	type line struct {
		style text.Style
		text  string
	}
	lines := func(style text.Style, paragraphs ...string) (out []line) {
		for _, p := range paragraphs {
			for _, s := range wrap(p, within(style, innerWidth)) {
				out = append(out, line{style, s})
			}
		}
		return out
	}
	warning := textStyle(9, xfont.WeightBold, ink)
	above := slices.Concat(lines(titleText, c.title), lines(smallText, c.settings))
	below := slices.Concat(lines(warning, o.Warnings...), lines(smallText, o.Machines...))
	height := c.height + 4*margin
	for _, l := range slices.Concat(above, below) {
		height += l.style.Font.Size + 3
	}

	image := vgsvg.New(chartWidth, height)
	canvas := draw.New(image)
	fill(canvas, color.White, canvas.Rectangle)
	y := height - margin
	put := func(lines []line) {
		for _, l := range lines {
			write(canvas, l.style, margin, y-l.style.Font.Size/2, draw.XLeft, l.text)
			y -= l.style.Font.Size + 3
		}
	}
	put(above)
	c.draw(part(canvas, margin, y-margin-c.height, innerWidth, c.height))
	y -= c.height + 2*margin
	put(below)

	var out strings.Builder
	_, _ = image.WriteTo(&out) // a Builder cannot fail
	_, root, _ := strings.Cut(out.String(), "<svg ")
	attributes, body, _ := strings.Cut(root, ">")
	// The font is named once, with others of the same widths for readers who lack it.
	body = strings.ReplaceAll(body, `style="font-family:Liberation Sans;font-variant:none;`, `style="`)
	return fmt.Sprintf(`<svg role="img" font-family="Liberation Sans, Arial, Helvetica, sans-serif" %s><title>%s</title><desc>%s</desc>%s`,
		attributes, html.EscapeString(c.title), html.EscapeString(c.caption), body)
}

func within(style text.Style, width vg.Length) func(string) bool {
	return func(s string) bool { return style.Width(s) <= width }
}

func rectangle(x, y, width, height vg.Length) vg.Rectangle {
	return vg.Rectangle{Min: vg.Point{X: x, Y: y}, Max: vg.Point{X: x + width, Y: y + height}}
}

// part returns the piece of c whose lower left corner is at x, y.
func part(c draw.Canvas, x, y, width, height vg.Length) draw.Canvas {
	return draw.Canvas{Canvas: c.Canvas, Rectangle: rectangle(x, y, width, height)}
}

func fill(c draw.Canvas, colour color.Color, r vg.Rectangle) {
	c.SetColor(colour)
	c.Fill(r.Path())
}

// write draws lines of text, with their middle at the height y.
func write(c draw.Canvas, style text.Style, x, y vg.Length, align text.XAlignment, lines ...string) {
	size := style.Font.Size
	face := style.Handler.Cache().Lookup(style.Font, size)
	c.SetColor(style.Color)
	for i, line := range lines {
		rise := (vg.Length(len(lines)-1)/2 - vg.Length(i)) * (size + 2)
		c.FillString(face, vg.Point{X: x + vg.Length(align)*style.Width(line), Y: y + rise - size*0.35}, line)
	}
}

// rowName returns the label of r in at most n lines of the given width.
func rowName(r row, width vg.Length, n int) []string {
	lines := wrap(r.label, within(bodyText, width))
	if len(lines) > n {
		lines = append(lines[:n-1], fmt.Sprintf("… (row %d)", r.number))
	}
	for i, line := range lines {
		lines[i] = clip(line, nameLength)
	}
	return lines
}

// evenly shares rows out among as few charts as can hold them.
func evenly(rows []row, limit int) iter.Seq[[]row] {
	charts := (len(rows)-1)/limit + 1
	return slices.Chunk(rows, max(1, (len(rows)+charts-1)/charts))
}

// drawable returns v within what an axis can show.
func drawable(v float64) float64 {
	if math.IsNaN(v) {
		return 0
	}
	return min(max(v, 0), 1e15)
}

// roundTicks returns up to n steps of 1, 2 or 5 times a power of ten, from zero to top or just past it.
func roundTicks(top float64, n int) plot.ConstantTicks {
	if top < 1e-6 {
		top = 1
	}
	power := math.Pow(10, math.Floor(math.Log10(top/float64(n))))
	step := power
	for _, factor := range []float64{2, 5, 10} {
		if step*float64(n) < top {
			step = factor * power
		}
	}
	var ticks plot.ConstantTicks
	for i := range int(math.Ceil(top/step)) + 1 {
		ticks = append(ticks, plot.Tick{Value: float64(i) * step, Label: count(float64(i) * step)})
	}
	return ticks
}

// newPlot returns a plot whose axes run from their first tick to their last.
func newPlot(x, y plot.ConstantTicks) *plot.Plot {
	p := plot.New()
	p.BackgroundColor = nil
	for axis, ticks := range map[*plot.Axis]plot.ConstantTicks{&p.X: x, &p.Y: y} {
		axis.Min, axis.Max, axis.Tick.Marker = ticks[0].Value, ticks[len(ticks)-1].Value, ticks
		axis.Padding, axis.Tick.Length, axis.Label.Padding = 0, 3, 4
		axis.Color, axis.Tick.Color = grey, grey
		axis.Tick.Label.Font, axis.Tick.Label.Color = smallText.Font, grey
		axis.Label.TextStyle.Font, axis.Label.TextStyle.Color = bodyText.Font, ink
	}
	return p
}
