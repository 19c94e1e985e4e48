package e2e

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// untilEveryWorker repeats a transfer, whose port is new each time, until each worker of its receiver has had a part in one.
func untilEveryWorker(from, to *node) {
	const size = 256 * units.KiB
	from.t.Helper()
	lab.Eventually(from.t, patience, func() error {
		transfer(from, to, to.v4, size)
		transfer(from, to, to.v6, size)
		workers := to.status().Workers
		if slices.ContainsFunc(workers, func(w datapath.WorkerStatus) bool { return w.Received.Bytes < size }) {
			return fmt.Errorf("a worker has been left out: %+v", workers)
		}
		return nil
	})
}

func TestEveryPairingOfWorkers(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	macs := map[string]bool{}
	for _, counts := range [][2]int{{1, 1}, {1, 2}, {1, 4}, {2, 2}, {2, 4}, {4, 4}, {8, 2}} {
		for i, n := range nodes {
			n.start(fmt.Sprintf("--queues %d", counts[i]))
			macs[n.mac()] = true
			if got := len(n.status().Workers); got != counts[i] {
				t.Fatalf("--queues %d runs %d workers", counts[i], got)
			}
		}
		untilEveryWorker(a, b)
		untilEveryWorker(b, a)
		if got, most := a.peer(b).Connections, 2*max(counts[0], counts[1]); got != most {
			t.Errorf("%v: %d connections, where there should be one each way for each of the larger count", counts, got)
		}
		for _, n := range nodes {
			if s := n.status(); s.Counters.RNRRetryExceeded != 0 || s.Drops["bad_message"]+s.Drops["unknown_neighbor"] != 0 {
				t.Errorf("%v: %+v, and drops %v", counts, s.Counters, s.Drops)
			}
			n.stop()
		}
	}
	if len(macs) != len(nodes) {
		t.Errorf("the MACs depend on the count: %v", macs)
	}
}

func TestBulkFlowsNeedNoHandingOver(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "--queues 4", "--queues 4")
	f := startFlows(a, b, 8)
	defer f.close()
	handedOver := func() (sum uint64) {
		f.resume()
		f.pause()
		for _, w := range append(a.status().Workers, b.status().Workers...) {
			sum += w.HandedOver
		}
		return sum
	}
	// Packets go by way of the first worker, as datagrams, while a connection is being made.
	if first, second := handedOver(), handedOver(); second > first && a.status().Counters.Reconnects+b.status().Counters.Reconnects == 0 {
		t.Errorf("%d packets were handed over", second-first)
	}
}

func TestWorkersUseTheirOwnSourcePorts(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "--queues 4", "--queues 4")
	c := startCapture(a, b)
	untilEveryWorker(a, b)
	c.stop()
	ports := map[string]bool{}
	for _, r := range c.decode(t, "infiniband.bth.opcode <= 4 && ip.src == "+a.outer, "udp.srcport") {
		ports[r["udp.srcport"]] = true
	}
	if len(ports) < 4 {
		t.Errorf("the source ports are %v", ports)
	}
}

// Each flow's datagrams are numbered.
func TestAFlowStaysInOrder(t *testing.T) {
	t.Parallel()
	const flows, datagrams = 8, 2000
	a, b := jumbo.pair(t, "--queues 4", "--queues 2")
	untilEveryWorker(a, b)
	rx := open(b, func() (*net.UDPConn, error) {
		return net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(b.v4+":7000")))
	})
	lab.Check(t, rx.SetReadBuffer(4*units.MiB))
	var senders []net.Conn
	for range flows {
		senders = append(senders, a.dial("udp", b.v4+":7000"))
	}
	last, buffer := map[netip.AddrPort]uint32{}, make([]byte, 9000)
	for n := uint32(1); n <= datagrams; n++ {
		for _, tx := range senders {
			binary.BigEndian.PutUint32(buffer, n)
			_, err := tx.Write(buffer[:[]int{64, 8000}[n%2]])
			lab.Check(t, err)
		}
		for n%4 == 0 && countAt(last, n) < flows {
			lab.Check(t, rx.SetReadDeadline(time.Now().Add(patience)))
			_, from, err := rx.ReadFromUDPAddrPort(buffer)
			lab.Check(t, err)
			got := binary.BigEndian.Uint32(buffer)
			if got != last[from]+1 {
				t.Fatalf("%v: datagram %d follows %d", from, got, last[from])
			}
			last[from] = got
		}
	}
}

func countAt(last map[netip.AddrPort]uint32, n uint32) (count int) {
	for _, got := range last {
		if got == n {
			count++
		}
	}
	return count
}

func TestOneWorkerWithoutEBPF(t *testing.T) {
	t.Parallel()
	need.Tools(t, "setpriv")
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0].start("--queues 4"), nodes[1]
	b.daemon = lab.Start(t, b.Host, "setpriv", "--bounding-set", "-all,+net_admin", "--inh-caps", "-all",
		lab.Binary, "run", "--device", "eth0", "--queues", "4", "--addr", b.v4+"/24", "--addr", b.v6+"/64")
	b.logs("msg=ready")
	contains(t, b.daemon.Output(), "running one worker", "CAP_BPF")
	if workers := b.status().Workers; len(workers) != 1 {
		t.Errorf("it runs %d workers", len(workers))
	}
	untilEveryWorker(a, b)
	untilEveryWorker(b, a)
}

func TestDefaultWorkersFollowTheCPUs(t *testing.T) {
	t.Parallel()
	need.Tools(t, "taskset")
	n := jumbo.hosts(t, 1)[0]
	cpu := numbers(t, `Cpus_allowed_list:\s+(\d+)`, n.run("cat /proc/self/status"))[0]
	for prefix, want := range map[string]int{fmt.Sprint("taskset -c ", cpu): 1, "env GOMAXPROCS=6": 4, "env GOMAXPROCS=64": 8} {
		words := append(strings.Fields(prefix), lab.Binary, "run", "--device", "eth0")
		n.daemon = lab.Start(t, n.Host, words[0], words[1:]...)
		n.logs("msg=ready")
		if got := len(n.status().Workers); got != want {
			t.Errorf("under %s it runs %d workers, not %d", prefix, got, want)
		}
		n.stop()
	}
}
