// Package manual reads the project's Markdown pages, for the tests that hold them to the code.
package manual

import (
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Root returns the checkout in which a test runs.
func Root(t testing.TB) fs.FS {
	t.Helper()
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return os.DirFS(dir)
		}
	}
	t.Fatalf("not in a checkout (%v)", err)
	return nil
}

// Pages returns the text of the README, the changelog and each page of docs, by its path in the checkout.
func Pages(t testing.TB) map[string]string {
	t.Helper()
	root, pages := Root(t), map[string]string{}
	for _, pattern := range []string{"README.md", "CHANGELOG.md", "docs/*.md", "docs/*/*.md"} {
		names, _ := fs.Glob(root, pattern)
		if len(names) == 0 {
			t.Fatalf("no page matches %s", pattern)
		}
		for _, name := range names {
			text, err := fs.ReadFile(root, name)
			if err != nil {
				t.Fatal(err)
			}
			pages[name] = string(text)
		}
	}
	return pages
}

// Section returns what stands under a second-level heading of a page of docs.
func Section(t testing.TB, page, heading string) string {
	t.Helper()
	_, rest, found := strings.Cut(Pages(t)[path.Join("docs", page)], "\n## "+heading+"\n")
	if !found {
		t.Fatalf("%s has no section %q", page, heading)
	}
	text, _, _ := strings.Cut(rest, "\n## ")
	return text
}

// Find returns the first group of each match of a pattern.
func Find(pattern, text string) (all []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		all = append(all, match[1])
	}
	return all
}
