package e2e

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// underlay is a kind of Ethernet for the daemons to run on.
type underlay struct {
	name    string
	mtu     int
	prefix  string // of host %d
	pathMTU int    // that fits in it
}

var (
	jumbo    = underlay{"MTU 9000", 9000, "192.0.2.%d/24", 4096}
	plain    = underlay{"MTU 1500", 1500, "192.0.2.%d/24", 1024}
	ipv6Only = underlay{"IPv6 only", 9000, "2001:db8:e::%d/64", 4096}

	underlays = []underlay{jumbo, plain, ipv6Only}
)

// node is a host on a switch. Its methods end the test if they fail.
type node struct {
	*host.Host
	t       *testing.T
	network *host.Network

	outer  string // its address on the underlay
	v4, v6 string // its addresses on ibcm0
	daemon *lab.Process
}

// hosts returns n hosts on one switch, without daemons.
func (u underlay) hosts(t *testing.T, n int) []*node {
	t.Helper()
	need.Root(t)
	need.Tools(t, "ip", "ping")
	network, err := host.NewNetwork(u.mtu)
	lab.Check(t, err)
	t.Cleanup(network.Close)
	var nodes []*node
	for i := 1; i <= n; i++ {
		prefix := lab.Prefixes(fmt.Sprintf(u.prefix, i))[0]
		h, err := network.AddHost(prefix)
		lab.Check(t, err)
		nodes = append(nodes, &node{
			Host: h, t: t, network: network, outer: prefix.Addr().String(),
			v4: fmt.Sprintf("198.51.100.%d", i), v6: fmt.Sprintf("2001:db8:1b::%d", i),
		})
	}
	return nodes
}

// pair returns two hosts whose daemons run with these further flags.
func (u underlay) pair(t *testing.T, flagsA, flagsB string) (a, b *node) {
	t.Helper()
	nodes := u.hosts(t, 2)
	return nodes[0].start(flagsA), nodes[1].start(flagsB)
}

// start runs the node's daemon, with both its addresses.
func (n *node) start(flags string) *node {
	n.t.Helper()
	n.daemon = lab.Daemon(n.t, n.Host, fmt.Sprintf("--device eth0 --addr %s/24 --addr %s/64 %s", n.v4, n.v6, flags))
	return n
}

// stop ends the daemon as a service manager would.
func (n *node) stop() {
	n.t.Helper()
	lab.Check(n.t, n.daemon.Stop(syscall.SIGTERM))
}

func (n *node) kill() { _ = n.daemon.Stop(syscall.SIGKILL) } // the error names the signal

func (n *node) run(command string) string {
	n.t.Helper()
	return lab.Run(n.t, n.Host, command)
}

// try is run for a command that may fail.
func (n *node) try(command string) (string, error) {
	words := strings.Fields(command)
	return n.Run(words[0], words[1:]...)
}

func (n *node) status() datapath.Status {
	n.t.Helper()
	return lab.Status(n.t, n.Host)
}

// peer returns what n's status says of other.
func (n *node) peer(other *node) datapath.PeerStatus {
	n.t.Helper()
	peers, mac := n.status().Peers, other.status().MAC
	for _, p := range peers {
		if p.MAC == mac {
			return p
		}
	}
	n.t.Fatalf("%v is not among the peers of %s: %+v", mac, n.v4, peers)
	return datapath.PeerStatus{}
}

// mac returns the MAC of ibcm0, as the kernel has it.
func (n *node) mac() string {
	n.t.Helper()
	return n.macOn("ibcm0")
}

// ping sends echo requests until one is answered intact.
func (n *node) ping(args string) {
	n.t.Helper()
	lab.Eventually(n.t, patience, func() error {
		out, err := n.try("ping -n -c 1 -i 0.02 -w 5 " + args)
		if strings.Contains(out, "wrong data") || strings.Contains(out, "truncated") {
			n.t.Fatalf("ping %s:\n%s", args, out)
		}
		return err
	})
}

// pingFails sends echo requests for over a second, and requires that none is answered.
func (n *node) pingFails(args string) {
	n.t.Helper()
	out, _ := n.try("ping -n -c 25 -i 0.05 -W 0.2 " + args)
	if !strings.Contains(out, " 0 received") && !strings.Contains(out, "Network is unreachable") {
		n.t.Fatalf("ping %s should get no answer:\n%s", args, out)
	}
}

// awaitDrops waits until the daemon has counted at least so many drops for a reason.
func (n *node) awaitDrops(reason string, least uint64) {
	n.t.Helper()
	lab.Eventually(n.t, patience, func() error {
		if drops := n.status().Drops; drops[reason] < least {
			return fmt.Errorf("%s should be %d: %v", reason, least, drops)
		}
		return nil
	})
}

// awaitOutput runs a command until its output has text.
func (n *node) awaitOutput(command, text string) {
	n.t.Helper()
	lab.Eventually(n.t, patience, func() error {
		if out, _ := n.try(command); !strings.Contains(out, text) {
			return fmt.Errorf("%s: no %q in: %s", command, text, out)
		}
		return nil
	})
}

// dropArrivals has nftables discard the packets that match as they come from the underlay.
func (n *node) dropArrivals(match string) {
	n.t.Helper()
	n.onArrivals(match + " drop")
}

// onArrivals gives the node an nftables rule.
func (n *node) onArrivals(rule string) {
	n.t.Helper()
	need.Tools(n.t, "nft")
	n.run("nft add table netdev test")
	n.run("nft add chain netdev test in { type filter hook ingress device eth0 priority 0 ; }")
	n.run("nft add rule netdev test in " + rule)
}

// contains requires each of parts in text.
func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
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
