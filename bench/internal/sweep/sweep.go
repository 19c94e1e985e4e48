// Package sweep runs cases in order, with their repeats, and searches for the smallest fixed SRQ.
package sweep

import (
	"context"
	"fmt"
	"math"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/srq"
)

// Runner runs a case once.
type Runner func(context.Context, record.Case) (record.Trial, error)

// Run returns a row for each case. With an error, it returns those that have run at least once.
func Run(ctx context.Context, cases []record.Case, run Runner) ([]record.Row, error) {
	s := &sweep{run: run, done: map[record.Case]record.Row{}}
	var err error
	for rest := cases; len(rest) > 0 && err == nil; {
		n := 1
		for n < len(rest) && load(rest[n]) == load(rest[0]) {
			n++
		}
		err = s.compare(ctx, rest[:n])
		rest = rest[n:]
	}
	rows := []record.Row{}
	for _, c := range cases {
		if row, ok := s.done[c]; ok {
			rows = append(rows, row)
		}
	}
	return rows, err
}

type sweep struct {
	run  Runner
	done map[record.Case]record.Row
}

// load returns c without the receiver's settings.
func load(c record.Case) record.Case {
	c.Profile, c.Policy, c.SRQSize, c.SRQMemory, c.RNRTimer, c.RNRRetry = "", "", 0, 0, 0, 0
	return c
}

// compare runs cases of one load. They take turns, so that a machine whose speed drifts favours none.
func (s *sweep) compare(ctx context.Context, cases []record.Case) error {
	trials := make([][]record.Trial, len(cases))
	for range cases[0].Repeats {
		for i, c := range cases {
			if c.Profile == record.Smallest {
				continue
			}
			t, err := s.run(ctx, c)
			if err != nil {
				return err
			}
			trials[i] = append(trials[i], t)
			row := record.NewRow(c, trials[i])
			if n := len(trials[i]); n < c.Repeats {
				row.Note = fmt.Sprintf("cut short after %d of its %d runs", n, c.Repeats)
			}
			s.done[c] = row
		}
	}
	for _, c := range cases {
		if c.Profile == record.Smallest {
			row, err := s.search(ctx, c)
			if err != nil {
				return err
			}
			s.done[c] = row
		}
	}
	return nil
}

// repeat runs all of a case's repeats, unless their mean RNR NAKs are bound to pass limit.
func (s *sweep) repeat(ctx context.Context, c record.Case, limit float64) (record.Row, error) {
	var trials []record.Trial
	for naks := 0.0; len(trials) < c.Repeats && naks <= limit*float64(c.Repeats); {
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
	// Where nothing piled up to go by, it starts at blindSize and takes longer steps.
	blindSize, blindStep = 16, 4

	maxBuffers = arg.MaxSRQMemory / srq.SlotSize
)

// search starts from the most messages that piled up under Windows, which is what
// would have been enough for those very runs. It steps down while a size does as
// well as Windows, or up until one does, and then narrows what lies between.
func (s *sweep) search(ctx context.Context, c record.Case) (_ record.Row, err error) {
	like := c
	like.Profile, like.Policy = record.Windows, srq.Windows
	windows, ok := s.done[like]
	if !ok {
		if windows, err = s.repeat(ctx, like, math.Inf(1)); err != nil {
			return record.Row{}, err
		}
	}
	allowed, size, step := windows.Figures[record.RNRNaks].Mean, blindSize, float64(blindStep)
	if backlog := windows.Figures[record.PeakBacklog]; backlog != nil && backlog.Max > 0 {
		size, step = min(int(backlog.Max), maxBuffers), searchStep
	}

	var best, last record.Row
	var tried []record.Attempt
	var tooFew, enough int // the nearest sizes on either side of the answer, or 0
	for size <= maxBuffers && (len(tried) < searchSteps || tooFew > 0 && enough > 0) {
		c.SRQSize, c.SRQMemory = size, max(like.SRQMemory, int64(size)*srq.SlotSize)
		if last, err = s.repeat(ctx, c, allowed); err != nil {
			return record.Row{}, err
		}
		naks := last.Figures[record.RNRNaks].Mean
		tried = append(tried, record.Attempt{SRQSize: size, RNRNaks: naks})
		if naks <= allowed {
			enough, best = size, last
		} else {
			tooFew = size
		}
		switch {
		case enough == 0:
			size = int(math.Ceil(float64(size) * step))
		case tooFew >= int(float64(enough)/searchStep):
			best.Search = tried
			return best, nil
		case tooFew == 0:
			size = max(1, int(float64(size)/step))
		default:
			size = max(tooFew+1, int(math.Sqrt(float64(tooFew)*float64(enough))))
		}
	}
	last.Search, last.Note = tried, "the search ended early: no size that it tried did as well as windows"
	if enough > 0 {
		last.Note = "the search ended early: a smaller size may do"
	}
	return last, nil
}
