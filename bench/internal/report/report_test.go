package report

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/verbs"
)

// forReaders returns the table, the page, and the text of each plot.
func forReaders(t *testing.T, r record.Result) map[string]string {
	all := map[string]string{"the table": render(t, Sweep.Table, r), "the page": render(t, Sweep.HTML, r)}
	for file, texts := range plotTexts(t, r) {
		all[file] = strings.Join(texts, " ")
	}
	return all
}

func TestEveryOutputNamesItsOrigin(t *testing.T) {
	r := sampleResult()
	r.Planned = 20
	for name, text := range forReaders(t, r) {
		mustHave(t, name, text, "Provider soft", "6.12.0-made-up", "Imaginary 9000", "Emulated figures", "cut short: 13 of 20 rows")
	}

	r.Level = record.Verbs
	r.Sender = record.Machine{Provider: verbs.IBV, Device: "mlx5_0"}
	r.Receiver = record.Machine{Provider: verbs.IBV, Device: "rxe0", Emulated: true}
	for name, text := range forReaders(t, r) {
		mustHave(t, name, text, "Sender: Provider ibv on mlx5_0", "Receiver: Provider ibv (emulated) on rxe0", "Emulated figures")
	}

	r.Receiver = r.Sender
	for name, text := range forReaders(t, r) {
		mustLack(t, name, text, "mulated")
	}
	if got := csvRows(t, r)[0]["emulated"]; got != "false" {
		t.Errorf("between cards, the CSV has emulated %s", got)
	}
}

func TestTextStaysText(t *testing.T) {
	const odd = "../<script>&\x1b[2J\u009b\u202e\x00\uffff\xff%d"
	r := sampleResult()
	r.Program, r.Args = odd, []string{odd}
	r.Sender = record.Machine{Provider: odd, Device: odd, Kernel: odd, CPU: odd}
	for i := range r.Rows {
		c := &r.Rows[i].Case
		c.Group, c.Profile, c.Policy, c.Traffic, c.Congestion, c.Between, c.Pause = odd, c.Profile+odd, odd, odd, odd, odd, 1
		r.Rows[i].Note = odd
	}
	all := forReaders(t, r)
	mustHave(t, "a plot", all["script-2j-d-summary.svg"], "../<script>&")
	mustHave(t, "the page", all["the page"], "../&lt;script&gt;&amp;")
	mustLack(t, "the page", all["the page"], "<script")
	all["the CSV"], all["a label"] = render(t, Sweep.CSV, r), Label(r.Rows[0].Case, nil)
	for name, text := range all {
		mustLack(t, name, text, "\x1b", "\u009b", "\u202e", "\x00", "\xff", "%!")
	}
}

func TestPageStandsAlone(t *testing.T) {
	mustLack(t, "the page", strings.ReplaceAll(render(t, Sweep.HTML, sampleResult()), `href="#`, ""), "<script", "<link", "src=", "href=", "url(", "@import", "ZgotmplZ")
}

func TestWriteErrorsAreReturned(t *testing.T) {
	_, closed := io.Pipe()
	_ = closed.Close()
	for name, write := range writers {
		if err := write(closed, resultOf()); err == nil {
			t.Errorf("%s hides the error", name)
		}
	}
}

// FuzzRead checks that whatever is read can be shown.
func FuzzRead(f *testing.F) {
	const row = `{"settings": {"profile": "PROFILE", "rnr_timer": TIMER, "rnr_retry": RETRY, "stall_seconds": REAL, "srq_memory_bytes": WHOLE},
		"figures": {"goodput_bits_per_second": {"mean": REAL, "min": 1, "max": REAL, "runs": [1, 2]}, "rnr_wait_seconds": {"mean": REAL},
			"qp_errors_rnr": {"mean": REAL, "runs": [REAL]}, "qp_errors_retry": {"mean": REAL, "runs": [1]}, "peak_srq_memory_bytes": {"mean": REAL}, "drops": null},
		"latency": [{"fraction": 0, "seconds": REAL}, {"fraction": 0.5, "seconds": REAL}, {"fraction": REAL, "seconds": 1}, {"fraction": 1}],
		"timeline": [{}, {"seconds": 1e-9}, {"seconds": REAL, "posted": WHOLE, "memory_bytes": WHOLE, "rnr_naks": 18446744073709551615}, {}],
		"search": [{"srq_size": WHOLE, "rnr_naks": REAL}]}`
	result := func(rows ...string) []byte {
		return []byte(`{"version": 1, "level": "ip", "rows": [` + strings.Join(rows, ",") + "]}")
	}
	f.Add(result())
	f.Add(result("{}", "null"))
	for _, n := range [][2]string{{"0", "0"}, {"1", "1"}, {"-1", "-1"}, {"5e-324", "1"}, {"1.7e308", "9223372036854775807"}, {"-1.7e308", "-9223372036854775808"}} {
		at := func(profile, timer, retry string) string {
			return strings.NewReplacer("PROFILE", profile, "TIMER", timer, "RETRY", retry, "REAL", n[0], "WHOLE", n[1]).Replace(row)
		}
		f.Add(result(at("a", "0", "0"), at("b", "0", "255"), at("", "255", "0")))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := Sweep.Read(bytes.NewReader(data))
		if err != nil {
			return
		}
		render(t, Sweep.Table, r)
		render(t, Sweep.HTML, r)
		csvRows(t, r)
		plotTexts(t, r)
		_ = Sweep.JSON(io.Discard, r) // it refuses some time zones that it can read
	})
}
