//go:build long

package e2e

import (
	"flag"
	"fmt"
	"net"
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
const clusterCounters = `table netdev cluster {
	counter cm {}
	counter asks {}
	counter others {}
	chain in {
		type filter hook ingress devices = { %s } priority 0;
		udp dport 4791 @th,104,24 1 counter name cm accept
		udp dport 4791 @th,64,8 100 @th,224,16 0x0806 counter name asks accept
		udp dport 4791 ip daddr 224.0.0.0/4 counter name others
	}
}`

var clusterHosts = flag.Int("cluster.hosts", 250, "how many hosts start together")

// echo answers each datagram with itself, until the test ends.
func (n *node) echo(address string) {
	c := open(n, func() (net.PacketConn, error) {
		config := net.ListenConfig{Control: receiveBuffer(64 << 20).control}
		return config.ListenPacket(n.t.Context(), "udp", address)
	})
	go func() {
		for buffer := make([]byte, 1<<16); ; {
			size, from, err := c.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = c.WriteTo(buffer[:size], from) // its sender tries again
		}
	}()
}

// awaitEcho sends a datagram that only connections carry, every second until it comes back, and reports whether it did in time.
func awaitEcho(c net.PacketConn, to net.Addr, deadline time.Time) bool {
	for buffer := make([]byte, 60000); time.Now().Before(deadline); {
		_, _ = c.WriteTo(buffer, to) // there may be no route yet
		_ = c.SetReadDeadline(time.Now().Add(time.Second))
		if size, _, _ := c.ReadFrom(buffer); size == len(buffer) {
			return true
		}
	}
	return false
}

// The daemons are launched one by one and wait for their cables, since each real host has CPUs of its own to load
// a program with. Then the switch comes up, for the server too, and all hosts start to send.
func TestLongClusterStartsAtOnce(t *testing.T) {
	hosts := int64(*clusterHosts)
	need.Tools(t, "nft", "nice")
	nodes := jumbo.hosts(t, 1+*clusterHosts)
	server, sw := nodes[0], nodes[0].network.Switch
	// The kernel has one ARP table for all namespaces, of which only permanent entries leave the machine's room alone.
	var entries []string
	ports := []string{server.network.Port(server.Host)}
	for _, n := range nodes[1:] {
		n.run(fmt.Sprintf("ip neigh add %s lladdr %s dev eth0", server.outer, server.macOn(host.Device)))
		ports = append(ports, n.network.Port(n.Host))
		entries = append(entries, fmt.Sprintf("ip neigh add %s lladdr %s dev eth0", n.outer, n.macOn(host.Device)))
	}
	server.runAll(entries...)
	_, err := sw.Run("nft", fmt.Sprintf(clusterCounters, strings.Join(ports, ",")))
	lab.Check(t, err)

	cables := func(state string) (commands []string) {
		for _, port := range ports {
			commands = append(commands, "ip link set "+port+" "+state)
		}
		return commands
	}
	(&node{Host: sw, t: t}).runAll(cables("down")...)
	var sockets []net.PacketConn
	for _, n := range nodes {
		niceness := "19" // or else the server would have one part in 251 of the CPUs, for the work of all
		if n == server {
			niceness = "0"
		}
		n.daemon = lab.Start(t, n.Host, "nice", "-n", niceness, lab.Binary, "run", "--device", "eth0", "--addr", n.v4+"/24")
		n.daemon.Await(t, patience, "msg=ready")
		sockets = append(sockets, open(n, func() (net.PacketConn, error) { return net.ListenPacket("udp4", ":0") }))
	}
	to := &net.UDPAddr{IP: net.ParseIP(server.v4), Port: 7}
	server.echo(to.String())

	began, reached := time.Now(), make([]time.Duration, len(nodes))
	var all sync.WaitGroup
	(&node{Host: sw, t: t}).runAll(cables("up")...)
	for i := 1; i < len(nodes); i++ {
		all.Go(func() {
			if awaitEcho(sockets[i], to, began.Add(40*time.Second)) {
				reached[i] = time.Since(began)
			}
		})
	}
	all.Wait()
	var ticks int64
	for _, n := range nodes {
		ticks += n.ticks()
	}
	t.Logf("the daemons have used %d ticks of CPU since their launch, the server %d", ticks, server.ticks())
	count := func(name string) int64 {
		return numbers(t, `packets (\d+)`, lab.Run(t, sw, "nft list counter netdev cluster "+name))[0]
	}
	arrived := int64(len(slices.DeleteFunc(slices.Clone(reached), func(d time.Duration) bool { return d == 0 })))
	cm, arp := count("cm"), count("asks")
	t.Logf("%d of %d had reached the server after %v, with %d CM packets, %d of ARP and %d other multicasts",
		arrived, hosts, slices.Max(reached).Round(time.Millisecond), cm, arp, count("others"))
	if arrived < hosts || slices.Max(reached) > 10*time.Second {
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
