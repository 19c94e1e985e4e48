package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const maxCases = 2000

// Cases returns the sweep that the flags ask for or, with no axis given, the default set.
func (f *Flags) Cases(level record.Level) ([]record.Case, error) {
	repeats := over("--repeats", both, f.Repeats, arg.Between[int](1, 100), func(c *record.Case) *int { return &c.Repeats })
	if len(repeats.steps) > 1 {
		return nil, errors.New("--repeats takes one number")
	}
	groups := []group{{flags: *f, repeats: 3}}
	if !f.hasAxes() {
		groups = defaultSet(level)
	}
	var all []record.Case
	for _, g := range groups {
		cases, err := g.expand(level)
		if err = cmp.Or(repeats.err, err); err != nil {
			return nil, err
		}
		all = append(all, cases...)
	}
	for _, set := range repeats.steps {
		for i := range all {
			set(&all[i])
		}
	}
	return all, nil
}

func (f *Flags) hasAxes() bool { return f.Profile != nil || len(f.axes()) > 0 }

// Given reports whether any flag was.
func (f *Flags) Given() bool { return f.hasAxes() || f.Repeats != nil }

// NamesPolicy reports whether the receiver's policies were asked for, and are not the default ones.
func (f *Flags) NamesPolicy() bool { return f.Profile != nil || f.SRQPolicy != nil }

// group is one product of axes.
type group struct {
	name    string
	flags   Flags
	repeats int
}

func (g *group) expand(level record.Level) ([]record.Case, error) {
	f := &g.flags
	profiles := over("--profile", both, f.Profile, readProfile, func(c *record.Case) *record.Profile { return &c.Profile })
	if f.Profile == nil {
		profiles.steps = f.defaultProfiles(level)
	}
	axes := f.axes()
	count := 1.0
	for _, a := range append(axes, profiles) {
		switch {
		case a.err != nil:
			return nil, a.err
		case a.only == record.IP && level != a.only:
			return nil, fmt.Errorf("%s has no meaning between two hosts, where there is no TCP: leave it out, or leave out --device", a.flag)
		case a.only == record.Verbs && level != a.only:
			return nil, fmt.Errorf("%s is for a sweep between two hosts: leave it out, or give --device and the other host", a.flag)
		}
		count *= float64(len(a.steps))
	}
	switch {
	case count > maxCases:
		return nil, fmt.Errorf("the sweep has %.0f cases, and the most is %d: shorten its lists", count, maxCases)
	case f.Profile != nil && f.SRQPolicy != nil:
		return nil, errors.New("a profile has its own policy: give --profile or --srq-policy")
	case f.Iters != nil && f.Duration != nil:
		return nil, errors.New("a run lasts for --iters or for --duration: give one")
	}

	var cases []record.Case
	for _, changes := range product(axes) {
		for _, choose := range profiles.steps {
			c := base(level)
			c.Group, c.Repeats = g.name, g.repeats
			choose(&c)
			applyProfile(&c)
			for _, change := range changes {
				change(&c)
			}
			if err := f.complete(&c, level); err != nil {
				return nil, err
			}
			if !slices.Contains(cases, c) {
				cases = append(cases, c)
			}
		}
	}
	return cases, nil
}

// product returns every choice of one step from each axis.
func product(axes []axis) [][]func(*record.Case) {
	choices := [][]func(*record.Case){nil}
	for _, a := range axes {
		var longer [][]func(*record.Case)
		for _, choice := range choices {
			for _, step := range a.steps {
				longer = append(longer, append(slices.Clip(choice), step))
			}
		}
		choices = longer
	}
	return choices
}

func (f *Flags) defaultProfiles(level record.Level) (steps []func(*record.Case)) {
	profiles := []record.Profile{record.Kernel, record.Infinite, record.Windows, record.Credits}
	switch {
	case f.SRQPolicy != nil || f.SRQSize != nil || f.RNRTimer != nil || f.RNRRetry != nil:
		profiles = []record.Profile{record.Custom}
	case level == record.Verbs:
		profiles = []record.Profile{record.Kernel, record.Infinite, record.Credits}
	}
	for _, p := range profiles {
		steps = append(steps, func(c *record.Case) { c.Profile = p })
	}
	return steps
}

