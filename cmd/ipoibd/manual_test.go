package main

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/ipoibd/ipoibd/test/manual"
)

// spelling returns all names of a flag as the manual gives them, like "-d, --device, --ib-dev".
func spelling(f *kong.Flag) string {
	all := "--" + strings.Join(append([]string{f.Name}, f.Aliases...), ", --")
	if f.Short != 0 {
		return "-" + string(f.Short) + ", " + all
	}
	return all
}

// defaultOf returns the parser's default, or else a figure that the help gives as one.
func defaultOf(f *kong.Flag) string {
	return cmp.Or(f.Default, strings.Join(manual.Find(`\((\d[\w.]*)(?:[;,][^()]*)?\)\.`, f.Help), ""))
}

// A default stands in the next column of a table, or in brackets after the flag.
func TestTheManualHasEveryFlag(t *testing.T) {
	const page = "reference/commands.md"
	for _, command := range newParser(&commands{}).Model.Leaves(true) {
		section := manual.Section(t, page, command.Path())
		var names []string
		for _, f := range command.Flags {
			names = append(names, f.Name)
			text, pattern := section, regexp.QuoteMeta("`"+spelling(f)+"`")
			if value := regexp.QuoteMeta(defaultOf(f)); value != "" {
				pattern += `( \| ` + value + ` \|| \(` + value + `\))`
			}
			if command.Name == "demo" {
				text += manual.Section(t, page, "run")
			}
			if !f.Hidden && !regexp.MustCompile(pattern).MatchString(text) {
				t.Errorf("%s lacks `%s` with the default %q", command.Path(), spelling(f), defaultOf(f))
			}
		}
		for _, name := range manual.Find("`(?:-\\w, )?--([\\w-]+)", section) {
			if !slices.Contains(names, name) {
				t.Errorf("%s has no --%s", command.Path(), name)
			}
		}
	}
}
