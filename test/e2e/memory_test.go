package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/sys/memory"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func newCgroup(t *testing.T, mib int64) *lab.Cgroup {
	t.Helper()
	need.Root(t)
	c := lab.NewCgroup(t)
	if c == nil {
		need.Missing(t, "the memory controller of cgroup v1, and no race detector")
	}
	lab.Check(t, c.SetLimit(mib))
	return c
}

// startIn runs the node's daemon from a copy that is made in the cgroup, which is so charged for the program's pages too.
func (n *node) startIn(c *lab.Cgroup, flags string) {
	n.t.Helper()
	n.daemon = lab.Start(n.t, n.Host, "sh", "-ec", fmt.Sprintf(`echo $$ >%s/cgroup.procs
		dd if=%s of=%s bs=1M oflag=dsync status=none; chmod +x %[3]s
		exec %[3]s run --device eth0 --addr %s/24 %s`, c.Dir, lab.Binary, n.t.TempDir()+"/ipoibd", n.v4, flags))
	n.daemon.Await(n.t, patience, "msg=ready")
}

// floodStopped connects to the peers, stops their daemons, and sends them large datagrams until the test ends.
func (n *node) floodStopped(peers []*node) {
	for _, p := range peers {
		p.start("--queues 1")
		n.ping("-s 60000 " + p.v4)
		n.run("ip neigh replace " + p.v4 + " dev ibcm0 nud permanent lladdr " + p.mac())
	}
	ctx, stop := context.WithCancel(n.t.Context())
	var floods sync.WaitGroup
	n.t.Cleanup(func() { stop(); floods.Wait() })
	var conns []net.Conn
	for _, p := range peers {
		lab.Check(n.t, p.daemon.Cmd.Process.Signal(syscall.SIGSTOP))
		conn := open(n, func() (net.Conn, error) { return net.Dial("udp", p.v4+":9") })
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		conns = append(conns, conn)
	}
	floods.Go(func() {
		// 6,000 a second fill any send pool within a packet's lifetime, and leave the CPUs to other tests.
		datagram := make([]byte, 60000)
		for i, tick := 0, time.Tick(4*time.Millisecond); ctx.Err() == nil; <-tick {
			for range 24 {
				i++
				_, _ = conns[i%len(conns)].Write(datagram) // a flood does not care
			}
		}
	})
}

func (n *node) awaitMemory(what string, holds func(budget.Status) bool) (m budget.Status) {
	n.t.Helper()
	lab.Eventually(n.t, patience, func() error {
		if n.daemon.Ended() {
			n.t.Fatalf("the daemon has ended: %v", n.daemon.Wait())
		}
		if m = n.status().Memory; !holds(m) {
			return fmt.Errorf("it should be %s: %+v", what, m)
		}
		return nil
	})
	return m
}

func TestOutlivesFloodsInASmallCgroup(t *testing.T) {
	t.Parallel()
	c, nodes := newCgroup(t, 64), jumbo.hosts(t, 14)
	a, live := nodes[0], nodes[1].start("")
	a.startIn(c, "--metrics 127.0.0.1:9791")
	a.floodStopped(nodes[2:])

	a.awaitDrops("queue_full", 3000) // which is nearly three times the cgroup
	a.ping("-s 60000 " + live.v4)
	m := a.awaitMemory("limiting", func(m budget.Status) bool { return m.Limiting })
	contains(t, m.Source, filepath.Base(c.Dir))
	a.awaitOutput(lab.Binary+" status", "limits it")
	lab.Eventually(t, patience, func() error {
		if !strings.Contains(a.scrape(), "ipoibd_memory_limiting 1") {
			return errors.New("the metrics do not say that memory limits it")
		}
		return nil
	})
	t.Logf("%+v; %.0f MiB resident", m, a.resident())
}

func TestPoolsFollowAChangedLimit(t *testing.T) {
	t.Parallel()
	c, nodes := newCgroup(t, 1024), jumbo.hosts(t, 3)
	a := nodes[0]
	a.startIn(c, "--queues 2")
	a.floodStopped(nodes[1:])
	large := func(m budget.Status) bool { return m.HeldBytes > 48<<20 }
	a.awaitMemory("large", large)

	// The kernel refuses a limit below what is in use, so each step leaves it to the daemon to make room for the next.
	for limit := int64(1024); limit > 96; {
		limit = max(limit*7/8, 96)
		lab.Eventually(t, patience, func() error {
			a.awaitMemory("within its budget", func(m budget.Status) bool { return m.HeldBytes <= max(m.BudgetBytes, 24<<20) })
			return c.SetLimit(limit)
		})
	}
	m := a.awaitMemory("small", func(m budget.Status) bool { return m.HeldBytes < 32<<20 && m.Limiting })
	t.Logf("under 96 MiB: %+v; the cgroup has %d MiB", m, c.MiB("usage_in_bytes"))

	lab.Check(t, c.SetLimit(1024))
	a.awaitMemory("large again", large)
}

func TestPortGrowsWithMoreMemory(t *testing.T) {
	t.Parallel()
	if runtime.NumCPU() < 2 {
		t.Skip("one CPU gets one worker")
	}
	c, nodes := newCgroup(t, 96), jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1].start("")
	a.startIn(c, "")
	a.ping("-s 60000 " + b.v4)
	if workers := len(a.status().Workers); workers != 1 {
		t.Fatalf("%d workers in 96 MiB", workers)
	}
	lab.Check(t, c.SetLimit(1024))
	a.awaitStatus("more workers", func(s datapath.Status) bool { return len(s.Workers) > 1 })
	a.ping("-s 60000 " + b.v4)
	if times := strings.Count(a.daemon.Output(), "there is more memory"); times != 1 {
		t.Errorf("the log says why %d times", times)
	}
}

func TestLocksItsMemoryOrSaysWhyNot(t *testing.T) {
	t.Parallel()
	need.Tools(t, "setpriv", "prlimit")
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0].start(""), nodes[1]
	without := strings.Fields("--memlock=65536 setpriv --bounding-set -ipc_lock,-sys_resource " + lab.Binary)
	b.daemon = lab.Start(t, b.Host, "prlimit", append(without, "run", "--device", "eth0", "--addr", b.v4+"/24")...)
	a.ping("-s 60000 " + b.v4)
	b.daemon.Await(t, patience, "CAP_IPC_LOCK")

	doctor, _ := b.Run("prlimit", append(without, "doctor")...) // it fails, since the port is taken
	for _, text := range []string{b.daemon.Output(), doctor} {
		if strings.Count(text, "CAP_SYS_RESOURCE") != 1 || strings.Count(text, "CAP_IPC_LOCK") != 1 {
			t.Errorf("each right that it lacks should be named once in:\n%s", text)
		}
	}
	if err := memory.CheckLock(); err != nil {
		need.Missing(t, "the right to lock memory")
	}
	lab.Eventually(t, patience, func() error {
		rollup := a.proc("smaps_rollup")
		if locked, all := numbers(t, `Locked:\s*(\d+)`, rollup)[0], numbers(t, `Pss:\s*(\d+)`, rollup)[0]; locked < all*2/3 {
			return fmt.Errorf("%d of its %d KiB are locked", locked, all)
		}
		return nil
	})
}
