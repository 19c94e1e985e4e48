package advice

import (
	"fmt"
	"strconv"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

type row struct {
	record.Row
	number int // from 1, through the whole result
}

// most returns a figure's greatest value in any run, or 0 if it is not known.
func (r row) most(f record.Figure) float64 {
	if s := r.Figures[f]; s != nil {
		return max(s.Max, s.Mean)
	}
	return 0
}

// A row whose NAKs were not counted drew neither some nor none.
func (r row) drewSome() bool { return r.most(record.RNRNaks) > 0 }
func (r row) drewNone() bool { return r.Figures[record.RNRNaks] != nil && !r.drewSome() }

// carriedLoad reports whether traffic flowed, and kept its QPs and connections.
func (r row) carriedLoad() bool {
	return r.most(record.Goodput) > 0 && r.most(record.RNRErrors)+r.most(record.RetryErrors)+r.most(record.TCPLost) == 0
}

// queue is the settings of an SRQ.
type queue struct {
	policy srq.Policy
	size   int
	limit  int64
}

// queue returns the row's SRQ as the daemon would have it. Between two hosts, a fixed one's buffers may have been smaller.
func (r row) queue() queue {
	q := queue{r.Case.Policy, r.Case.SRQSize, r.Case.SRQMemory}
	if q.policy == srq.Fixed {
		q.limit = int64(q.size) * srq.SlotSize
	}
	return q
}

// memory returns the most that the row's SRQ takes in the daemon.
func (r row) memory() int64 {
	q, peak := r.queue(), r.most(record.PeakMemory)
	if q.policy == srq.Fixed || peak <= 0 || peak > float64(q.limit) {
		return q.limit
	}
	return int64(peak)
}

func (r row) timer() verbs.RNRTimer { return verbs.RNRTimerFromCode(r.Case.RNRTimer) }

// runnable reports whether `ipoibd run` takes the row's flags, and means by them what was measured.
func (r row) runnable() bool {
	c, q := r.Case, r.queue()
	policy, err := srq.ParsePolicy(string(q.policy))
	return err == nil && policy == q.policy &&
		q.size >= 1 && int64(q.size) <= q.limit/srq.SlotSize && q.limit <= arg.MaxSRQMemory &&
		r.timer().Code() == c.RNRTimer && c.RNRRetry <= verbs.RetryForever && c.AckTimeout <= verbs.MaxTimeout && c.Retry < verbs.RetryForever
}

// flags is for a row that is runnable.
func (r row) flags() []string {
	c, q := r.Case, r.queue()
	flags := []string{
		"--srq-policy", string(q.policy), "--srq-size", strconv.Itoa(q.size), "--srq-memory", exactSize(q.limit),
		"--rnr-timer", fmt.Sprintf("%gms", float64(r.timer().Duration())/float64(time.Millisecond)),
	}
	if c.RNRRetry != verbs.RetryForever {
		flags = append(flags, "--rnr-retry", strconv.Itoa(int(c.RNRRetry)))
	}
	if c.AckTimeout != 0 {
		flags = append(flags, "--ack-timeout", strconv.Itoa(int(c.AckTimeout)))
	}
	if c.Retry != daemon.DefaultRetry {
		flags = append(flags, "--retry", strconv.Itoa(int(c.Retry)))
	}
	return flags
}

// exactSize drops only what is too little for a buffer.
func exactSize(bytes int64) string {
	if bytes%units.MiB == 0 {
		return fmt.Sprintf("%dMiB", bytes/units.MiB)
	}
	return fmt.Sprintf("%dKiB", bytes/units.KiB)
}
