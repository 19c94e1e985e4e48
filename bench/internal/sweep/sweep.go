// Package sweep runs cases in order, with their repeats, and searches for the smallest fixed SRQ.
package sweep

import (
	"context"
	"fmt"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// Runner runs a case once.
type Runner func(context.Context, record.Case) (record.Trial, error)

// Run returns a row for each case. With an error, it returns those that have run at least once.
func Run(ctx context.Context, cases []record.Case, run Runner) ([]record.Row, error) {
	s := &sweep{run: run, done: map[record.Case]record.Row{}}
	var err error
	for rest := cases; len(rest) > 0 && err == nil; {
		n := 1
		for n < len(rest) && rest[n].Load() == rest[0].Load() && rest[n].Group == rest[0].Group {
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
