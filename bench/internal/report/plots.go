package report

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// plots writes each plot of the page into dir, which it makes if need be. A
// file is named for its group and its kind, like stalls-latency.svg, and further
// ones of the same name end in -2, -3 and so on.
func (d document) plots(dir string) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	seen := map[string]int{}
	for _, s := range d.Sections {
		for _, kind := range s.charts() {
			for _, c := range kind {
				file := slug(s.Heading + " " + c.kind)
				if seen[file]++; seen[file] > 1 {
					file = fmt.Sprintf("%s-%d", file, seen[file])
				}
				if err := os.WriteFile(filepath.Join(dir, file+".svg"), []byte(c.svg(d.origin)), 0o666); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

func slug(s string) string {
	return strings.Trim(notInNames.ReplaceAllString(strings.ToLower(s), "-"), "-")
}

// charts returns the charts of g, kind by kind.
func (g group) charts(level record.Level) [][]chart {
	var kinds [][]chart
	common := g.Shared()
	for _, kind := range [][]chart{summaries(g), retryMaps(g), timelines(g, level), latencies(g)} {
		for i := range kind {
			c := &kind[i]
			c.settings = cmp.Or(c.settings, common)
			c.title = cmp.Or(g.Heading, "RNR sweep") + ": " + c.title
			if len(kind) > 1 {
				c.title += fmt.Sprintf(" (%d of %d)", i+1, len(kind))
			}
		}
		if len(kind) > 0 {
			kinds = append(kinds, kind)
		}
	}
	return kinds
}
