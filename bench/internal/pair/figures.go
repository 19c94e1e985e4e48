package pair

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// summarize makes a trial of the two ends' accounts. The sends stand for the probes.
func summarize(t params, sent sendStats, got *report) record.Trial {
	f := map[record.Figure]float64{
		record.RNRErrors:        float64(sent.rnrErrors),
		record.RetryErrors:      float64(sent.retryErrors),
		record.Drops:            float64(sent.failed),
		record.PeakBacklog:      float64(got.PeakBacklog),
		record.PeakBacklogBytes: float64(got.PeakBacklog) * float64(t.Message),
	}
	memory := got.Memory
	if !t.credits() {
		memory = &memoryUse{t.memory(), t.memory(), t.SRQSize}
	}
	if memory != nil {
		f[record.MeanMemory], f[record.PeakMemory], f[record.PeakTarget] = float64(memory.MeanBytes), float64(memory.PeakBytes), float64(memory.PeakTarget)
	}
	if ended := sent.acked + sent.failed; ended > 0 {
		f[record.ProbesLost] = float64(sent.failed) / float64(ended)
	}
	if sent.reconnects > 0 {
		f[record.Reconnect] = sent.reconnecting.Seconds() / float64(sent.reconnects)
	}

	goodput, rates := byteRates(t, sent.took, got.Shares)
	f[record.Goodput] = 8 * goodput
	if index, ok := record.Jain(rates); ok {
		f[record.Fairness] = index
	}

	add := func(figure record.Figure, count *uint64) {
		if count != nil {
			f[figure] += float64(*count)
		}
	}
	add(record.RNRNaks, cmp.Or(got.Counts.RNRNaksSent, sent.counts.RNRNaksReceived))
	if _, counted := f[record.RNRNaks]; counted && t.credits() {
		add(record.RNRNaks, cmp.Or(sent.counts.RNRNaksSent, got.Counts.RNRNaksReceived)) // of grants
	}
	add(record.Retransmits, sent.counts.Retransmits)
	add(record.SocketDrops, sent.counts.SocketDrops)
	add(record.SocketDrops, got.Counts.SocketDrops)
	if naks := cmp.Or(sent.counts.RNRNaksReceived, got.Counts.RNRNaksSent); naks != nil {
		// Nobody waits for the NAK that ends a QP.
		f[record.RNRWait] = max(0, float64(*naks)-float64(sent.rnrErrors)) * t.rnrTimer().Duration().Seconds()
	}
	return record.Trial{Figures: f, Latencies: sent.latencies, Timeline: got.Timeline, Note: note(sent, got)}
}

// byteRates returns the bytes a second of all flows together, and of each.
func byteRates(t params, sending time.Duration, shares []share) (all float64, each []float64) {
	var longest time.Duration
	for _, s := range shares {
		longest = max(longest, s.Time)
	}
	// Given iterations, flows differ in how long they take. The receiver's clock
	// misses the journey of the first messages, which is much of a short run.
	missed := max(time.Nanosecond, sending-longest)
	rate := func(bytes int64, took time.Duration) float64 {
		return float64(bytes) / cmp.Or(t.Duration.Duration().Seconds(), max(0, took).Seconds()+missed.Seconds())
	}
	for _, s := range shares {
		all, each = all+rate(s.Bytes, longest), append(each, rate(s.Bytes, s.Time))
	}
	return all, each
}

func note(sent sendStats, got *report) string {
	var notes []string
	if sent.otherError != verbs.Success {
		notes = append(notes, fmt.Sprintf("a QP was lost to %v", sent.otherError))
	}
	if sent.starved > 0 {
		notes = append(notes, fmt.Sprintf("QPs that got no grant for %v were replaced, as the daemon's are", credit.Patience))
	}
	if got.Counts.PortWide && got.Counts.RNRNaksSent != nil {
		notes = append(notes, "RNR NAKs are those of the receiver's whole port")
	}
	if c := sent.counts; c.PortWide && cmp.Or(c.RNRNaksReceived, c.Retransmits) != nil {
		notes = append(notes, "the sender's RNR NAKs and retransmits are those of its whole port, which counts timeouts, not packets")
	}
	return strings.Join(notes, "; ")
}
