package advice

import (
	"slices"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const mib = 1 << 20

type change func(*record.Row)

// made returns a made-up row that carried its load with no NAK, but for the changes.
func made(policy srq.Policy, size int, changes ...change) record.Row {
	r := record.Row{
		Case:    record.Case{Policy: policy, SRQSize: size, SRQMemory: 256 * mib, RNRTimer: 20, RNRRetry: 6, Retry: 6, Traffic: record.Bulk},
		Figures: map[record.Figure]*record.Stat{record.RNRNaks: {}, record.Goodput: {Mean: 1, Max: 1}},
	}
	for _, apply := range changes {
		apply(&r)
	}
	return r
}

func figure(f record.Figure, most float64) change {
	return func(r *record.Row) { r.Figures[f] = &record.Stat{Mean: most / 3, Max: most} }
}

func timers(code uint8, retry verbs.Retries) change {
	return func(r *record.Row) { r.Case.RNRTimer, r.Case.RNRRetry = code, retry }
}

func ackTimeout(code verbs.Timeout) change { return func(r *record.Row) { r.Case.AckTimeout = code } }
func peak(mebibytes float64) change        { return figure(record.PeakMemory, mebibytes*mib) }

func TestAdvice(t *testing.T) {
	const credits = "--srq-policy credits --srq-size 256 --srq-memory 256MiB "
	oneNAK, lostQP := figure(record.RNRNaks, 1), figure(record.RetryErrors, 1)
	for name, test := range map[string]struct {
		rows        []record.Row
		flags, says string
	}{
		"the peak counts, not the limit": {
			[]record.Row{made(srq.Fixed, 16, oneNAK), made(srq.Fixed, 512), made(srq.Windows, 256, peak(90)), made(srq.Credits, 256, peak(20))},
			credits + "--rnr-timer 10.24ms --rnr-retry 6", "Row 4 drew no NAK in 20MiB.",
		},
		"a fixed queue that is smaller": {
			[]record.Row{made(srq.Credits, 256, peak(20)), made(srq.Fixed, 100)},
			"--srq-policy fixed --srq-size 100 --srq-memory 6400KiB --rnr-timer 10.24ms --rnr-retry 6", "credits, drew none in 20MiB (row 1)",
		},
		"code 0 is the longest timer, and noise chooses none": {
			[]record.Row{made(srq.Credits, 256, peak(18), timers(0, 6)), made(srq.Credits, 256, peak(20), timers(12, 0)), made(srq.Credits, 256, peak(20), timers(12, 3))},
			credits + "--rnr-timer 0.64ms --rnr-retry 3", "Row 3",
		},
		"forever is left out": {
			[]record.Row{made(srq.Credits, 256, timers(12, verbs.RetryForever))}, credits + "--rnr-timer 0.64ms", "run refuses it",
		},
		"an ACK timeout that loses QPs is too low": {
			[]record.Row{made(srq.Credits, 256, ackTimeout(2), lostQP), made(srq.Credits, 256, ackTimeout(14)), made(srq.Credits, 256, ackTimeout(10))},
			credits + "--rnr-timer 10.24ms --rnr-retry 6 --ack-timeout 10", "Row 3",
		},
		"a queue at its edge": {
			[]record.Row{made(srq.Credits, 256, timers(1, 6), oneNAK), made(srq.Credits, 256)}, credits + "--rnr-timer 10.24ms --rnr-retry 6", "drew NAKs in row 1",
		},
		"all drew NAKs":   {[]record.Row{made(srq.Fixed, 8, oneNAK, lostQP), made(srq.Fixed, 16, oneNAK)}, "", "Every row drew RNR NAKs. Try --profile credits"},
		"credits did too": {[]record.Row{made(srq.Credits, 8, oneNAK)}, "", "Try a larger --srq-size"},
		"only lost QPs":   {[]record.Row{made(srq.Fixed, 8, lostQP)}, "", "--ack-timeout"},
		"not counted":     {[]record.Row{made(srq.Fixed, 8, func(r *record.Row) { r.Figures[record.RNRNaks] = nil })}, "", "not counted"},
		"the old flight":  {[]record.Row{made("flight", 256)}, "", "no such settings"},
		"beyond run":      {[]record.Row{made(srq.Fixed, 1<<20), made(srq.Credits, 8192), made(srq.Fixed, 8, timers(32, 0))}, "", "no such settings"},
	} {
		all := For(test.rows)
		if a := all[0]; len(all) != 1 || strings.Join(a.Flags, " ") != test.flags || !strings.Contains(a.Text, test.says) || (a.Row == nil) != (test.flags == "") {
			t.Errorf("%s: %+v", name, all)
		}
	}
}

func TestEachLoadHasItsOwnAdvice(t *testing.T) {
	udp, elsewhere := func(r *record.Row) { r.Case.Traffic = record.UDP }, func(r *record.Row) { r.Case.Group, r.Case.Repeats = "other", 9 }
	all := For([]record.Row{made(srq.Fixed, 64), made(srq.Fixed, 512, udp), made(srq.Fixed, 32, elsewhere)})
	if len(all) != 2 || !slices.Equal(all[0].Rows, []int{1, 3}) || *all[0].Row != 3 || *all[1].Row != 2 || *all[1].MemoryBytes != 32*mib {
		t.Errorf("got %+v", all)
	}
}
