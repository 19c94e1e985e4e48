package e2e

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
)

// staysCalm pings, answered or not, until the node has sent under 50 packets a second for two seconds. It may
// send more at first, while its connections fail, but a storm never ends.
func (n *node) staysCalm(target string, links ...string) {
	n.t.Helper()
	count := func() (sum uint64) {
		for _, link := range links {
			_, _, packets := n.traffic(link)
			sum += packets
		}
		return sum
	}
	lab.Eventually(n.t, patience, func() error {
		began, before := time.Now(), count()
		_, _ = n.try("ping -n -b -c 4 -i 0.6 -W 0.2 " + target)
		rate := float64(count()-before) / time.Since(began).Seconds()
		if n.t.Logf("%.0f packets a second on %v", rate, links); rate >= 50 {
			return errors.New("that is a storm")
		}
		return nil
	})
}

// namesLoop requires the cause in status while target is pinged, and once in the log.
func (n *node) namesLoop(cause, target string) {
	n.t.Helper()
	ping := lab.Start(n.t, n.Host, "ping", "-n", "-b", "-i", "0.5", target)
	defer func() { _ = ping.Stop(syscall.SIGKILL) }() // the error names the signal
	n.awaitOutput(ipoibd("status --json"), cause)
	n.awaitOutput(ipoibd("status"), "Loop:")
	n.logs(cause)
	if times := strings.Count(n.daemon.Output(), cause); times != 1 {
		n.t.Errorf("the log has %q %d times", cause, times)
	}
}

func (n *node) awaitNoLoop() {
	n.t.Helper()
	n.awaitStatus("no loop", func(s datapath.Status) bool { return s.Loop == "" })
}

func TestRouteIntoTheInterfaceIsPassedOverOnTheSubnet(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	a.run("ip route add " + b.outer + " via " + b.v4)
	exchange(a, b)
	a.awaitNoLoop()
}

func TestRouteIntoTheInterfaceIsNamed(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, format string
		inUse        bool
	}{
		{"in use", "203.0.113.%d", true},
		{"in use, on IPv6", "2001:db8:f::%d", true},
		{"before the gateway has answered", "203.0.113.%d", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			a, b := routedPair(t, c.format, 9000)
			a.start("--device lo --peer " + b.outer)
			b.start("--device lo --peer " + a.outer)
			if c.inUse {
				exchange(a, b)
			}
			gateway := b.v4
			if strings.Contains(b.outer, ":") {
				gateway = b.v6
				a.ping(gateway)
			}
			a.run(fmt.Sprintf("ip route replace %s via %s dev ibcm0", b.outer, gateway))
			a.staysCalm(b.v4, "ibcm0", "up0", "up1")
			a.namesLoop("the route to "+b.outer+" leads into ibcm0", b.v4)
			a.run("ip route replace " + b.outer + " via inet6 fe80::2 dev up0")
			exchange(a, b)
			a.awaitNoLoop()
		})
	}
}

// bridgeEth0 makes br0, which takes over eth0 and its address.
func (n *node) bridgeEth0(prefix string) {
	n.runAll("ip link add br0 up address "+n.macOn("eth0")+" type bridge", "ip addr flush dev eth0", "ip link set eth0 master br0", "ip addr add "+prefix+" dev br0 nodad")
}

func TestInterfaceInTheBridgeThatCarriesIt(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		underlay
		how, device, master string
		bridged             int
	}{
		{jumbo, "beside its device", "eth0", "br0", 1},
		{ipv6Only, "on both hosts", "br0", "br0", 2},
		{jumbo, "by way of another bridge", "br0", "br1", 2},
	} {
		t.Run(c.how, func(t *testing.T) {
			t.Parallel()
			nodes := c.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			for i, n := range nodes {
				n.bridgeEth0(fmt.Sprintf(c.prefix, i+1))
				if c.master == "br1" {
					n.runAll("ip link add br1 up type bridge", "ip link add near mtu 9000 master br0 up type veth peer name far mtu 9000", "ip link set far master br1 up")
				}
				n.start("--device " + c.device)
			}
			exchange(a, b)
			for _, n := range nodes[:c.bridged] {
				n.run("ip link set ibcm0 master " + c.master)
			}
			a.staysCalm("198.51.100.255", "ibcm0", "eth0")
			a.namesLoop("ibcm0 is bridged to the network that carries it", "198.51.100.255")
			for _, n := range nodes[:c.bridged] {
				n.run("ip link set ibcm0 nomaster")
			}
			exchange(a, b)
			a.awaitNoLoop()
		})
	}
}
