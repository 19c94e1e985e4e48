package e2e

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const (
	senders = 8
	segment = 65480
	// idleAfter is how long a paused flow keeps its buffers.
	idleAfter = 5 * time.Second
)

// windowsAgree waits until the receiver's ledger has what the senders' kernel
// believes, and returns the receiver's SRQ as it then was.
func windowsAgree(from, to *node, when string) (q srq.Stats) {
	t := from.t
	t.Helper()
	var sum int64
	lab.Eventually(t, patience, func() error {
		windows := numbers(t, `snd_wnd:(\d+)`, from.run("ss -tinH state established"))
		q, sum = to.status().SRQ, 0
		for _, w := range windows {
			sum += w
		}
		if len(windows) != senders || max(sum-q.OpenWindowBytes, q.OpenWindowBytes-sum) > senders*segment {
			return fmt.Errorf("%s: ss shows %v, in all %d, and status %+v", when, windows, sum, q)
		}
		return nil
	})
	t.Logf("%s: snd_wnd %d, open_window_bytes %d, target %d, posted %d; resident %.1f MiB, the sender %.1f",
		when, sum, q.OpenWindowBytes, q.Target, q.Posted, to.resident(), from.resident())
	return q
}

// burstIsCovered lets the flows run and pause, and requires buffers for all their windows.
func burstIsCovered(f *flows, from, to *node, when string) {
	t := f.t
	t.Helper()
	var q srq.Stats
	lab.Eventually(t, 4*patience, func() error {
		f.resume()
		sending := time.Now()
		f.pause()
		if q = windowsAgree(from, to, when); time.Since(sending) > idleAfter/2 {
			return errors.New("this machine is too slow to look before the flows turn idle")
		}
		return nil
	})
	if int64(q.Target-q.Floor)*segment < q.OpenWindowBytes || q.Posted < q.Target || q.UncoveredBytes != 0 {
		t.Errorf("%s: the windows are not covered: %+v", when, q)
	}
}

func TestSRQFollowsTheWindows(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ss")
	// Eight windows of the largest size that Linux gives by default are just above the default limit.
	const flags = "--keep --queues 4 --srq-policy windows --srq-memory 512MiB"
	for _, restart := range []bool{false, true} {
		t.Run(map[bool]string{false: "new connections", true: "connections older than the daemon"}[restart], func(t *testing.T) {
			t.Parallel()
			a, b := jumbo.pair(t, "", flags)
			idle, idleMiB := b.status().SRQ, b.resident()
			f := startFlows(a, b, senders)
			burstIsCovered(f, a, b, "paused")
			if restart {
				b.kill()
				b.start(flags)
				windowsAgree(a, b, "restarted")
				burstIsCovered(f, a, b, "paused again")
			}

			f.close()
			closed := time.Now()
			lab.Eventually(t, patience, func() error {
				time.Sleep(200 * time.Millisecond)
				q, mib := b.status().SRQ, max(a.resident(), b.resident())
				if q.OpenWindowBytes != 0 || q.Target > idle.Target || q.Posted > idle.Posted || q.MemoryBytes > 2*idle.MemoryBytes || mib > idleMiB+6 {
					return fmt.Errorf("%.1f MiB resident and %+v; at the start, %.1f MiB and %+v", mib, q, idleMiB, idle)
				}
				return nil
			})
			t.Logf("fell back in %v: resident %.1f MiB, the sender %.1f; at the start %.1f",
				time.Since(closed).Round(100*time.Millisecond), b.resident(), a.resident(), idleMiB)
		})
	}
}
