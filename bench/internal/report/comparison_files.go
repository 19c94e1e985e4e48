package report

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// The limits of a comparison that is read. One of every measure and path, for 100 rounds, takes under 1 MiB.
const (
	maxComparisonBytes = 4 << 20
	maxListed          = 64 // measures, paths of one, targets or warnings
)

func readComparison(r io.Reader) (record.Comparison, error) {
	return decode[record.Comparison](r, maxComparisonBytes, record.Compare, func(h fileHead) error {
		switch {
		case h.Version < 1 || h.Benchmark != record.Compare:
			return errors.New("the file is not the result of a comparison: " + cure(record.Compare))
		case h.Version > record.Version:
			return h.tooNew()
		}
		longest := max(len(h.Measures), len(h.Targets), len(h.Warnings))
		for _, m := range h.Measures {
			longest = max(longest, len(m.Paths))
		}
		if longest > maxListed {
			return fmt.Errorf("the result lists %d measures, paths, targets or warnings, and the most is %d", longest, maxListed)
		}
		return nil
	})
}

// comparisonCSV writes a line for each figure of each path, in the JSON's names and units.
func comparisonCSV(w io.Writer, r record.Comparison) error {
	lines := [][]string{{"measure", "path", "figure", "median", "min", "max", "rounds", "settings", "kernel", "cpu", "cores", "started", "program"}}
	for _, m := range r.Measures {
		for _, o := range m.Paths {
			for _, g := range pathMetrics {
				if s, ok := o.Figures[g.figure]; ok {
					lines = append(lines, []string{
						escapeFormula(m.Name), escapeFormula(string(o.Path)), string(g.figure), exact(s.Median), exact(s.Min), exact(s.Max), strconv.Itoa(len(s.Runs)),
						escapeFormula(o.Settings), escapeFormula(r.Machine.Kernel), escapeFormula(r.Machine.CPU), strconv.Itoa(r.Machine.Cores), r.Started.Format(time.RFC3339), escapeFormula(r.Program),
					})
				}
			}
		}
	}
	return csv.NewWriter(w).WriteAll(lines)
}
