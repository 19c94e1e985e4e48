package report

import (
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// In characters, the width of a terminal or of the page, and the space between columns.
const (
	tableWidth = 120
	gutter     = 2
)

// block is one table of a group. A group takes as many as its columns need.
type block []column

type column struct {
	Head  head
	Cells []cell
	// Setting is false for figures.
	Setting bool
	// First marks the start of a topic.
	First bool
}

type cell struct {
	Text    string
	Spread  string // empty if there is none
	Trouble bool
}

// blocks lays out the group in tables that fit, and keeps
// each topic whole if it can. Every table starts with what names the rows.
func (g group) blocks() []block {
	names := block{
		g.column(head{"", "#"}, func(r row) string { return strconv.Itoa(r.number) }),
		g.column(head{"", "profile"}, func(r row) string { return name(r.Case.Profile) }),
	}
	var keys, others block
	for _, s := range settings {
		c := g.column(s.head, func(r row) string { return s.value(r.Case) })
		if slices.Contains(g.keys, s) {
			keys = append(keys, c)
		} else if s.varies(g.cases) {
			others = append(others, c)
		}
	}
	if slices.Concat(names, keys).width() <= tableWidth*2/5 {
		names = append(names, keys...)
	} else {
		others = append(keys, others...)
	}
	parts := []block{others}
	for _, t := range topics {
		parts = append(parts, g.figures(t))
	}

	blocks := []block{slices.Clone(names)}
	for _, part := range parts {
		for i, c := range part {
			c.First = i == 0
			next := block{c}
			if c.First {
				next = part
			}
			if last := blocks[len(blocks)-1]; len(last) > len(names) && slices.Concat(last, next).width() > tableWidth {
				blocks = append(blocks, slices.Clone(names))
			}
			blocks[len(blocks)-1] = append(blocks[len(blocks)-1], c)
		}
	}
	return blocks
}

func (g group) column(h head, text func(row) string) column {
	c := column{Head: h, Setting: true}
	for _, r := range g.rows {
		c.Cells = append(c.Cells, cell{Text: text(r)})
	}
	return c
}

// figures returns the columns of t that some row knows.
func (g group) figures(t topic) block {
	var b block
	for _, m := range t.metrics {
		means, spreads := column{Head: m.head}, column{Head: head{"goodput", "min..max"}}
		for _, r := range g.rows {
			s, _ := m.stat(r.Row)
			c, spread := cell{Text: m.mean(r.Row), Trouble: m.trouble && s.Mean != 0}, m.spread(r.Row)
			if spread != unknown {
				c.Spread = spread
			}
			means.Cells, spreads.Cells = append(means.Cells, c), append(spreads.Cells, cell{Text: spread})
		}
		b = append(b, means)
		if m.figure == record.Goodput {
			b = append(b, spreads)
		}
	}
	return slices.DeleteFunc(b, column.empty)
}

func (c column) empty() bool {
	return !slices.ContainsFunc(c.Cells, func(c cell) bool { return c.Text != unknown })
}

func (c column) width() int {
	width := max(utf8.RuneCountInString(c.Head.Top), utf8.RuneCountInString(c.Head.Bottom))
	for _, cell := range c.Cells {
		width = max(width, utf8.RuneCountInString(cell.Text))
	}
	return width
}

func (b block) width() int {
	width := -gutter
	for _, c := range b {
		width += gutter + c.width()
	}
	return width
}
