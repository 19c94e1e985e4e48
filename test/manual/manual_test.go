package manual

import (
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/internal/base/drop"
)

var (
	fenced      = regexp.MustCompile("(?s)```.*?```")
	punctuation = regexp.MustCompile(`[^\w -]`)
)

// anchors returns those that GitHub gives a page's headings.
func anchors(text string) (all []string) {
	for _, heading := range Find(`(?m)^#+ (.*)$`, fenced.ReplaceAllString(text, "")) {
		all = append(all, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
	}
	return all
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	root, pages := Root(t), Pages(t)
	linked := map[string]bool{"README.md": true, "CHANGELOG.md": true}
	for name, text := range pages {
		for _, link := range Find(`\]\(([^):]+)\)`, text) {
			file, anchor, _ := strings.Cut(link, "#")
			target := name
			if file != "" {
				target = path.Join(path.Dir(name), file)
				linked[target] = true
			}
			if _, err := fs.Stat(root, target); err != nil {
				t.Errorf("%s links to %s: %v", name, link, err)
			} else if anchor != "" && !slices.Contains(anchors(pages[target]), anchor) {
				t.Errorf("%s links to %s, which is no heading", name, link)
			}
		}
	}
	plots, _ := fs.Glob(root, "docs/plots/*")
	for _, name := range slices.AppendSeq(plots, maps.Keys(pages)) {
		if !linked[name] {
			t.Errorf("nothing links to %s", name)
		}
	}
}

func TestTheCodeNamesPagesThatExist(t *testing.T) {
	root, pages := Root(t), Pages(t)
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".go" || entry.IsDir() || strings.HasPrefix(name, "bin/") {
			return err
		}
		text, err := fs.ReadFile(root, name)
		for _, page := range Find(`(docs/[\w/-]+\.md)`, string(text)) {
			if pages[page] == "" {
				t.Errorf("%s names %s", name, page)
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheManualHasEveryDropReason(t *testing.T) {
	section := Section(t, "reference/monitoring.md", "Drops")
	listed := func(tables string) []string {
		firstColumn := strings.Join(Find(`(?m)^\|([^|]*)`, tables), "")
		return slices.Sorted(slices.Values(Find("`(\\w+)`", firstColumn)))
	}
	if all := slices.Sorted(maps.Keys(new(drop.Counts).ByName())); !slices.Equal(listed(section), all) {
		t.Errorf("the manual names\n%s\nand the daemon\n%s", listed(section), all)
	}
	var ofIP []string
	for reason := range drop.OfIP {
		ofIP = append(ofIP, reason.String())
	}
	slices.Sort(ofIP)
	if _, table, _ := strings.Cut(section, "An IP packet was lost"); !slices.Equal(listed(table), ofIP) {
		t.Errorf("by the manual an IP packet is lost for\n%s\nand by the daemon for\n%s", listed(table), ofIP)
	}
}
