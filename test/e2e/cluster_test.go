//go:build long

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// clusterCounters count what enters the switch. After the UDP header come the opcode, the QPN at byte 5, and a datagram's EtherType at byte 20.
const clusterCounters = `table bridge cluster {
	counter cm {}
	counter arp {}
	counter multicast {}
	chain in {
		type filter hook prerouting priority 0;
		udp dport 4791 @th,104,24 1 counter name cm accept
		udp dport 4791 @th,64,8 100 @th,224,16 0x0806 counter name arp accept
		udp dport 4791 ip daddr 224.0.0.0/4 counter name multicast
	}
}`

// The server's daemon starts with the others. The time counts from before the first of them is launched.
func TestLongClusterStartsAtOnce(t *testing.T) {
	const hosts = 250
	need.Tools(t, "nft")
	nodes := jumbo.hosts(t, 1+hosts)
	server, sw := nodes[0], nodes[0].network.Switch
	// The kernel has one ARP table for all namespaces, of which only permanent entries leave the machine's room alone.
	var entries []string
	for _, n := range nodes[1:] {
		n.run(fmt.Sprintf("ip neigh add %s lladdr %s dev eth0", server.outer, server.macOn(host.Device)))
		entries = append(entries, fmt.Sprintf("ip neigh add %s lladdr %s dev eth0", n.outer, n.macOn(host.Device)))
	}
	server.runAll(entries...)
	_, err := sw.Run("nft", clusterCounters)
	lab.Check(t, err)

	began := time.Now()
	ready, reached := make([]time.Duration, len(nodes)), make([]time.Duration, len(nodes))
	var all sync.WaitGroup
	for i, n := range nodes {
		all.Go(func() {
			n.daemon = lab.Start(t, n.Host, lab.Binary, "run", "--device", "eth0", "--addr", n.v4+"/24")
			for !strings.Contains(n.daemon.Output(), "msg=ready") && time.Since(began) < time.Minute {
				time.Sleep(50 * time.Millisecond)
			}
			ready[i] = time.Since(began)
			// Too large for a datagram, so an answer shows that both connections work.
			for n != server && reached[i] == 0 && time.Since(began) < 2*time.Minute {
				if _, err := n.try("ping -n -M do -s 60000 -c 1 -w 5 " + server.v4); err == nil {
					reached[i] = time.Since(began)
				}
			}
		})
	}
	all.Wait()
	count := func(name string) int64 {
		return numbers(t, `packets (\d+)`, lab.Run(t, sw, "nft list counter bridge cluster "+name))[0]
	}
	cm, arp := count("cm"), count("arp")
	t.Logf("all ran after %v and had reached the server after %v, with %d CM packets, %d of ARP and %d other multicasts",
		slices.Max(ready).Round(time.Millisecond), slices.Max(reached).Round(time.Millisecond), cm, arp, count("multicast"))
	if slices.Contains(reached[1:], 0) || slices.Max(reached) > 10*time.Second {
		t.Error("that is too late")
	}
	if cm > 50*hosts || arp > 8*hosts {
		t.Error("that is a storm")
	}
	for _, n := range nodes {
		all.Go(n.kill)
	}
	all.Wait()
}
