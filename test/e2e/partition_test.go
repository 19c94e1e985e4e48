package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
	"github.com/ipoibd/ipoibd/test/lab"
)

// partitioned is a node whose daemon runs from a file.
type partitioned struct {
	*node
	file string
}

// partitionTable describes an interface on eth0, unless the further lines name a device.
func partitionTable(name, pkey, addr string, lines ...string) string {
	more := strings.Join(lines, "\n")
	if !strings.Contains(more, "device") {
		more += "\ndevice = 'eth0'"
	}
	return fmt.Sprintf("[[interface]]\nname = %q\npkey = %q\naddr = [%q]\n%s\n", name, pkey, addr, more)
}

func startPartitioned(n *node, tables ...string) *partitioned {
	n.t.Helper()
	p := &partitioned{n, filepath.Join(n.t.TempDir(), "ipoibd.toml")}
	lab.Check(n.t, os.WriteFile(p.file, []byte(strings.Join(tables, "")), 0o644))
	n.daemon = lab.Daemon(n.t, n.Host, "--config "+p.file)
	return p
}

// reload returns when the daemon has said what became of the new file.
func (p *partitioned) reload(tables ...string) {
	p.t.Helper()
	outcomes := func() int { return strings.Count(p.daemon.Output(), "reloaded") }
	before := outcomes()
	lab.Check(p.t, os.WriteFile(p.file, []byte(strings.Join(tables, "")), 0o644))
	lab.Check(p.t, p.daemon.Cmd.Process.Signal(syscall.SIGHUP))
	lab.Eventually(p.t, patience, func() error {
		if outcomes() == before {
			return fmt.Errorf("no word of the reload in:\n%s", p.daemon.Output())
		}
		return nil
	})
}

func (p *partitioned) statusOf(name string) datapath.Status {
	p.t.Helper()
	var r control.Report
	lab.Check(p.t, json.Unmarshal([]byte(p.run(lab.Binary+" status --json "+name)), &r))
	return r.Interfaces[0]
}

// refuses pings from n, with no answer, until an interface of p has counted that for a reason.
func (p *partitioned) refuses(n *node, addr, name, reason string) {
	p.t.Helper()
	before := p.statusOf(name).Drops[reason]
	lab.Eventually(p.t, patience, func() error {
		if out, err := n.try("ping -n -c 3 -i 0.02 -W 0.1 " + addr); err == nil {
			p.t.Fatalf("%s answers:\n%s", addr, out)
		}
		if drops := p.statusOf(name).Drops; drops[reason] == before {
			return fmt.Errorf("%s has not risen: %v", reason, drops)
		}
		return nil
	})
}

func TestPartitionsAreIsolated(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 4)
	// Unicast copies bring the broadcasts of all partitions to a host, which multicast does not.
	const peers = "peer = ['192.0.2.1', '192.0.2.2', '192.0.2.3', '192.0.2.4']"
	full := startPartitioned(nodes[0],
		partitionTable("red", "0x8001", "10.1.0.1/24", peers), partitionTable("blue", "0x8002", "10.2.0.1/24", peers, "device = '192.0.2.1'"))
	limited := startPartitioned(nodes[1], partitionTable("red", "0x0001", "10.1.0.2/24", peers), partitionTable("blue", "0x8002", "10.2.0.2/24", peers))
	other := startPartitioned(nodes[2], partitionTable("red", "0x0001", "10.1.0.3/24"))

	transfer(limited.node, full.node, "10.1.0.1", 1<<20)
	transfer(full.node, other.node, "10.1.0.3", 1<<20)
	transfer(full.node, limited.node, "10.2.0.2", 1<<20)
	limited.refuses(other.node, "10.1.0.2", "red", "bad_pkey")

	outsider := startPartitioned(nodes[3], partitionTable("green", "0x8003", "10.1.0.4/24", peers))
	full.refuses(outsider.node, "10.1.0.1", "red", "bad_pkey")
	for name, want := range map[string]int{"red": 2, "blue": 1} {
		if peers := full.statusOf(name).Peers; len(peers) != want {
			t.Errorf("%s has the peers %+v", name, peers)
		}
	}
}

