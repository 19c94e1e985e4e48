package report

import (
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

func TestTable(t *testing.T) {
	table := render(t, Sweep.Table, resultOf(profileRows()...))
	mustHave(t, "the table", table,
		"== Stalls == Settings: bulk traffic, 32 senders, 1 flow each, congestion cubic, stall 50ms, 450ms between stalls, load 3s, SRQ limit 256MiB, ACK retry 6, 3 runs.",
		"1 kernel fixed 256 0 (655.36ms) 0 3.31 3.23..3.39 0.438 18.3 110 1.2 0.970",
		"2 infinite fixed 256 18 (5.12ms) forever 1.46",
		"2 infinite 900 4608 6 0 2.10 14400 2700 0",
		"4 smallest 0 0 0 180 96.0 192 1536 250 15.0 256",
		"Row 1 (kernel): two senders never came back",
		"Row 4 (smallest) tried these SRQ sizes (RNR NAKs): 1024 (12.5), 1536 (0).")
	mustLack(t, "the table", table, "cut short")
}

func TestReportsEndWithAdvice(t *testing.T) {
	const load, flags = "bulk traffic, 32 senders, stall 50ms", "--srq-policy windows --srq-size 256 --srq-memory 256MiB --rnr-timer 5.12ms --rnr-retry 6"
	r := resultOf(profileRows()...)
	if table := render(t, Sweep.Table, r); !strings.HasSuffix(table, "For "+load+":\nRow 3 drew no NAK in 32MiB.\n    "+flags+"\n") {
		t.Errorf("the table is:\n%s", table)
	}
	mustHave(t, "the page", render(t, Sweep.HTML, r), load, "<pre>"+flags+"</pre> </section> </body>")
	mustHave(t, "the JSON", render(t, Sweep.JSON, r), `"advice": [ { "load": "`+load+`", "rows": [ 1, 2, 3, 4 ], "row": 3, "flags": [ "--srq-policy", "windows",`)
}

func TestEveryFigureIsShown(t *testing.T) {
	for _, f := range record.Figures {
		r := record.Row{Figures: map[record.Figure]*record.Stat{f: {Mean: 4321 * metricOf(f).unit}}}
		for _, name := range []string{"table", "HTML"} {
			mustHave(t, name+" of "+string(f), render(t, writers[name], resultOf(r)), "4321")
		}
	}
}

func TestUnknownIsNotZero(t *testing.T) {
	row := func(p record.Profile, naks *record.Stat) record.Row {
		return record.Row{Case: record.Case{Profile: p}, Figures: map[record.Figure]*record.Stat{record.RNRNaks: naks, record.Goodput: nil}}
	}
	r := resultOf(row("a", nil), row("b", &record.Stat{}), row("c", &record.Stat{Mean: 0.001}))
	table := render(t, Sweep.Table, r)
	mustHave(t, "the table", table, "RNR # profile NAKs 1 a - 2 b 0 3 c 0.001")
	mustLack(t, "the table", table, "goodput")
	mustHave(t, "the summary", strings.Join(plotTexts(t, r)["summary.svg"], " "), "RNR NAKs in a run - 0 0.001")
}

// Even rows that differ in every setting fit.
func TestTableWidth(t *testing.T) {
	rows := profileRows()
	for _, c := range oneChangeEach(rows[0].Case) {
		rows = append(rows, record.Row{Case: c, Figures: rows[0].Figures})
	}
	for _, r := range []record.Result{sampleResult(), resultOf(rows...)} {
		for line := range strings.SplitSeq(render(t, Sweep.Table, r), "\n") {
			if n := utf8.RuneCountInString(line); n > 120 {
				t.Errorf("%d columns: %s", n, line)
			}
		}
	}
}

func TestNumbers(t *testing.T) {
	for v, want := range map[float64][2]string{
		0: {"0", "0"}, 100: {"100", "100"}, 2: {"2.00", "2"}, 1.0 / 3: {"0.333", "0.333"}, 9.996: {"10.0", "10"}, 0.0004: {"0.000400", "0.0004"},
		1234567.4: {"1234567", "1234567"}, -20.5: {"-20.5", "-20.5"}, 1.5e-20: {"1.5e-20", "1.5e-20"}, 1.5e300: {"1.5e+300", "1.5e+300"},
	} {
		if got := [2]string{number(v), count(v)}; got != want {
			t.Errorf("%g is written %q, want %q", v, got, want)
		}
	}
}

func TestLabel(t *testing.T) {
	kernel, windows, smallest := sampleCase("", record.Kernel), sampleCase("", record.Windows), sampleCase("", record.Smallest)
	lone, patient := windows, windows
	lone.Senders, patient.RNRTimer, patient.RNRRetry = 1, 0, 7
	for _, test := range []struct {
		c     record.Case
		among []record.Case
		want  string
	}{
		{kernel, nil, "kernel"},
		{kernel, []record.Case{kernel, windows, smallest}, "kernel"},
		{smallest, []record.Case{kernel, windows, smallest}, "smallest, SRQ size 1536"},
		{lone, []record.Case{kernel}, "windows, 1 sender"},
		{kernel, []record.Case{kernel, lone}, "kernel, 32 senders"},
		{patient, []record.Case{windows, patient}, "windows, RNR timer 0 (655.36ms), RNR retry forever"},
	} {
		if got := Label(test.c, test.among); got != test.want {
			t.Errorf("got %q, want %q", got, test.want)
		}
	}
}

func TestEverySettingTellsCasesApart(t *testing.T) {
	base := sampleCase("", record.Custom)
	for _, c := range oneChangeEach(base) {
		if both := []record.Case{base, c}; Label(base, both) == Label(c, both) {
			t.Errorf("one label for both of %+v", both)
		}
	}
}

// oneChangeEach returns base once for each field but its group, with that field changed.
func oneChangeEach(base record.Case) []record.Case {
	var cases []record.Case
	for field := range reflect.TypeFor[record.Case]().Fields() {
		c := base
		switch v := reflect.ValueOf(&c).Elem().FieldByIndex(field.Index); {
		case v.CanInt():
			v.SetInt(2*v.Int() + 1)
		case v.CanUint():
			v.SetUint(v.Uint() + 1)
		case v.CanFloat():
			v.SetFloat(v.Float() + 1)
		default:
			v.SetString("other")
		}
		cases = append(cases, c)
	}
	return slices.DeleteFunc(cases, func(c record.Case) bool { return c.Group != base.Group })
}
