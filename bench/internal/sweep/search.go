package sweep

import (
	"context"
	"fmt"
	"math"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
)

const (
	// searchStep is how closely the search finds the size.
	searchStep = 1.2
	// Where nothing piled up to go by, it starts at blindSize and takes longer steps.
	blindSize, blindStep = 16, 4
)

// search finds the least fixed SRQ that draws no RNR NAK in any repeat. One run with all the memory
// shows whether any can, and how many messages pile up. From there it takes ever longer steps until
// it has a size on each side of the answer, and then narrows what lies between.
func (s *sweep) search(ctx context.Context, c record.Case) (record.Row, error) {
	var tried []record.Attempt
	try := func(size, runs int) (row record.Row, clean bool, _ error) {
		c.SRQSize = size
		var trials []record.Trial
		for clean = true; clean && len(trials) < runs; {
			t, err := s.run(ctx, c)
			if err != nil {
				return row, false, err
			}
			naks, counted := t.Figures[record.RNRNaks]
			trials, clean = append(trials, t), counted && naks == 0
		}
		row = record.NewRow(c, trials)
		if naks := row.Figures[record.RNRNaks]; naks != nil {
			tried = append(tried, record.Attempt{SRQSize: size, RNRNaks: naks.Mean})
		}
		return row, clean, nil
	}

	limit := int(c.SRQMemory / srq.SlotSize)
	last, possible, err := try(limit, 1)
	size, step := blindSize, float64(blindStep)
	if backlog := last.Figures[record.PeakBacklog]; backlog != nil && backlog.Max > 0 {
		size, step = int(backlog.Max*math.Sqrt(searchStep)), searchStep
	}
	var best record.Row
	var tooFew, enough int // the nearest sizes on either side of the answer, or 0
	for possible && err == nil {
		var clean bool
		size = min(size, limit)
		last, clean, err = try(size, c.Repeats)
		if clean {
			enough, best = size, last
		} else {
			tooFew = size
		}
		switch {
		case enough == 0:
			possible, size = size < limit, int(math.Ceil(float64(size)*step))
		case tooFew >= int(float64(enough)/searchStep):
			best.Search = tried
			return best, err
		case tooFew == 0:
			size = max(1, int(float64(size)/step))
		default:
			size = max(tooFew+1, int(math.Sqrt(float64(tooFew)*float64(enough))))
		}
		step *= searchStep
	}
	last.Search = tried
	last.Note = fmt.Sprintf("every fixed queue within %s draws RNR NAKs, and this is the largest", units.BytesSize(float64(c.SRQMemory)))
	if last.Figures[record.RNRNaks] == nil {
		last.Note = "there was no search, since neither port counts RNR NAKs"
	}
	return last, err
}
