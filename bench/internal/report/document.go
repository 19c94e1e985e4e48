package report

import (
	"io"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// Formats is the ways to read and write one kind of result.
type Formats[R any] struct {
	Read                   func(io.Reader) (R, error)
	JSON, CSV, HTML, Table func(io.Writer, R) error
	Plots                  func(dir string, r R) error
}

// The formats of `bench rnr` and of `bench compare`.
var (
	Sweep      = formats(readSweep, sweepJSON, sweepCSV, sweepDocument)
	Comparison = formats(readComparison, encode[record.Comparison], comparisonCSV, comparisonDocument)
)

func formats[R saved](read func(io.Reader) (R, error), json, csv func(io.Writer, R) error, show func(R) document) Formats[R] {
	return Formats[R]{
		Read: read, JSON: json, CSV: csv,
		HTML:  func(w io.Writer, r R) error { return show(r).html(w) },
		Table: func(w io.Writer, r R) error { return show(r).table(w) },
		Plots: func(dir string, r R) error { return show(r).plots(dir) },
	}
}

// document is a result as people read it. It becomes text for a terminal, a page, or files of plots.
type document struct {
	origin
	Legend   string
	Sections []section
	Terms    []term
	Advice   []record.Advice
}

type section struct {
	Heading string // may be empty
	// Lead stands before the tables, and Notes after them.
	Lead   string
	Blocks []block
	Notes  []string
	// charts has those of one kind together. They are made only if they are to be drawn.
	charts func() [][]chart
}

type term struct{ Name, Meaning string }
