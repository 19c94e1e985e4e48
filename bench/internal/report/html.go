package report

import (
	"embed"
	"html/template"
	"io"
	"strings"
)

//go:embed page.html page.css
var pageFiles embed.FS

type picture struct {
	SVG     template.HTML
	Caption string
}

// html writes one page, which needs no other file, no network and no scripts.
func (d document) html(w io.Writer) error {
	funcs := template.FuncMap{"pictures": d.pictures, "join": strings.Join, "adviceLead": func() string { return adviceLead }}
	t, err := template.New("page.html").Funcs(funcs).ParseFS(pageFiles, "page.html", "page.css")
	if err != nil {
		return err
	}
	return t.Execute(w, d)
}

func (d document) pictures(s section) (kinds [][]picture) {
	for _, kind := range s.charts() {
		var pictures []picture
		for _, c := range kind {
			pictures = append(pictures, picture{template.HTML(c.svg(d.origin)), c.caption}) // svg escapes its text
		}
		kinds = append(kinds, pictures)
	}
	return kinds
}