func TestReloadsUnderTraffic(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	nodes[1].run("ip addr add 192.0.2.102/24 dev eth0")
	first := partitionTable("ibcm0", "0xffff", "10.0.0.2/24")
	a := startPartitioned(nodes[0], partitionTable("ibcm0", "0xffff", "10.0.0.1/24"), partitionTable("ibcm1", "0x8001", "10.1.0.1/24"))
	b := startPartitioned(nodes[1], first)

	stream, err := traffic.TCP{}.Open(t.Context(), a.Host, b.Host, netip.MustParseAddr("10.0.0.2"))
	lab.Check(t, err)
	sending, stop := context.WithCancel(t.Context())
	defer stop()
	sent := make(chan struct{})
	go func() { stream.Send(sending, traffic.Bulk); close(sent) }()
	flows := func() {
		t.Helper()
		before := stream.Received()
		lab.Eventually(t, patience, func() error {
			if lab.Check(t, stream.Err()); stream.Received() < before+1<<20 {
				return fmt.Errorf("the stream stands at %d bytes", stream.Received())
			}
			return nil
		})
	}
	flows()

	for _, lines := range [][]string{{}, {"mtu = 30000"}, {"srq-policy = 'fixed'"}, {"device = '192.0.2.102'"}, {}} {
		b.reload(first, partitionTable("ibcm1", "0x8001", "10.1.0.2/24", lines...))
		b.ping("-s 20000 10.1.0.1")
		flows()
	}
	b.reload(partitionTable("ibcm0", "0xffff", "10.0.0.9/24"), partitionTable("ibcm2", "0x8002", "10.2.0.2/24", "device = '192.0.2.2/24'"))
	b.ping("10.1.0.1")
	b.reload(first)
	if links := b.run("ip -o link"); strings.Contains(links, "ibcm1") || strings.Contains(links, "ibcm2") {
		t.Errorf("left are: %s", links)
	}
	flows()
	stop()
	<-sent
	lab.Check(t, stream.Finish(t.Context()))

	// A connection may run out of retries on a busy machine, but none may have been ended, which would be logged as a second.
	for _, p := range []*partitioned{a, b} {
		if n := strings.Count(p.daemon.Output(), "msg=connected interface=ibcm0"); n != 1 {
			t.Errorf("ibcm0 connected %d times:\n%s", n, p.daemon.Output())
		}
	}
}

func TestWhoGetsIn(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	// The hosts are in different subnets of one link, as if there were a router.
	nodes[1].run("ip addr flush dev eth0 scope global")
	nodes[1].run("ip addr add 203.0.113.2/32 dev eth0")
	nodes[1].run("ip route add 192.0.2.0/24 dev eth0")
	nodes[0].run("ip route add 203.0.113.0/24 dev eth0")
	open := partitionTable("open", "0x8001", "10.1.0.1/24", "allow = ['203.0.113.0/24']")
	shut := func(lines ...string) string { return partitionTable("shut", "0x8002", "10.2.0.1/24", lines...) }
	a := startPartitioned(nodes[0], open, shut())
	far := startPartitioned(nodes[1],
		partitionTable("open", "0x8001", "10.1.0.2/24", "peer = ['192.0.2.1']"), partitionTable("shut", "0x8002", "10.2.0.2/24", "peer = ['192.0.2.1']"))

	far.ping("-s 20000 10.1.0.1")
	a.refuses(far.node, "10.2.0.1", "shut", "not_allowed")
	a.refuses(far.node, "10.2.0.1", "shut", "not_allowed")
	if s, log := a.statusOf("shut"), a.daemon.Output(); len(s.Peers) > 0 || strings.Count(log, "--allow") != 1 || !strings.Contains(log, "host=203.0.113.2") {
		t.Errorf("the peers are %+v, and the log is:\n%s", s.Peers, log)
	}
	if sockets := a.run("ss -Hlun"); strings.Contains(sockets, "0.0.0.0:4791") || strings.Contains(sockets, "*:4791") {
		t.Errorf("it listens on all addresses:\n%s", sockets)
	}

	for _, c := range []struct{ in, out func() }{
		{func() { a.reload(open, shut("allow = ['203.0.113.2/32']")) }, func() { a.reload(open, shut()) }},
		{func() { a.run("ip addr add 203.0.113.1/25 dev eth0") }, func() { a.run("ip addr del 203.0.113.1/25 dev eth0") }},
		{func() { a.run("ip addr add 198.18.0.1 peer 203.0.113.2 dev eth0") }, func() { a.run("ip addr del 198.18.0.1 peer 203.0.113.2 dev eth0") }},
	} {
		c.in()
		far.ping("-s 20000 10.2.0.1")
		c.out()
		lab.Eventually(t, patience, func() error {
			if p := far.statusOf("shut").Peers[0]; p.State == datapath.PeerConnected {
				return fmt.Errorf("it is still connected: %+v", p)
			}
			return nil
		})
		a.refuses(far.node, "10.2.0.1", "shut", "not_allowed")
	}
	far.ping("-s 20000 10.1.0.1")
}
