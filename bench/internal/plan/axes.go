package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	maxSenders = 32
	maxFlows   = 1024
	// The least MSS that Linux takes, and the most that fits.
	minMSS, maxMSS = 88, datapath.MaxMTU - 40
)

// axis is a flag that was given, with a change to a case for each of its values.
type axis struct {
	flag  string
	only  record.Level // the one level at which it has a meaning, if not both
	steps []func(*record.Case)
	err   error
}

const both record.Level = ""

// over reads an axis, whose values go into the field that field points at.
func over[T comparable](flag string, only record.Level, given list, read func(string) (T, error), field func(*record.Case) *T) axis {
	a := axis{flag: flag, only: only}
	seen := map[T]bool{}
	for _, texts := range given {
		count := 0
		for text := range strings.SplitSeq(texts, ",") {
			if text = strings.TrimSpace(text); text == "" {
				continue
			}
			count++
			v, err := read(text)
			if err != nil {
				return axis{err: fmt.Errorf("%s: %w", flag, err)}
			}
			if !seen[v] {
				seen[v] = true
				a.steps = append(a.steps, func(c *record.Case) { *field(c) = v })
			}
		}
		if count == 0 {
			return axis{err: fmt.Errorf("%s has an empty list: give it values, or leave it out", flag)}
		}
	}
	return a
}

// axes returns those that were given, less the profile. Later ones vary faster,
// so rows that differ only in the receiver's settings end up side by side.
func (f *Flags) axes() []axis {
	type c = *record.Case
	ip, pair := record.IP, record.Verbs
	return slices.DeleteFunc([]axis{
		over("--traffic", ip, f.Traffic, readTraffic, func(c c) *record.Traffic { return &c.Traffic }),
		over("--senders", ip, f.Senders, arg.Between[int](1, maxSenders), func(c c) *int { return &c.Senders }),
		over("--flows", both, f.Flows, arg.Between[int](1, maxFlows), func(c c) *int { return &c.Flows }),
		over("--congestion", ip, f.Congestion, readCongestion, func(c c) *string { return &c.Congestion }),
		over("--mss", ip, f.MSS, arg.Between[int](minMSS, maxMSS), func(c c) *int { return &c.MSS }),
		over("--rate", ip, f.Rate, readRate, func(c c) *int64 { return &c.Rate }),
		over("--path-mtu", both, f.PathMTU, readPathMTU, func(c c) *int { return &c.PathMTU }),
		over("--size", pair, f.Size, readMessageSize, func(c c) *int { return &c.Message }),
		over("--tx-depth", pair, f.TxDepth, arg.Between[int](1, 8192), func(c c) *int { return &c.SendDepth }),
		over("--iters", pair, f.Iters, arg.Between[int](1, 1e9), func(c c) *int { return &c.Iterations }),
		over("--duration", both, f.Duration, bareSeconds(seconds("100ms", "1h")), func(c c) *record.Seconds { return &c.Duration }),
		over("--pause", ip, f.Pause, bareSeconds(seconds("0s", "1h")), func(c c) *record.Seconds { return &c.Pause }),
		over("--bursts", ip, f.Bursts, arg.Between[int](1, 1000), func(c c) *int { return &c.Bursts }),
		over("--between", ip, f.Between, readBetween, func(c c) *record.Between { return &c.Between }),
		over("--stall-gap", both, f.StallGap, seconds("10ms", "1h"), func(c c) *record.Seconds { return &c.StallGap }),
		over("--stall", both, f.Stall, seconds("0s", "10s"), func(c c) *record.Seconds { return &c.Stall }),
		over("--ack-timeout", both, f.AckTimeout, verbs.ParseAckTimeout, func(c c) *verbs.Timeout { return &c.AckTimeout }),
		over("--retry", both, f.Retry, arg.Between[verbs.Retries](0, 6), func(c c) *verbs.Retries { return &c.Retry }),
		over("--srq-memory", both, f.SRQMemory, arg.SRQMemory[int64], func(c c) *int64 { return &c.SRQMemory }),
		over("--srq-policy", both, f.SRQPolicy, srq.ParsePolicy, func(c c) *srq.Policy { return &c.Policy }),
		over("--srq-size", both, f.SRQSize, arg.Between[int](1, arg.MaxSRQMemory/srq.SlotSize), func(c c) *int { return &c.SRQSize }),
		over("--rnr-timer", both, f.RNRTimer, readRNRTimer, func(c c) *uint8 { return &c.RNRTimer }),
		over("--rnr-retry", both, f.RNRRetry, readRNRRetry, func(c c) *verbs.Retries { return &c.RNRRetry }),
	}, func(a axis) bool { return len(a.steps) == 0 && a.err == nil })
}
