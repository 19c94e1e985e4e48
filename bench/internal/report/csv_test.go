package report

import (
	"encoding/csv"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

func csvRows(t *testing.T, r record.Result) []map[string]string {
	t.Helper()
	lines, err := csv.NewReader(strings.NewReader(render(t, Sweep.CSV, r))).ReadAll()
	if err != nil || len(lines) != 1+len(r.Rows) {
		t.Fatalf("%d lines for %d rows: %v", len(lines), len(r.Rows), err)
	}
	var rows []map[string]string
	for _, line := range lines[1:] {
		row := map[string]string{}
		for i, name := range lines[0] {
			row[name] = line[i]
		}
		if len(row) != len(line) {
			t.Fatalf("columns share a name: %q", lines[0])
		}
		rows = append(rows, row)
	}
	return rows
}

func TestCSV(t *testing.T) {
	r := resultOf(profileRows()...)
	r.Rows[2].Figures[record.Reconnect], r.Rows[2].Case.AckTimeout = nil, 14
	row := csvRows(t, r)[2]
	for name, want := range map[string]string{
		"emulated": "true", "group": "Stalls", "profile": "windows", "rnr_timer": "18", "ack_timeout": "14", "mss": "0", "stall_seconds": "0.05",
		"goodput_bits_per_second_mean": "4100000000", "goodput_bits_per_second_min": "4000000000", "goodput_bits_per_second_max": "4200000000",
		"rnr_naks_mean": "0", "reconnect_seconds_mean": "", "receiver_provider": "soft", "sender_cores": "2", "started": "2026-01-02T03:04:05Z", "planned": "4",
	} {
		if got, ok := row[name]; !ok || got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
}

func TestCSVHasNoFormulas(t *testing.T) {
	for text, want := range map[string]string{
		"=1+1": "'=1+1", "+1": "'+1", "-1": "'-1", "@SUM(A1)": "'@SUM(A1)", "\t\r =1": "'=1", "a;=1": "a;'=1", "a\n=1": "a =1", `a, "b" - c`: `a, "b" - c`,
	} {
		r := resultOf(record.Row{Case: record.Case{Group: text}, Note: text})
		r.Program, r.Sender.CPU = text, text
		row := csvRows(t, r)[0]
		for _, name := range []string{"group", "note", "program", "sender_cpu"} {
			if row[name] != want {
				t.Errorf("%s is %q, want %q", name, row[name], want)
			}
		}
	}
}
