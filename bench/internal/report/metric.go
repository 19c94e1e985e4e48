package report

import (
	"math"
	"strings"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// head is the two lines above a column.
type head struct{ Top, Bottom string }

// The units in which figures are shown.
const (
	gigabit     = 1e9
	millisecond = 1e-3
	microsecond = 1e-6
	mebibyte    = 1 << 20
	percent     = 0.01
)

// metric is how one figure is shown.
type metric struct {
	figure record.Figure
	head   head
	unit   float64
	format func(float64) string
	// trouble says that anything but zero deserves a look.
	trouble bool
	meaning string
}

// topic is figures that belong side by side.
type topic struct {
	name    string
	metrics []metric
}

var topics = []topic{
	{"Speed", []metric{
		{record.Goodput, head{"goodput", "Gb/s"}, gigabit, number, false, "What the receiving programs got while there was load. Beside it are the least and the most of the repeats."},
		{record.SmallGoodput, head{"small", "Gb/s"}, gigabit, number, false, "The part of a mixed load's goodput that was small writes."},
		{record.UDPGoodput, head{"UDP", "Gb/s"}, gigabit, number, false, "The part of it that was UDP."},
		{record.P50, head{"p50", "ms"}, millisecond, number, false, "The median round trip of the probes that were answered."},
		{record.P99, head{"p99", "ms"}, millisecond, number, false, "The round trip that 99% of the answered probes kept within."},
		{record.P999, head{"p99.9", "ms"}, millisecond, number, false, "The same for 99.9%. With under a thousand probes in a run, it is the slowest."},
		{record.ProbesLost, head{"probes", "lost %"}, percent, count, true, "Probes that got no answer. The latencies leave them out."},
		{record.Fairness, head{"", "fairness"}, 1, number, false, "Jain's index of the senders' goodputs: 1 if they are equal, 1/n if one takes all."},
	}},
	{"RNR and loss", []metric{
		{record.RNRNaks, head{"RNR", "NAKs"}, 1, count, true, "Times that a message found no receive buffer, in either direction."},
		{record.RNRWait, head{"RNR wait", "ms"}, millisecond, number, true, "The RNR timer times the NAKs that senders waited for, summed over all QPs."},
		{record.RNRErrors, head{"QP errors", "RNR"}, 1, count, true, "QPs lost to IBV_WC_RNR_RETRY_EXC_ERR."},
		{record.RetryErrors, head{"QP errors", "timeout"}, 1, count, true, "QPs lost to IBV_WC_RETRY_EXC_ERR."},
		{record.Reconnect, head{"reconnect", "ms"}, millisecond, number, false, "The mean time from the loss of a QP until its successor can send. A stalled receiver does not answer, so this includes the rest of the stall."},
		{record.Retransmits, head{"RC", "retrans"}, 1, count, false, "Packets that RC sent again."},
		{record.Drops, head{"", "drops"}, 1, count, true, "IP packets that the daemons discarded or, between two hosts, messages that failed."},
		{record.SocketDrops, head{"socket", "drops"}, 1, count, true, "What the embedded engine's UDP sockets had no room for. A card has no such sockets."},
		{record.UDPOverflows, head{"UDP", "overflows"}, 1, count, false, "Datagrams that were delivered, and that the receiving programs' sockets had no room for. They are no part of the goodput."},
	}},
	{"TCP", []metric{
		{record.TCPRetransmits, head{"TCP", "retrans"}, 1, count, false, "Segments that TCP sent again."},
		{record.TCPTimeouts, head{"TCP", "timeouts"}, 1, count, true, "Times that TCP's retransmission timer ran out."},
		{record.TCPLost, head{"TCP conns", "lost"}, 1, count, true, "Connections that were reset or gave up."},
		{record.PeakWindows, head{"windows", "peak MiB"}, mebibyte, number, false, "The greatest sum of the windows that the senders' sockets saw."},
	}},
	{"Receiver's SRQ", []metric{
		{record.MeanMemory, head{"SRQ mean", "MiB"}, mebibyte, number, false, "The memory that a card would pin, over the whole run."},
		{record.PeakMemory, head{"SRQ peak", "MiB"}, mebibyte, number, false, "The same at its greatest."},
		{record.PeakTarget, head{"target", "peak"}, 1, count, false, "The most buffers that the policy asked for, up to the limit."},
		{record.PeakBacklog, head{"backlog", "peak"}, 1, count, false, "The most messages that had arrived and waited for delivery. Each takes one buffer, however many packets it carries."},
		{record.PeakBacklogBytes, head{"backlog", "MiB"}, mebibyte, number, false, "The most bytes that waited so."},
		{record.RestPosted, head{"posted", "at rest"}, 1, count, false, "The most buffers that were posted at the end of a pause."},
	}},
}

// metricOf returns how f is shown.
func metricOf(f record.Figure) metric {
	for _, t := range topics {
		for _, m := range t.metrics {
			if m.figure == f {
				return m
			}
		}
	}
	panic("report: no measure for " + f)
}

// stat returns the figure of row in m's unit, or false if it is not known.
func (m metric) stat(row record.Row) (record.Stat, bool) {
	s := row.Figures[m.figure]
	if s == nil || math.IsNaN(s.Mean) {
		return record.Stat{}, false
	}
	return record.Stat{Mean: s.Mean / m.unit, Min: s.Min / m.unit, Max: s.Max / m.unit, Runs: s.Runs}, true
}

// mean returns the mean over the repeats, as text.
func (m metric) mean(row record.Row) string {
	if s, ok := m.stat(row); ok {
		return m.format(s.Mean)
	}
	return unknown
}

// spread returns the least and the most of the repeats. One run has no spread.
func (m metric) spread(row record.Row) string {
	if s, ok := m.stat(row); ok && len(s.Runs) > 1 {
		return m.format(s.Min) + ".." + m.format(s.Max)
	}
	return unknown
}

func (m metric) term() term {
	return term{strings.TrimSpace(m.head.Top + " " + m.head.Bottom), m.meaning}
}
