package sweep

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
)

// receiver draws RNR NAKs with any fixed SRQ below needed, and reports a backlog that may be well off.
func receiver(needed, backlog int, runs map[record.Profile]int) Runner {
	return func(_ context.Context, c record.Case) (record.Trial, error) {
		runs[c.Profile]++
		naks := 0
		if c.Policy == srq.Fixed {
			naks = max(0, needed-c.SRQSize)
		}
		return record.Trial{Figures: map[record.Figure]float64{record.RNRNaks: float64(naks), record.PeakBacklog: float64(backlog)}}, nil
	}
}

var (
	windows  = record.Case{Profile: record.Windows, Policy: srq.Windows, SRQSize: 256, Repeats: 3}
	smallest = record.Case{Profile: record.Smallest, Policy: srq.Fixed, SRQSize: 256, SRQMemory: 20000 * srq.SlotSize, Repeats: 3}
)

func TestSearchFindsTheSizeWithinAStep(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		needed := rapid.IntRange(1, 20000).Draw(t, "needed")
		backlog := rapid.IntRange(1, 20000).Draw(t, "backlog")
		if rapid.Bool().Draw(t, "no stall") {
			backlog = 0
		}
		runs := map[record.Profile]int{}
		rows, err := Run(context.Background(), []record.Case{smallest, windows}, receiver(needed, backlog, runs))
		if err != nil {
			t.Fatal(err)
		}
		row := rows[0]
		if size := row.Case.SRQSize; size < needed || float64(size) > searchStep*float64(needed)+1 || row.Note != "" {
			t.Fatalf("found %d (%s), by %v", size, row.Note, row.Search)
		}
		if n := len(row.Figures[record.RNRNaks].Runs); n != 3 || runs[record.Windows] != 3 {
			t.Fatalf("the row has %d repeats, and windows ran %d times", n, runs[record.Windows])
		}
	})
}

func TestSearchKeepsWithinTheMemory(t *testing.T) {
	runs := map[record.Profile]int{}
	rows, err := Run(context.Background(), []record.Case{smallest}, receiver(20001, 1000, runs))
	if row := rows[0]; err != nil || row.Case.SRQSize != 20000 || !strings.Contains(row.Note, "every fixed queue within 1.221GiB") || runs[record.Smallest] != 1 {
		t.Errorf("%v, after %v runs: %+v", err, runs, row)
	}
}

func TestOneNAKInAnyRepeatRulesASizeOut(t *testing.T) {
	for needed, found := range map[int]bool{500: true, 30000: false} {
		runs := map[int]int{}
		rows, err := Run(context.Background(), []record.Case{smallest}, func(_ context.Context, c record.Case) (record.Trial, error) {
			f := map[record.Figure]float64{record.RNRNaks: 0, record.PeakBacklog: 100}
			if runs[c.SRQSize]++; runs[c.SRQSize] == c.Repeats && c.SRQSize < needed {
				f[record.RNRNaks] = 1
			}
			return record.Trial{Figures: f}, nil
		})
		if row := rows[0]; err != nil || (row.Case.SRQSize >= needed) != found || (row.Note == "") != found {
			t.Errorf("needing %d: %v, %d buffers (%s)", needed, err, row.Case.SRQSize, row.Note)
		}
	}
}

func TestUncountedNAKsAreNotNone(t *testing.T) {
	rows, err := Run(context.Background(), []record.Case{smallest}, func(context.Context, record.Case) (record.Trial, error) { return record.Trial{}, nil })
	if err != nil || !strings.Contains(rows[0].Note, "no search") {
		t.Errorf("%v: %+v", err, rows)
	}
}

func TestErrorKeepsFinishedRows(t *testing.T) {
	left := 4
	rows, err := Run(context.Background(), []record.Case{windows, smallest}, func(ctx context.Context, c record.Case) (record.Trial, error) {
		if left--; left < 0 {
			return record.Trial{}, context.Canceled
		}
		return receiver(10, 10, map[record.Profile]int{})(ctx, c)
	})
	if !errors.Is(err, context.Canceled) || len(rows) != 1 || rows[0].Case != windows {
		t.Errorf("%v, with rows %+v", err, rows)
	}
}

func TestCasesOfOneLoadTakeTurns(t *testing.T) {
	kernel := record.Case{Profile: record.Kernel, Policy: srq.Fixed, Repeats: 3}
	other := kernel
	other.Senders = 2
	var order []record.Case
	rows, _ := Run(context.Background(), []record.Case{kernel, windows, other}, func(_ context.Context, c record.Case) (record.Trial, error) {
		if order = append(order, c); len(order) == 8 {
			return record.Trial{}, context.Canceled
		}
		return record.Trial{}, nil
	})
	if !slices.Equal(order, []record.Case{kernel, windows, kernel, windows, kernel, windows, other, other}) {
		t.Errorf("they ran as %+v", order)
	}
	if len(rows) != 3 || rows[1].Note != "" || rows[2].Note != "cut short after 1 of its 3 runs" {
		t.Errorf("rows are %+v", rows)
	}
}
