// Package compare measures ipoibd beside other ways to join hosts, which it makes in network namespaces.
//
// A path is one such way, a measure is a load, and a trial is one measure of
// one path. A round has every trial once, so that all paths see the same machine.
package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// Plan says what to compare.
type Plan struct {
	// Measures and Paths are names as people type them. Empty is the default.
	Measures, Paths []string
	Rounds          int
	// Load is in whole seconds. Zero leaves it to each measure.
	Load time.Duration
	// Congestion is empty for the machine's default.
	Congestion string

	// Binary is ipoibd, and Flags are added to its `run`.
	Binary string
	Flags  []string
	// Other and OtherFlags are those of one more path, if either is given.
	Other      string
	OtherFlags []string

	selections  []selection
	socketLimit int
	warnings    []string
	// handicapped paths are measured, but beating one meets no target.
	handicapped []record.Path
}

// selection is a measure, with the paths that take part.
type selection struct {
	*measure
	paths []*path
}

// choose returns the things that are named, in their own order.
func choose[T any](flag string, given []string, all []T, name func(T) string) ([]T, error) {
	var known, wanted []string
	for _, each := range all {
		known = append(known, name(each))
	}
	for _, text := range given {
		switch text = strings.ToLower(strings.TrimSpace(text)); {
		case text == "all":
			wanted = append(wanted, known...)
		case slices.Contains(known, cmp.Or(aliases[text], text)):
			wanted = append(wanted, cmp.Or(aliases[text], text))
		case text != "": // as after a last comma
			return nil, fmt.Errorf("%s: %q is not known: use %s, or all", flag, text, strings.Join(known, ", "))
		}
	}
	if len(given) > 0 && len(wanted) == 0 {
		return nil, fmt.Errorf("%s has an empty list: give it values, or leave it out", flag)
	}
	return slices.DeleteFunc(slices.Clone(all), func(each T) bool { return !slices.Contains(wanted, name(each)) }), nil
}

var aliases = map[string]string{"ipoibd": string(record.Connected), "wireguard-go": string(record.WireGuard), "veth": string(record.Underlay)}

// Check reads the names, and refuses a plan that has nothing to measure.
func (p *Plan) Check() error {
	if len(p.Measures) == 0 {
		p.Measures = defaultMeasures
	}
	chosen, err := choose("--measures", p.Measures, measures, func(m *measure) string { return m.name })
	if err != nil {
		return err
	}
	named, err := choose("--paths", p.Paths, paths, func(p *path) string { return string(p.name) })
	if err != nil {
		return err
	}
	hasOther := p.Other != "" || len(p.OtherFlags) > 0
	if !hasOther && len(named) < len(paths) && slices.ContainsFunc(named, func(p *path) bool { return p.name == record.Other }) {
		return errors.New("the path other is a second ipoibd: name it with --other FILE, or --other-flags")
	}
	p.selections = nil
	for _, m := range chosen {
		c := selection{measure: m}
		for _, each := range paths {
			wanted := slices.Contains(m.paths, each.name)
			if each.name == record.Other {
				wanted = hasOther
			} else if len(named) > 0 {
				wanted = slices.Contains(named, each)
			}
			if wanted && m.suits(each) {
				c.paths = append(c.paths, each)
			}
		}
		if len(c.paths) == 0 {
			return fmt.Errorf("none of these paths suits the measure %s: add connected to --paths", m.name)
		}
		p.selections = append(p.selections, c)
	}
	return nil
}

func (p *Plan) warn(text string) { p.warnings = append(p.warnings, text) }

// Prepare follows Check. It leaves out what cannot run here, and returns warnings that say so.
func (p *Plan) Prepare(ctx context.Context) (warnings []string, err error) {
	if err := p.checkMachine(ctx); err != nil {
		return nil, err
	}
	p.selections = slices.DeleteFunc(p.selections, func(c selection) bool {
		err := findAll(c.tools)
		if err != nil {
			p.warn(fmt.Sprintf("The measure %s is left out, as %v.", c.name, err))
		}
		return err != nil
	})
	for _, each := range paths {
		if !slices.ContainsFunc(p.selections, func(c selection) bool { return slices.Contains(c.paths, each) }) {
			continue
		}
		switch err := p.probe(ctx, each); {
		case err == nil:
		case each.name.IsIpoibd() && !errors.Is(err, errNoVXLAN) || ctx.Err() != nil:
			return p.warnings, fmt.Errorf("the path %s does not start: %w", each.name, err)
		default:
			p.warn(fmt.Sprintf("The path %s is left out, as %v.", each.name, err))
			for i := range p.selections {
				p.selections[i].paths = slices.DeleteFunc(p.selections[i].paths, func(other *path) bool { return other == each })
			}
		}
	}
	if p.selections = slices.DeleteFunc(p.selections, func(c selection) bool { return len(c.paths) == 0 }); len(p.selections) == 0 {
		return p.warnings, errors.New("nothing is left to measure")
	}
	return p.warnings, nil
}

func findAll(tools []*tool) error {
	for _, t := range tools {
		if _, err := t.find(); err != nil {
			return err
		}
	}
	return nil
}

// probe finds out before a long run whether a path carries anything.
func (p *Plan) probe(ctx context.Context, each *path) error {
	if err := findAll(each.tools); err != nil {
		return err
	}
	t := &trial{Plan: p, path: each, measure: &measure{wire: wire{hosts: 2}, run: func(ctx context.Context, t *trial) (figures, error) {
		return nil, t.warm(ctx, 1)
	}}}
	_, err := t.run(ctx)
	if t.handicap != "" {
		p.warn(t.handicap)
		p.handicapped = append(p.handicapped, each.name)
	}
	return err
}
