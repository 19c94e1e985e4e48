package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ipoibd/ipoibd/bench/internal/advice"
	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// group is neighbouring rows under one heading.
type group struct {
	Heading string // may be empty
	rows    []row
	cases   []record.Case
	// keys tell the rows apart, beside their profiles.
	keys []*setting
}

// row is a row with the names that it goes by.
type row struct {
	record.Row
	number int // from 1, through the whole result
	label  string
}

func groupsOf(r record.Result) []group {
	var groups []group
	for i, next := range r.Rows {
		if i == 0 || next.Case.Group != r.Rows[i-1].Case.Group {
			groups = append(groups, group{Heading: clip(next.Case.Group, headingLength)})
		}
		g := &groups[len(groups)-1]
		g.rows, g.cases = append(g.rows, row{Row: next, number: i + 1}), append(g.cases, next.Case)
	}
	for i := range groups {
		g := &groups[i]
		g.keys = distinguishing(g.cases)
		for j, c := range g.cases {
			g.rows[j].label = label(c, g.keys)
		}
	}
	return groups
}

func sweepDocument(r record.Result) document {
	d := document{origin: originOf(r), Legend: legend, Advice: adviceOf(r)}
	for _, g := range groupsOf(r) {
		d.Sections = append(d.Sections, section{g.Heading, g.Shared(), g.blocks(), g.Notes(), func() [][]chart { return g.charts(r.Level) }})
	}
	for _, t := range topics {
		for _, m := range t.metrics {
			d.Terms = append(d.Terms, m.term())
		}
	}
	return d
}

// Shared returns the settings that all rows have in common, as a sentence.
func (g group) Shared() string { return shared(g.cases) }

func shared(cases []record.Case) string {
	var parts []string
	for _, s := range settings {
		if !s.varies(cases) && slices.ContainsFunc(cases, func(c record.Case) bool { return !s.idleIn(c) }) {
			parts = append(parts, s.say(cases[0]))
		}
	}
	return "Settings: " + strings.Join(parts, ", ") + "."
}

// Notes returns what the rows have to say beyond their figures.
func (g group) Notes() []string {
	var notes []string
	for _, r := range g.rows {
		who := fmt.Sprintf("Row %d (%s)", r.number, name(r.Case.Profile))
		if r.Note != "" {
			notes = append(notes, who+": "+clip(r.Note, noteLength))
		}
		var tried []string
		for _, a := range r.Search {
			tried = append(tried, fmt.Sprintf("%d (%s)", a.SRQSize, count(a.RNRNaks)))
		}
		if len(tried) > 0 {
			notes = append(notes, who+" tried these SRQ sizes (RNR NAKs): "+clip(strings.Join(tried, ", "), noteLength)+".")
		}
	}
	return notes
}

// adviceOf returns the advice for each load. A load is named by what sets it apart, and by its traffic and stall.
func adviceOf(r record.Result) []record.Advice {
	all := advice.For(r.Rows)
	var loads []record.Case
	for _, a := range all {
		loads = append(loads, r.Rows[a.Rows[0]-1].Case.Load())
	}
	naming := slices.DeleteFunc(slices.Clone(settings), func(s *setting) bool { return !s.namesLoad && !s.varies(loads) })
	for i, load := range loads {
		var parts []string
		for _, s := range naming {
			if !s.idleIn(load) {
				parts = append(parts, s.say(load))
			}
		}
		all[i].Load = strings.Join(parts, ", ")
	}
	return all
}
