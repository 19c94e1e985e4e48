package pair

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func withCredits() record.Case {
	c := plain()
	c.Policy, c.SRQSize, c.SRQMemory = srq.Credits, 16, 100*srq.SlotSize
	return c
}

func TestCreditsDrawNoRNRNakThatTheKernelSees(t *testing.T) {
	r := newRig(t)
	need.Tools(t, "nft", "ethtool")
	for _, h := range []*host.Host{r.A, r.B} {
		_, err := h.Run("nft", countRNRNaks)
		lab.Check(t, err)
		lab.Run(t, h, "ethtool -K eth0 tx-udp-segmentation off")
	}
	c := r.start()
	for i, size := range []int{8, 65536} {
		cs := withCredits()
		cs.Message, cs.Stall, cs.StallGap = size, 0.05, 0.005
		lab.Check(t, r.check(c, cs))
		trial := r.run(c, cs)
		r.await(fmt.Sprintf("Run %d: 400 messages received, 0 RNR NAKs sent.", i+1))
		f := trial.Figures
		if f[record.RNRNaks] != 0 || f[record.Drops] != 0 || len(trial.Latencies) != 400 {
			t.Error("messages met no buffer, or were lost")
		}
		if f[record.PeakMemory] > 100*srq.SlotSize || f[record.PeakMemory] < f[record.PeakBacklog]*srq.SlotSize || f[record.MeanMemory] > f[record.PeakMemory] {
			t.Error("the memory does not fit its limit and its backlog")
		}
	}
	for _, h := range []*host.Host{r.A, r.B} {
		if counted := lab.Run(t, h, "nft list ruleset"); !strings.Contains(counted, "packets 0 ") {
			t.Errorf("the kernel counted:\n%s", counted)
		}
	}
}

func TestWaitForAGrantIsLatencyAndEndsWithTheSendersPatience(t *testing.T) {
	r := newRig(t)
	cs := withCredits()
	cs.Flows, cs.Message, cs.Iterations, cs.Duration, cs.Stall, cs.StallGap = 1, maxMessage, 0, 4, 2, 1
	trial := r.run(r.start(), cs)
	if f := trial.Figures; f[record.Reconnect] == 0 || f[record.RNRNaks] != 0 || !strings.Contains(trial.Note, "no grant") {
		t.Errorf("no QP was replaced: %q", trial.Note)
	}
	if slowest := record.Percentile(1, trial.Latencies); slowest < credit.Patience.Seconds() {
		t.Errorf("the slowest message took %v s", slowest)
	}
}

func TestReceiverWithoutCreditsStillRunsFixedQueues(t *testing.T) {
	r := newRig(t)
	c := r.start()
	c.link.peer.Credits = false
	if err := r.check(c, withCredits()); !errors.Is(err, ErrNoCredits) {
		t.Errorf("got %v", err)
	}
	r.run(c, plain())
}
