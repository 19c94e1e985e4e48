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
	bar  *progressbar.ProgressBar
	done int64
}

func newProgress(things string, count int, estimate time.Duration) *progress {
	fmt.Fprintf(os.Stderr, "%s: %d, in about %v.\n", things, count, estimate.Round(time.Second))
	return &progress{bar: progressbar.NewOptions64(estimate.Milliseconds(),
		progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetWidth(20), progressbar.OptionSetRenderBlankState(true),
		progressbar.OptionShowDescriptionAtLineEnd(), progressbar.OptionClearOnFinish())}
}

// step shows a label while run runs.
func (p *progress) step(label string, cost time.Duration, run func()) {
	p.bar.Describe(fmt.Sprintf("%.40s", label))
	run()
	p.done += cost.Milliseconds()
	_ = p.bar.Set64(min(p.done, p.bar.GetMax64()-1)) // a search can take longer than its estimate
}

// around makes a step of each run of a sweep.
func (p *progress) around(run sweep.Runner, cases []record.Case) sweep.Runner {
	return func(ctx context.Context, c record.Case) (t record.Trial, err error) {
		var group []record.Case
		for _, other := range cases {
			if other.Group == c.Group {
				group = append(group, other)
			}
		}
		p.step(report.Label(c, group), plan.RunTime(c).Duration(), func() { t, err = run(ctx, c) })
		return t, err
	}
}

func (p *progress) close() { _ = p.bar.Finish() }
