package record

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"gonum.org/v1/gonum/stat"
)

// Figure names something that is measured. Counts are those of one run, on all hosts together.
type Figure string

// The figures.
const (
	// Goodput is what the receiving programs got, while there was load.
	Goodput Figure = "goodput_bits_per_second"
	// SmallGoodput and UDPGoodput are their parts of it under Mixed, where bulk would hide that they starve.
	SmallGoodput Figure = "small_goodput_bits_per_second"
	UDPGoodput   Figure = "udp_goodput_bits_per_second"
	// P50, P99 and P999 are the round trips of the probes that were answered.
	P50  Figure = "latency_p50_seconds"
	P99  Figure = "latency_p99_seconds"
	P999 Figure = "latency_p999_seconds"
	// ProbesLost is the fraction that were not.
	ProbesLost Figure = "probes_lost_fraction"
	// Fairness is Jain's index of the senders' goodputs: 1 if equal, 1/n if one takes all.
	Fairness Figure = "fairness"

	RNRNaks Figure = "rnr_naks"
	// RNRWait is the RNR timer times the NAKs that senders waited for, over all QPs.
	RNRWait Figure = "rnr_wait_seconds"
	// RNRErrors and RetryErrors are the QPs lost to IBV_WC_RNR_RETRY_EXC_ERR and IBV_WC_RETRY_EXC_ERR.
	RNRErrors   Figure = "qp_errors_rnr"
	RetryErrors Figure = "qp_errors_retry"
	// Reconnect is the mean time from the loss of a QP until its successor can send.
	Reconnect Figure = "reconnect_seconds"
	// Retransmits is the packets that RC sent again.
	Retransmits Figure = "rc_retransmits"
	// Drops is the IP packets that the daemons discarded, and SocketDrops what
	// the embedded engine's UDP sockets had no room for.
	Drops       Figure = "drops"
	SocketDrops Figure = "socket_drops"
	// UDPOverflows is the datagrams that were delivered, and that the receiving programs' sockets had no room for.
	UDPOverflows Figure = "udp_overflows"

	TCPRetransmits Figure = "tcp_retransmits"
	TCPTimeouts    Figure = "tcp_timeouts"
	// TCPLost is the connections that were reset or gave up.
	TCPLost Figure = "tcp_connections_lost"
	// PeakWindows is the greatest sum of the windows that the senders' sockets saw.
	PeakWindows Figure = "peak_sender_window_bytes"

	// The rest are of the receiver's SRQ. Memory is what a card would pin.
	MeanMemory Figure = "mean_srq_memory_bytes"
	PeakMemory Figure = "peak_srq_memory_bytes"
	// PeakTarget is the most buffers that the policy asked for, up to the limit.
	PeakTarget Figure = "peak_srq_target"
	// PeakBacklog is the most messages that had arrived and waited for delivery,
	// and PeakBacklogBytes the most bytes.
	PeakBacklog      Figure = "peak_backlog"
	PeakBacklogBytes Figure = "peak_backlog_bytes"
	// RestPosted is the most buffers that were posted at the end of a pause.
	RestPosted Figure = "posted_at_rest"
)

// Figures lists them all, in the order in which they are shown.
var Figures = []Figure{
	Goodput, SmallGoodput, UDPGoodput, P50, P99, P999, ProbesLost, Fairness,
	RNRNaks, RNRWait, RNRErrors, RetryErrors, Reconnect, Retransmits, Drops, SocketDrops, UDPOverflows,
	TCPRetransmits, TCPTimeouts, TCPLost, PeakWindows,
	MeanMemory, PeakMemory, PeakTarget, PeakBacklog, PeakBacklogBytes, RestPosted,
}

// Trial is one run of a case.
type Trial struct {
	// Figures leaves out what cannot be known, and the three of latency.
	Figures map[Figure]float64
	// Latencies is the round trip of each probe that was answered.
	Latencies []time.Duration
	Timeline  []Sample
	Note      string
}

// maxSamples bounds a row's timeline.
const maxSamples = 600

// NewRow sums up the trials of a case, of which there is at least one.
func NewRow(c Case, trials []Trial) Row {
	first := trials[0].Timeline
	row := Row{Case: c, Figures: map[Figure]*Stat{}, Timeline: Merge(first, len(first)/maxSamples+1)}
	runs := map[Figure][]float64{}
	var pooled []time.Duration
	for _, t := range trials {
		found := map[Figure]float64{P50: Percentile(0.5, t.Latencies), P99: Percentile(0.99, t.Latencies), P999: Percentile(0.999, t.Latencies)}
		maps.Copy(found, t.Figures)
		for f, value := range found {
			if finite(value) {
				runs[f] = append(runs[f], value)
			}
		}
		pooled = append(pooled, t.Latencies...)
		row.Note = cmp.Or(row.Note, t.Note)
	}
	for _, f := range Figures {
		row.Figures[f] = nil
		if r := runs[f]; len(r) > 0 {
			row.Figures[f] = &Stat{Mean: stat.Mean(r, nil), Min: slices.Min(r), Max: slices.Max(r), Runs: r}
		}
	}
	row.Latency = distribution(pooled)
	return row
}

// finite reports whether JSON can hold v.
func finite(v float64) bool { return !math.IsNaN(v) && !math.IsInf(v, 0) }

func sortedSeconds(times []time.Duration) []float64 {
	seconds := make([]float64, len(times))
	for i, d := range times {
		seconds[i] = d.Seconds()
	}
	slices.Sort(seconds)
	return seconds
}

// Percentile returns the seconds that that fraction of the times are within, or NaN if there are none.
func Percentile(fraction float64, times []time.Duration) float64 {
	if len(times) == 0 {
		return math.NaN()
	}
	return stat.Quantile(fraction, stat.Empirical, sortedSeconds(times), nil)
}

// distribution returns ten points for each nine of the tail, as far as there are probes to tell.
func distribution(times []time.Duration) []Quantile {
	seconds := sortedSeconds(times)
	curve := []Quantile{}
	for step := 0.0; math.Pow(10, step/10) <= float64(len(seconds)); step++ {
		fraction := 1 - math.Pow(10, -step/10)
		curve = append(curve, Quantile{fraction, stat.Quantile(fraction, stat.Empirical, seconds, nil)})
	}
	return curve
}

// Merge makes one sample of every n neighbours, and keeps the peaks.
func Merge(samples []Sample, n int) []Sample {
	out := []Sample{}
	for group := range slices.Chunk(samples, n) {
		merged := group[len(group)-1]
		for _, s := range group {
			merged.OpenWindowBytes, merged.MemoryBytes = max(merged.OpenWindowBytes, s.OpenWindowBytes), max(merged.MemoryBytes, s.MemoryBytes)
			merged.Posted, merged.Backlog = max(merged.Posted, s.Posted), max(merged.Backlog, s.Backlog)
		}
		out = append(out, merged)
	}
	return out
}

// Jain returns the fairness index of shares, or false if all are zero.
func Jain(shares []float64) (float64, bool) {
	var sum, squares float64
	for _, s := range shares {
		sum, squares = sum+s, squares+s*s
	}
	return sum * sum / (float64(len(shares)) * squares), squares > 0
}
