package report

import (
	"math"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// Everything in this file is made up.

func sampleCase(group string, profile record.Profile) record.Case {
	c := record.Case{
		Group: group, Profile: profile, Policy: srq.Fixed, SRQSize: 256, SRQMemory: 256 << 20, RNRTimer: 18, RNRRetry: 6, Retry: 6,
		Traffic: record.Bulk, Senders: 32, Flows: 1, Congestion: "cubic", Stall: 0.05, StallGap: 0.45, Duration: 3, Bursts: 1, Repeats: 3,
	}
	switch profile {
	case record.Kernel:
		c.RNRTimer, c.RNRRetry = 0, 0
	case record.Infinite:
		c.RNRRetry = verbs.RetryForever
	case record.Windows:
		c.Policy = srq.Windows
	case record.Smallest:
		c.SRQSize = 1536
	default:
	}
	return c
}

// sampleRow has every figure. Those of trouble are in proportion to naks.
func sampleRow(c record.Case, naks float64) record.Row {
	var trials []record.Trial
	for run := range c.Repeats {
		t := record.Trial{Figures: map[record.Figure]float64{
			record.Goodput: (4e9 + 1e8*float64(run)) / (1 + naks/500), record.ProbesLost: naks / 1e4, record.Fairness: 0.97,
			record.RNRNaks: naks, record.RNRWait: naks * 0.00512, record.RNRErrors: math.Floor(naks / float64(1+20*int(c.RNRRetry))), record.RetryErrors: 0,
			record.Reconnect: 0.0021, record.Retransmits: naks * 16, record.Drops: naks * 3, record.SocketDrops: 0,
			record.TCPRetransmits: naks * 2, record.TCPTimeouts: 0, record.TCPLost: 0, record.PeakWindows: 180 << 20,
			record.MeanMemory: float64(c.SRQSize << 16), record.PeakMemory: float64(c.SRQSize << 17), record.PeakTarget: float64(c.SRQSize),
			record.PeakBacklog: 250, record.PeakBacklogBytes: 15 << 20, record.RestPosted: 256,
		}}
		for i := range 500 {
			t.Latencies = append(t.Latencies, time.Duration((1e5+naks*1e3)*500/float64(i+1)))
			if sent := uint64(naks) * uint64(i/100) / 4; i%100 < 90 {
				t.Timeline = append(t.Timeline, record.Sample{
					Seconds: float64(i) * 0.006, OpenWindowBytes: int64(i) << 18, Posted: c.SRQSize - i%7, MemoryBytes: int64(c.SRQSize) << 16,
					Backlog: 250 / (1 + i%100), RNRNaks: &sent,
				})
			}
		}
		trials = append(trials, t)
	}
	return record.NewRow(c, trials)
}

func resultOf(rows ...record.Row) record.Result {
	m := record.Machine{Provider: verbs.Soft, Device: "veth0", Emulated: true, Kernel: "6.12.0-made-up", CPU: "Imaginary 9000", Cores: 2}
	return record.Result{
		Version: record.Version, Level: record.IP, Started: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
		Program: "ipoibd 0.0.0", Args: []string{"bench", "rnr"}, Sender: m, Receiver: m, Planned: len(rows), Rows: rows,
	}
}

func profileRows() []record.Row {
	rows := []record.Row{
		sampleRow(sampleCase("Stalls", record.Kernel), 120), sampleRow(sampleCase("Stalls", record.Infinite), 900),
		sampleRow(sampleCase("Stalls", record.Windows), 0), sampleRow(sampleCase("Stalls", record.Smallest), 0),
	}
	rows[0].Note = "two senders never came back"
	rows[3].Search = []record.Attempt{{SRQSize: 1024, RNRNaks: 12.5}, {SRQSize: 1536}}
	return rows
}

func gridRows(timers []uint8, retries []verbs.Retries) []record.Row {
	var rows []record.Row
	for _, timer := range timers {
		for _, retry := range retries {
			c := sampleCase("Timers", record.Custom)
			c.RNRTimer, c.RNRRetry = timer, retry
			rows = append(rows, sampleRow(c, 2000/float64(verbs.RNRTimerFromCode(timer))))
		}
	}
	return rows
}

func sampleResult() record.Result {
	return resultOf(append(profileRows(), gridRows([]uint8{0, 1, 18}, []verbs.Retries{0, 3, 7})...)...)
}
