package report

import (
	"embed"
	"html/template"
	"io"
	"strings"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

//go:embed page.html page.css
var pageFiles embed.FS

type page struct {
	origin
	Legend   string
	Sections []section
	Terms    []term
}

type section struct {
	group
	Blocks []block
	// Plots has those of one kind together.
	Plots [][]picture
}

type picture struct {
	SVG     template.HTML
	Caption string
}

type term struct{ Name, Meaning string }

// HTML writes r as one page, which needs no other file, no network and no scripts.
func HTML(w io.Writer, r record.Result) error {
	t, err := template.ParseFS(pageFiles, "page.html", "page.css")
	if err != nil {
		return err
	}
	p := page{origin: originOf(r), Legend: legend}
	for _, g := range groupsOf(r) {
		s := section{group: g, Blocks: g.blocks()}
		for _, kind := range g.charts(r.Level) {
			var pictures []picture
			for _, c := range kind {
				pictures = append(pictures, picture{template.HTML(c.svg(p.origin)), c.caption}) // svg escapes its text
			}
			s.Plots = append(s.Plots, pictures)
		}
		p.Sections = append(p.Sections, s)
	}
	for _, t := range topics {
		for _, m := range t.measures {
			p.Terms = append(p.Terms, term{strings.TrimSpace(m.head.Top + " " + m.head.Bottom), m.meaning})
		}
	}
	return t.Execute(w, p)
}
