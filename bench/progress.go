package bench

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/ipoibd/ipoibd/bench/internal/plan"
	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/report"
	"github.com/ipoibd/ipoibd/bench/internal/sweep"
)

// progress is a bar that counts estimated milliseconds. It moves between runs, so as not to disturb them.
type progress struct {
	bar   *progressbar.ProgressBar
	cases []record.Case
	done  int64
}

func newProgress(cases []record.Case, estimate time.Duration) *progress {
	fmt.Fprintf(os.Stderr, "Cases: %d, in about %v.\n", len(cases), estimate.Round(time.Second))
	return &progress{cases: cases, bar: progressbar.NewOptions64(estimate.Milliseconds(),
		progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetWidth(20), progressbar.OptionSetRenderBlankState(true),
		progressbar.OptionShowDescriptionAtLineEnd(), progressbar.OptionClearOnFinish())}
}

func (p *progress) around(run sweep.Runner) sweep.Runner {
	return func(ctx context.Context, c record.Case) (record.Trial, error) {
		var group []record.Case
		for _, other := range p.cases {
			if other.Group == c.Group {
				group = append(group, other)
			}
		}
		p.bar.Describe(fmt.Sprintf("%.40s", report.Label(c, group)))
		t, err := run(ctx, c)
		p.done += plan.RunTime(c).Duration().Milliseconds()
		_ = p.bar.Set64(min(p.done, p.bar.GetMax64()-1)) // a search can take longer than its estimate
		return t, err
	}
}

func (p *progress) close() { _ = p.bar.Finish() }
