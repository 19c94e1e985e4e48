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
	Sweep      = Formats[record.Result]{Read, JSON, CSV, HTML, Table, Plots}
	Comparison = Formats[record.Comparison]{
		Read: readComparison, JSON: encode[record.Comparison], CSV: comparisonCSV,
		HTML:  func(w io.Writer, r record.Comparison) error { return comparisonDocument(r).html(w) },
		Table: func(w io.Writer, r record.Comparison) error { return comparisonDocument(r).table(w) },
		Plots: func(dir string, r record.Comparison) error { return comparisonDocument(r).plots(dir) },
	}
)
