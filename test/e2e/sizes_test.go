package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// segmentsItself has the node's device cut segmented sends, as a NIC does. A veth lets a whole one through, whatever its MTU.
func (n *node) segmentsItself() {
	need.Tools(n.t, "ethtool")
	n.run("ethtool -K eth0 tx-udp-segmentation off")
}

// setPortMTU gives the node's port of the switch an MTU, above which that drops in silence.
func (n *node) setPortMTU(mtu int) {
	lab.Run(n.t, n.network.Switch, fmt.Sprintf("ip link set mtu %d dev %s", mtu, n.network.Port(n.Host)))
}

// everySizeArrives sends each datagram once, by unicast of both families.
func everySizeArrives(from, to *node) {
	from.t.Helper()
	for _, addr := range []string{to.v4, to.v6} {
		from.ping(addr)
		sender := open(from, func() (*net.UDPConn, error) { return net.ListenUDP("udp", nil) })
		receiver := open(to, func() (*net.UDPConn, error) { return net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(addr)}) })
		spread(from.t, sender, netip.MustParseAddrPort(receiver.LocalAddr().String()), []*net.UDPConn{receiver}, sizesFrom(from)...)
	}
}

// sizesFrom leaves out those of which a host on a link of MTU 1020 is told "too big", as TestDatagramMode shows.
func sizesFrom(n *node) []int {
	if s := n.status(); s.Mode == datapath.Datagram && s.DatagramMTU < 1280 {
		return []int{900, 9000, 65000}
	}
	return []int{4000, 900, 1200, 1400, 2100, 4064, 9000, 65000}
}

func (n *node) awaitPathMTU(to *node, want int, traffic string) {
	n.t.Helper()
	start := time.Now()
	lab.Eventually(n.t, time.Minute, func() error {
		if n.ping(traffic + " " + to.v4); n.peer(to).PathMTU != want {
			return fmt.Errorf("want a path MTU of %d: %+v", want, n.peer(to))
		}
		return nil
	})
	n.t.Logf("the path MTU is %d after %v", want, time.Since(start).Round(time.Millisecond))
}

func TestEverySizeCrossesANarrowPath(t *testing.T) {
	t.Parallel()
	device := func(n *node) { n.run("ip link set eth0 mtu 1500") }
	port := func(n *node) { n.setPortMTU(1500) }
	for _, c := range []struct {
		name, mode string
		underlay
		narrow func(*node)
		copies bool
	}{
		{"devices", "connected", jumbo, device, false},
		{"devices, on IPv6, by copies", "datagram", ipv6Only, device, true},
		{"a switch port", "datagram", jumbo, port, false},
		{"a switch port, on IPv6, by copies", "connected", ipv6Only, port, true},
	} {
		t.Run(c.mode+", "+c.name, func(t *testing.T) {
			t.Parallel()
			nodes, flags := c.hosts(t, 2), "--mode "+c.mode
			a, b := nodes[0], nodes[1]
			c.narrow(b)
			for i, n := range nodes {
				n.segmentsItself()
				if !c.copies {
					n.start(flags)
					continue
				}
				n.dropArrivals("meta pkttype multicast udp dport 4791")
				n.start(flags + " --peer " + nodes[1-i].outer)
			}
			spreadAll(t, nodes) // before they have heard of each other
			everySizeArrives(a, b)
			everySizeArrives(b, a)
			transfer(a, b, b.v4, units.MiB)
			transfer(b, a, a.v6, units.MiB)
			a.awaitPathMTU(b, 1024, "-M do -s 3000")
		})
	}
}

func TestMulticastLeavesANarrowDevice(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	nodes[0].run("ip link set eth0 mtu 1500")
	for _, n := range nodes {
		n.start("")
	}
	spreadAll(t, nodes)
}

// routed returns two hosts on subnets of their own, which a router joins. Its link to the second has an MTU of 1500, and it says so.
func routed(t *testing.T) (a, b, router *node) {
	nodes := jumbo.hosts(t, 3)
	a, b, router = nodes[0], nodes[1], nodes[2]
	b.outer = "203.0.113.2"
	b.run("ip addr flush dev eth0 scope global")
	b.run("ip addr add 203.0.113.2/24 dev eth0")
	b.run("ip route add default via 203.0.113.1")
	a.run("ip route add default via " + router.outer)
	router.run("ip addr add 203.0.113.1/32 dev eth0")
	router.run("ip route add 203.0.113.0/24 dev eth0 mtu 1500")
	for path, value := range map[string]string{"ipv4/ip_forward": "1", "ipv4/conf/all/send_redirects": "0", "ipv4/conf/eth0/send_redirects": "0"} {
		lab.Check(t, router.Sysctl(path, value))
	}
	for _, n := range nodes {
		n.segmentsItself()
		n.dropArrivals("meta pkttype multicast udp dport 4791")
	}
	return a, b, router
}

func TestPathMTUFollowsARouterThatSendsICMP(t *testing.T) {
	t.Parallel()
	for mode, traffic := range map[string]string{"connected": "-M do -s 60000", "datagram": "-M do -s 4000"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			a, b, router := routed(t)
			a.start("--mode " + mode + " --peer " + b.outer)
			b.start("--mode " + mode + " --peer " + a.outer)
			spreadAll(t, []*node{a, b})
			everySizeArrives(a, b)
			a.awaitPathMTU(b, 1024, traffic)
			contains(t, a.run("ip route get "+b.outer), " mtu 1500")

			router.run("ip route replace 203.0.113.0/24 dev eth0")
			a.awaitPathMTU(b, 4096, traffic)
			everySizeArrives(a, b)
		})
	}
}

func TestPathMTUFollowsThePeersDevice(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	b.run("ip link set eth0 mtu 1500")
	a.start("")
	b.start("")
	a.awaitPathMTU(b, 1024, "-s 20000")
	a.daemon.Await(t, patience, "the path to a peer is narrow")
	b.stop()
	b.run("ip link set eth0 mtu 9000")
	b.start("")
	a.awaitPathMTU(b, 4096, "-s 20000")
	if log := a.daemon.Output(); strings.Count(log, "is narrow") != 1 {
		t.Errorf("want one warning:\n%s", log)
	}
}

func TestSizesFollowAHopBelowTheBase(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	b.setPortMTU(500)
	for _, n := range nodes {
		n.segmentsItself()
		n.start("--mode datagram")
	}
	a.awaitPathMTU(b, 256, "-s 3000")
	everySizeArrives(a, b)
	spreadAll(t, nodes)
}