func base(level record.Level) record.Case {
	c := record.Case{
		Policy: srq.Credits, RNRTimer: daemon.DefaultRNRTimer.Code(), RNRRetry: daemon.DefaultRNRRetry, Retry: daemon.DefaultRetry,
		Traffic: record.Bulk, Senders: 8, Flows: 1, Congestion: "cubic", Stall: 0.05, StallGap: 0.4, Duration: 2,
	}
	if level == record.Verbs {
		c.Policy, c.Traffic, c.Senders, c.Congestion = srq.Fixed, record.Send, 1, ""
		c.Message, c.SendDepth = datapath.MaxMTU+4, 128
	}
	return c
}

func applyProfile(c *record.Case) {
	switch c.Profile {
	case record.Kernel:
		// Linux's plain retry count is 0 too, on a link that loses nothing. The
		// embedded engine's can, and that should not be laid at RNR's door.
		c.Policy, c.RNRTimer, c.RNRRetry = srq.Fixed, 0, 0
	case record.Infinite:
		const perftestTimer = 12 // 0.64 ms
		c.Policy, c.RNRTimer, c.RNRRetry = srq.Fixed, perftestTimer, verbs.RetryForever
	case record.Smallest:
		c.Policy = srq.Fixed
	case record.Credits, record.Flight:
		c.Policy = srq.Credits
	case record.Windows, record.Clamp:
		c.Policy = srq.Policy(c.Profile)
	case record.Custom:
	}
}

// complete fills in what follows from other settings, and clears what has no effect.
func (f *Flags) complete(c *record.Case, level record.Level) error {
	if c.SRQSize == 0 {
		c.SRQSize = int(min(srq.DefaultSize, cmp.Or(c.SRQMemory, srq.DefaultMemoryLimit)/srq.SlotSize))
	}
	needed := int64(c.SRQSize) * srq.SlotSize
	c.SRQMemory = cmp.Or(c.SRQMemory, max(needed, srq.DefaultMemoryLimit))
	if c.Pause > 0 {
		c.Bursts, c.Between = cmp.Or(c.Bursts, 2), cmp.Or(c.Between, record.Close)
	}
	c.Bursts = cmp.Or(c.Bursts, 1)
	if c.Traffic == record.UDP {
		c.Congestion, c.MSS = "", 0
	}
	switch {
	case c.Profile == record.Smallest:
		c.SRQSize = int(c.SRQMemory / srq.SlotSize) // the most that it tries
	case level == record.Verbs && c.Policy == srq.Fixed:
		needed, c.SRQMemory = 0, 0 // each buffer is the size of a message, and the receiver has its own limit
	}
	if c.Iterations > 0 {
		c.Duration = 0
	}
	switch {
	case level == record.Verbs && c.Policy != srq.Fixed && c.Policy != srq.Credits:
		return fmt.Errorf("the policy %s needs TCP windows, and there are none between two hosts: use credits, or a fixed queue", c.Policy)
	case c.Profile == record.Smallest && f.SRQSize != nil:
		return errors.New("the profile smallest finds its own size: leave out --srq-size")
	case needed > c.SRQMemory:
		return fmt.Errorf("--srq-size %d takes %s, above --srq-memory %s: lower the one or raise the other",
			c.SRQSize, units.BytesSize(float64(needed)), units.BytesSize(float64(c.SRQMemory)))
	case f.Pause == nil && (f.Between != nil || f.Bursts != nil):
		return errors.New("--between and --bursts need a --pause")
	case c.Stall > 0 && c.Iterations == 0 && c.StallGap+c.Stall > c.Duration:
		return fmt.Errorf("a stall of %v after %v does not fit in a burst of %v: raise --duration, or lower --stall or --stall-gap",
			c.Stall.Duration(), c.StallGap.Duration(), c.Duration.Duration())
	}
	return nil
}
