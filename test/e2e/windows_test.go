package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/internal/need"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/lab"
)

// flows is bulk TCP connections, over IPv4 and IPv6 in turn, that can be paused.
type flows struct {
	t              *testing.T
	senders        []net.Conn
	sending        sync.WaitGroup
	paused         atomic.Bool
	sent, received atomic.Int64
	failure        atomic.Pointer[error]
}

// startFlows returns n connections that are paused.
func startFlows(from, to *node, n int) *flows {
	from.t.Helper()
	f := &flows{t: from.t}
	for i := range n {
		tx, rx := connect(from, to, []string{to.v4, to.v6}[i%2])
		f.senders = append(f.senders, tx)
		go func() {
			f.pump(rx.Read, &f.received, new(atomic.Bool))
			_ = rx.Close()
		}()
	}
	return f
}

func (f *flows) pump(move func([]byte) (int, error), total *atomic.Int64, stop *atomic.Bool) {
	for block := make([]byte, 256*units.KiB); !stop.Load(); {
		n, err := move(block)
		total.Add(int64(n))
		if err != nil {
			f.failure.CompareAndSwap(nil, &err)
			return
		}
	}
}

// resume returns once the flows have moved some way.
func (f *flows) resume() {
	f.t.Helper()
	f.paused.Store(false)
	for _, tx := range f.senders {
		f.sending.Go(func() { f.pump(tx.Write, &f.sent, &f.paused) })
	}
	f.awaitReceived(f.received.Load() + int64(len(f.senders))*16*units.MiB)
}

// pause returns once all that was sent has been read.
func (f *flows) pause() {
	f.t.Helper()
	f.paused.Store(true)
	stuck := time.AfterFunc(2*patience, f.close)
	defer stuck.Stop()
	f.sending.Wait()
	f.awaitReceived(f.sent.Load())
}

func (f *flows) awaitReceived(bytes int64) {
	f.t.Helper()
	lab.Eventually(f.t, 2*patience, func() error {
		if err := f.failure.Load(); err != nil {
			f.t.Fatalf("a connection was lost: %v", *err)
		}
		if got := f.received.Load(); got < bytes {
			return fmt.Errorf("%d bytes of %d have arrived", got, bytes)
		}
		return nil
	})
}

func (f *flows) close() {
	for _, tx := range f.senders {
		_ = tx.Close()
	}
}

// numbers returns what the one group of pattern matches in text, each time.
func numbers(t *testing.T, pattern, text string) (all []int64) {
	t.Helper()
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		n, err := strconv.ParseInt(match[1], 10, 64)
		lab.Check(t, err)
		all = append(all, n)
	}
	if len(all) == 0 {
		t.Fatalf("nothing matches %s in:\n%s", pattern, text)
	}
	return all
}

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
	const flags = "--keep --srq-memory 512MiB"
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
				if q.OpenWindowBytes != 0 || q.Target > idle.Target || q.Posted > idle.Posted || q.MemoryBytes > 2*idle.MemoryBytes || mib > idleMiB+12 {
					return fmt.Errorf("%.1f MiB resident and %+v; at the start, %.1f MiB and %+v", mib, q, idleMiB, idle)
				}
				return nil
			})
			t.Logf("fell back in %v: resident %.1f MiB, the sender %.1f; at the start %.1f",
				time.Since(closed).Round(100*time.Millisecond), b.resident(), a.resident(), idleMiB)
		})
	}
}

func TestIdleDaemonIsSmallAndStill(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	a.ping("-s 60000 " + b.v4)
	// The process's user and system time, in hundredths of a second.
	ticks := func() int64 {
		fields := numbers(t, ` -?(\d{1,18})`, a.proc("stat"))
		return fields[10] + fields[11]
	}
	const seconds = 5
	before := ticks()
	time.Sleep(seconds * time.Second)
	percent, mib := float64(ticks()-before)/seconds, a.resident()
	t.Logf("%.1f MiB resident, %.1f%% of a core", mib, percent)
	if mib >= 40 || percent > 1 {
		t.Error("want under 40 MiB and 1%")
	}
}
