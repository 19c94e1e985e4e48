package compare

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/verbs"
)

// position is a trial's place in a run: its round, and its indices into the selections and their paths.
type position struct{ round, selection, path int }

// schedule returns the order of the trials. Each round starts one path later, so that none always goes first.
func (p *Plan) schedule() iter.Seq[position] {
	return func(yield func(position) bool) {
		for round := range p.Rounds {
			for i, c := range p.selections {
				for j := range c.paths {
					if !yield(position{round, i, (j + round) % len(c.paths)}) {
						return
					}
				}
			}
		}
	}
}

func (p *Plan) loadOf(c selection) time.Duration { return cmp.Or(p.Load, c.load) }

// Size returns the number of trials, and about how long they will take.
func (p *Plan) Size() (trials int, estimate time.Duration) {
	for _, c := range p.selections {
		n := p.Rounds * len(c.paths)
		trials, estimate = trials+n, estimate+time.Duration(n)*c.cost(p.loadOf(c))
	}
	return trials, estimate
}

// Run follows Prepare. It has step run each trial, and returns what was found
// before ctx ended. A trial that fails is recorded, and the others go on.
func (p *Plan) Run(ctx context.Context, step func(label string, cost time.Duration, run func())) record.Comparison {
	result := p.newResult(ctx)
	for position := range p.schedule() {
		c := p.selections[position.selection]
		t := &trial{Plan: p, measure: c.measure, path: c.paths[position.path], load: p.loadOf(c)}
		var (
			found figures
			err   error
		)
		step(fmt.Sprintf("round %d: %s, %s", position.round+1, c.name, t.path.name), c.cost(t.load), func() { found, err = t.run(ctx) })
		if ctx.Err() != nil {
			break
		}
		result.Finished++
		o := &result.Measures[position.selection].Paths[position.path]
		if o.Settings = cmp.Or(t.settings, o.Settings); err != nil {
			o.Failures = append(o.Failures, fmt.Sprintf("round %d: %v", position.round+1, err))
		} else {
			o.Add(found)
		}
	}
	result.Targets = judge(result.Measures, p.handicapped)
	return result
}

// newResult returns a result that has all but its figures.
func (p *Plan) newResult(ctx context.Context) record.Comparison {
	r := record.Comparison{
		Version: record.Version, Benchmark: record.Compare, Started: time.Now().UTC().Truncate(time.Second),
		Machine: record.ThisMachine(verbs.Soft, "", true), Rounds: p.Rounds, Congestion: p.Congestion, SocketBuffer: p.socketLimit,
		Tools: []string{}, Warnings: append([]string{}, p.warnings...),
	}
	r.Planned, _ = p.Size()
	var used []*tool
	for _, c := range p.selections {
		m := record.Measure{Name: c.name, Title: c.title, Method: c.method, Seconds: record.Seconds(p.loadOf(c).Seconds())}
		used = append(used, c.tools...)
		for _, each := range c.paths {
			m.Paths = append(m.Paths, record.Outcome{Path: each.name, Label: each.label, Figures: map[record.Figure]record.Spread{}})
			used = append(used, each.tools...)
		}
		r.Measures = append(r.Measures, m)
	}
	for i, t := range used {
		if t.versionFlag != "" && slices.Index(used, t) == i {
			r.Tools = append(r.Tools, t.version(ctx))
		}
	}
	if p.Other != "" {
		version, _ := command(ctx, p.Other, "--version").Output() // it has run already
		r.Tools = append(r.Tools, "other "+outputTail(string(version)))
	}
	return r
}
