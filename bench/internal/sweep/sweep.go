// Package sweep runs cases in order, with their repeats, and searches for the smallest fixed SRQ.
package sweep

import (
	"context"
	"math"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/arg"
	"github.com/ipoibd/ipoibd/srq"
)

// Runner runs a case once.
type Runner func(context.Context, record.Case) (record.Trial, error)

// Run returns a row for each case. With an error, it returns the rows that were finished.
func Run(ctx context.Context, cases []record.Case, run Runner) ([]record.Row, error) {
	s := &sweep{run: run, done: map[record.Case]record.Row{}}
	rows := []record.Row{}
	for _, c := range cases {
		row, err := s.row(ctx, c)
		if err != nil {
			return rows, err
		}
		rows = append(rows, row)
	}
	return rows, nil
}

type sweep struct {
	run  Runner
	done map[record.Case]record.Row
}

func (s *sweep) row(ctx context.Context, c record.Case) (row record.Row, err error) {
	if row, ok := s.done[c]; ok {
		return row, nil
	}
	if c.Profile == record.Smallest {
		return s.search(ctx, c)
	}
	if row, err = s.repeat(ctx, c, math.Inf(1)); err == nil {
		s.done[c] = row
	}
	return row, err
}

// repeat runs all of a case's repeats, unless their mean RNR NAKs are bound to pass most.
func (s *sweep) repeat(ctx context.Context, c record.Case, most float64) (record.Row, error) {
	var trials []record.Trial
	for naks := 0.0; len(trials) < c.Repeats && naks <= most*float64(c.Repeats); {
		t, err := s.run(ctx, c)
		if err != nil {
			return record.Row{}, err
		}
		trials, naks = append(trials, t), naks+t.Figures[record.RNRNaks]
	}
	return record.NewRow(c, trials), nil
}

const (
	// searchStep is how closely the search finds the size, and searchSteps how far it looks.
	searchStep  = 1.2
	searchSteps = 8
	mostBuffers = arg.MostSRQMemory / srq.SlotSize
)

// search starts from the most messages that piled up under Windows, which is what
// would have been enough for those very runs. It steps down while a size does as
// well as Windows, or up until one does.
func (s *sweep) search(ctx context.Context, c record.Case) (record.Row, error) {
	like := c
	like.Profile, like.Policy = record.Windows, srq.Windows
	windows, err := s.row(ctx, like)
	if err != nil {
		return record.Row{}, err
	}
	allowed, size := windows.Figures[record.RNRNaks].Mean, 1
	if backlog := windows.Figures[record.PeakBacklog]; backlog != nil {
		size = min(max(1, int(backlog.Max)), mostBuffers)
	}

	var best, last record.Row
	var tried []record.Attempt
	found := false
	for len(tried) < searchSteps && size <= mostBuffers {
		c.SRQSize, c.SRQMemory = size, max(like.SRQMemory, int64(size)*srq.SlotSize)
		if last, err = s.repeat(ctx, c, allowed); err != nil {
			return record.Row{}, err
		}
		naks := last.Figures[record.RNRNaks].Mean
		tried = append(tried, record.Attempt{SRQSize: size, RNRNaks: naks})
		enough := naks <= allowed
		if enough {
			best = last
		}
		// The answer lies between two neighbouring steps that differ.
		if len(tried) > 1 && enough != found || enough && size == 1 {
			best.Search = tried
			return best, nil
		}
		if found = enough; enough {
			size = int(float64(size) / searchStep)
		} else {
			size = int(math.Ceil(float64(size) * searchStep))
		}
	}
	last.Search, last.Note = tried, "the search ended early: no size that it tried did as well as windows"
	if found {
		last.Note = "the search ended early: a smaller size may do"
	}
	return last, nil
}
