package e2e

import (
	"fmt"
	"testing"

	"github.com/docker/go-units"
	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func (n *node) linkCounters() *netlink.LinkStatistics {
	link, err := n.Netlink().LinkByName("ibcm0")
	lab.Check(n.t, err)
	return link.Attrs().Statistics
}

// meanFrame returns the mean size of the frames that ibcm0 has received.
func (n *node) meanFrame() uint64 {
	counters := n.linkCounters()
	return counters.RxBytes / counters.RxPackets
}

// meanMessage returns the mean size of what the daemon has received, by either transport.
func (n *node) meanMessage() uint64 {
	var all datapath.Traffic
	for _, carried := range n.status().Traffic {
		all.Add(carried)
	}
	return all.Received.Bytes / all.Received.Packets
}

// checksumsWereRight requires that Linux has refused none of the packets that it checked.
func (n *node) checksumsWereRight() {
	n.t.Helper()
	for _, counter := range []string{"TcpInCsumErrors", "UdpInCsumErrors", "Udp6InCsumErrors", "IpInHdrErrors"} {
		if bad := numbers(n.t, counter+` +(\d+)`, n.run("nstat -asz "+counter))[0]; bad != 0 {
			n.t.Errorf("%s is %d", counter, bad)
		}
	}
}

func TestOffloadsNeedBothEnds(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, sender, receiver string
		large                  bool
	}{
		{"agreed", "", "", true},
		{"refused by the receiver", "", "--no-tcp-offload", false},
		{"off at the sender", "--no-tcp-offload", "", false},
		{"to a host in datagram mode", "", "--mode datagram", false},
		{"with clamped windows that the sender checks", "--no-tcp-offload", "--srq-policy clamp --srq-memory 4MiB", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			a, b := jumbo.pair(t, "--mtu 1500 "+c.sender, "--mtu 1500 "+c.receiver)
			transfer(a, b, b.v4, 4*units.MiB)
			transfer(a, b, b.v6, 4*units.MiB)
			if mean := b.meanMessage(); mean > 1500 != c.large {
				t.Errorf("packets crossed with %d bytes on average", mean)
			}
			a.checksumsWereRight()
			b.checksumsWereRight()
		})
	}
}

const behindRouter = "203.0.113.3"

// behindARouter returns two hosts of the link, and one that the second reaches over an Ethernet without offloads.
func behindARouter(t *testing.T) (a, router, far *node) {
	need.Tools(t, "ethtool")
	nodes := jumbo.hosts(t, 3)
	a, router, far = nodes[0].start("--mtu 1500"), nodes[1].start("--mtu 1500"), nodes[2]
	lab.Check(t, router.Sysctl("ipv4/ip_forward", "1"))
	router.run("ethtool -K eth0 tx off")
	far.run("ip addr add " + behindRouter + "/32 dev eth0")
	far.run(fmt.Sprintf("ip route add %s via %s", a.v4, router.outer))
	router.run("ip route add " + behindRouter + " via " + far.outer)
	a.run("ip route add " + behindRouter + " via " + router.v4)
	return a, router, far
}

// A router whose next link has no offloads must do the work that crossed the fabric undone.
func TestLinuxFinishesWhatItForwards(t *testing.T) {
	t.Parallel()
	a, router, far := behindARouter(t)
	transfer(a, far, behindRouter, 8*units.MiB)
	if mean := router.meanFrame(); mean <= 1514 {
		t.Errorf("frames reached the router with %d bytes on average", mean)
	}
	far.checksumsWereRight()
}

func TestTsharkAcceptsSegmentsForAPlainPeer(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	c := startCapture(a, b)
	a.start("--mtu 1500")
	b.start("--mtu 1500 --no-tcp-offload --srq-policy windows") // so nothing is packed either
	transfer(a, b, b.v4, 256*units.KiB)
	transfer(a, b, b.v6, 256*units.KiB)
	c.stop()
	const status, good = "tcp.checksum.status", "1"
	segments := c.decode(t, "tcp.len > 0", status)
	if len(segments) < 2*256*units.KiB/1500 {
		t.Fatalf("only %d segments", len(segments))
	}
	for _, r := range segments {
		if r[status] != good {
			t.Fatalf("a wrong checksum: %v", r)
		}
	}
}
