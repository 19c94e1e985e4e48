package e2e

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

// proc returns a file of the daemon's directory in /proc.
func (n *node) proc(name string) string {
	n.t.Helper()
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", n.daemon.Cmd.Process.Pid, name))
	lab.Check(n.t, err)
	return string(data)
}

// resident returns the daemon's resident memory in MiB.
func (n *node) resident() float64 {
	n.t.Helper()
	return float64(numbers(n.t, `VmRSS:\s*(\d+) kB`, n.proc("status"))[0]) / 1024
}

// ticks returns the daemon's user and system time, in hundredths of a second.
func (n *node) ticks() int64 {
	n.t.Helper()
	fields := numbers(n.t, ` -?(\d{1,18})`, n.proc("stat")) // from the parent's PID on
	return fields[10] + fields[11]
}

func TestIdleDaemonIsSmallAndStill(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	a.ping("-s 60000 " + b.v4)
	// The first period may hold the end of the start, when the census is loaded.
	lab.Eventually(t, patience, func() error {
		const seconds = 5
		before := a.ticks()
		time.Sleep(seconds * time.Second)
		percent, mib := float64(a.ticks()-before)/seconds, a.resident()
		figures := fmt.Sprintf("%.1f MiB resident, %.1f%% of a core", mib, percent)
		if mib >= 50 || percent >= 1 {
			return fmt.Errorf("%s: want under 50 MiB and 1%%", figures)
		}
		t.Log(figures)
		return nil
	})
}
