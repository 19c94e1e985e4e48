package report

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// savedComparison is of version 1, which must open for ever.
const savedComparison = `{"version": 1, "benchmark": "compare", "started": "2026-01-02T03:04:05Z", "program": "TEXT", "args": ["TEXT"],
	"machine": {"provider": "soft", "kernel": "6.12.0-made-up", "cpu": "TEXT", "cores": 2},
	"rounds": 3, "congestion": "TEXT", "socket_buffer_bytes": 4194304, "tools": ["TEXT"], "warnings": ["Beware of TEXT"],
	"planned_trials": 9, "finished_trials": 8,
	"measures": [{"name": "flow", "title": "One TEXT", "method": "TEXT", "seconds": 2, "paths": [
		{"path": "socat", "label": "socat TEXT", "settings": "=TEXT", "figures": {
			"goodput_bits_per_second": {"median": 4e9, "min": 3e9, "max": 5e9, "runs": [5e9, 3e9, 4e9]}}},
		{"path": "vxlan", "label": "VXLAN", "figures": {}, "failures": ["round 1: TEXT"]},
		{"path": "connected", "label": "ipoibd", "figures": {
			"goodput_bits_per_second": {"median": REAL, "min": REAL, "max": REAL, "runs": [REAL]},
			"qp_errors": {"median": 0, "min": 0, "max": 2, "runs": [0, 2, 0]}, "of_a_later_version": {"median": 1}}}]}],
	"targets": [{"name": "Past TEXT", "value": 1.5, "bound": 1.6, "met": false}, {"name": "Few", "value": 0, "bound": 0, "at_most": true, "met": true}]}`

func comparisonWith(text, number string) string {
	return strings.NewReplacer("TEXT", text, "REAL", number).Replace(savedComparison)
}

// shown returns each output of a saved comparison, and the text of each plot.
func shown(t *testing.T, saved string) (map[string]string, error) {
	r, err := Comparison.Read(strings.NewReader(saved))
	if err != nil {
		return nil, err
	}
	var table, page, csv bytes.Buffer
	dir := t.TempDir()
	for _, err := range []error{Comparison.Table(&table, r), Comparison.HTML(&page, r), Comparison.CSV(&csv, r), Comparison.Plots(dir, r)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	all := map[string]string{"table": table.String(), "page": page.String(), "CSV": csv.String()}
	files, _ := os.ReadDir(dir)
	for _, file := range files {
		svg, _ := os.ReadFile(filepath.Join(dir, file.Name()))
		all[file.Name()] = strings.Join(svgTexts(t, string(svg)), " ")
	}
	return all, nil
}

func TestComparison(t *testing.T) {
	all, err := shown(t, comparisonWith("x", "6e9"))
	if err != nil {
		t.Fatal(err)
	}
	mustHave(t, "the table", all["table"], "socat x 4.00 3.00..5.00 1.50 - - VXLAN - - - - - ipoibd 6.00 - - 0 0..2",
		"Past x 1.5 at least 1.6 MISSED Few 0 at most 0 met", "VXLAN FAILED in round 1: x", "socat x: =x")
	mustHave(t, "the page", all["page"], `title="5.00, 3.00, 4.00">4.00<`, `trouble" title="0, 2, 0">0<`, "<svg", "<dt>QPs lost</dt>")
	mustLack(t, "the page", strings.ReplaceAll(all["page"], `href="#`, ""), "<script", "<link", "src=", "href=", "url(", "ZgotmplZ")
	mustHave(t, "the CSV", all["CSV"], "flow,socat,goodput_bits_per_second,4000000000,3000000000,5000000000,3,'=x,6.12.0-made-up")
	mustHave(t, "the overview", all["overview.svg"], "socat x VXLAN ipoibd One flow Gb/s 4.00 - 6.00")
	for _, name := range []string{"table", "page", "overview.svg", "one-x.svg"} {
		mustHave(t, name, all[name], "6.12.0-made-up", "Rounds: 3", "Beware of x", "cut short: 8 of 9 trials", "1 of 8 trials failed")
	}
}

func TestComparisonsTextStaysText(t *testing.T) {
	all, err := shown(t, comparisonWith(`../<script>&\u001b[2J\u009b\u202e\u0000\uffff%d`, "1"))
	if err != nil {
		t.Fatal(err)
	}
	mustHave(t, "a plot", all["one-script-2j-d.svg"], "../<script>&")
	mustLack(t, "the page", all["page"], "<script")
	for name, text := range all {
		mustLack(t, name, text, "\x1b", "\u009b", "\u202e", "\x00", "%!")
	}
}

func TestComparisonIsRefused(t *testing.T) {
	const start = `{"version": 1, "benchmark": "compare", `
	for saved, says := range map[string]string{
		`{"version": 1, "level": "ip"}`:          "bench compare --json",
		`{"version": 2, "benchmark": "compare"}`: "use a newer ipoibd",
		start:                                    "cut off",
		start + `"rounds": "three"}`:             "damaged",
		start + `"measures": [{"paths": [` + strings.Repeat("{},", maxListed) + "{}]}]}": "the most is 64",
		strings.Repeat(" ", maxComparisonBytes+1):                                        "larger than 4MiB",
	} {
		if _, err := shown(t, saved); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%.60s: %v, want %q", saved, err, says)
		}
	}
}

// FuzzReadComparison checks that whatever is read can be shown.
func FuzzReadComparison(f *testing.F) {
	for _, number := range []string{"0", "-1", "5e-324", "1.7e308"} {
		f.Add(comparisonWith("", number))
	}
	f.Add(`{"version": 1, "benchmark": "compare", "measures": [null, {"name": "flow", "paths": [null, {}]}], "targets": [null]}`)
	f.Fuzz(func(t *testing.T, saved string) { _, _ = shown(t, saved) })
}
