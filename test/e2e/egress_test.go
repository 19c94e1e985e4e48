package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// cableTo joins a new interface of n to a new one of other. Both are up.
func (n *node) cableTo(other *node, near, far string, mtu int) {
	n.t.Helper()
	for _, end := range []*node{n, other} {
		lab.Check(n.t, end.Sysctl("ipv6/conf/default/accept_dad", "0"))
	}
	n.run(fmt.Sprintf("ip link add %s mtu %d up type veth peer name %s mtu %[2]d netns %[4]d", near, mtu, far, other.resider()))
	other.run("ip link set " + far + " up")
	n.awaitOutput("ip link show "+near, "state UP")
	other.awaitOutput("ip link show "+far, "state UP")
}

// traffic returns what one of the node's links has sent and received, in bytes, and sent in packets.
func (n *node) traffic(name string) (sent, received, packets uint64) {
	n.t.Helper()
	link, err := n.Netlink().LinkByName(name)
	lab.Check(n.t, err)
	s := link.Attrs().Statistics
	return s.TxBytes, s.RxBytes, s.TxPackets
}

// exchange requires that large pings and TCP pass both ways.
func exchange(a, b *node) {
	a.t.Helper()
	a.ping("-s 60000 " + b.v4)
	b.ping("-s 60000 " + a.v6)
	transfer(a, b, b.v4, units.MiB)
	transfer(b, a, a.v4, units.MiB)
}

// addSecondNIC plugs an eth1 into the node's switch, and returns its address. The routes prefer eth0.
func (n *node) addSecondNIC(u underlay) netip.Addr {
	sw, prefix := &node{Host: n.network.Switch, t: n.t}, netip.MustParsePrefix(fmt.Sprintf(u.prefix, 101))
	n.cableTo(sw, "eth1", "second", u.mtu)
	sw.run("ip link set second master br0")
	n.run(fmt.Sprintf("ip addr add %v dev eth1 metric 2000", prefix))
	return prefix.Addr()
}

// Over IPv4, the peer has heard eth0 answer ARP for eth1's address.
func TestTwoNICsOnOneSubnet(t *testing.T) {
	t.Parallel()
	for _, c := range []underlay{jumbo, ipv6Only} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			nodes := c.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			second := a.addSecondNIC(c)
			flux := second.Is4()
			if flux {
				b.run(fmt.Sprintf("ip neigh replace %v dev eth0 lladdr %s", second, a.macOn("eth0")))
			}
			exchange(a.start("--device eth1 --queues 2"), b.start("--queues 2"))
			untilEveryWorker(a, b)
			untilEveryWorker(b, a)
			wrong, in, _ := a.traffic("eth0")
			if right, _, _ := a.traffic("eth1"); wrong > 32*units.KiB || right < units.MiB || flux && in < units.MiB {
				t.Errorf("eth1 has sent %d bytes, and eth0 has sent %d and received %d", right, wrong, in)
			}
		})
	}
}

// Linux then drops all that comes by eth1, multicast too.
func TestTwoNICsUnderAStrictReversePathFilter(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	a.addSecondNIC(jumbo)
	lab.Check(t, a.Sysctl("ipv4/conf/all/rp_filter", "1"))
	exchange(b.start(""), a.start("--device eth1"))
}

// A host beyond the device's subnet is reached as the routes say, by whichever link.
func TestRouteByAnotherLinkIsFollowed(t *testing.T) {
	t.Parallel()
	a, b := jumbo.hosts(t, 1)[0], jumbo.hosts(t, 2)[1]
	a.cableTo(b, "eth1", "eth1", 9000)
	a.run("ip addr add 203.0.113.1/24 dev eth1")
	b.run("ip addr add 203.0.113.2/24 dev eth1")
	b.runAll("ip addr flush dev eth0", "ip route add "+a.outer+" via 203.0.113.1")
	exchange(a.start("--peer 203.0.113.2"), b.start("--device eth1 --peer "+a.outer))
}

func TestFloatingAddressOnTheDevice(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		underlay
		floating string
		first    bool
	}{
		{jumbo, "192.0.2.100/32", true},
		{jumbo, "192.0.2.100/24", false},
		{ipv6Only, "2001:db8:e::100/64", false},
	} {
		t.Run(c.floating, func(t *testing.T) {
			t.Parallel()
			nodes := c.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			on, own := c.floating+" dev eth0", fmt.Sprintf(c.prefix, 1)+" dev eth0"
			if c.first {
				a.runAll("ip addr del "+own, "ip addr add "+on, "ip addr add "+own)
			} else {
				a.run("ip addr add " + on)
			}
			if gid := a.start("").status().GID; gid.Addr().String() != a.outer {
				t.Fatalf("the GID is %v", gid)
			}
			a.ping(b.start("").v4)
			a.run("ip addr del " + on)
			b.run("ip addr add " + on)
			exchange(a, b)
		})
	}
}

// At boot, the floating address may be there before the host's own.
func TestFloatingAddressIsLeftForTheHostsOwn(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	a.runAll("ip addr flush dev eth0", "ip addr add 192.0.2.100/32 dev eth0")
	a.start("")
	a.run("ip addr add " + a.outer + "/24 dev eth0")
	a.awaitStatus("its own address", func(s datapath.Status) bool { return s.GID.Addr().String() == a.outer })
	exchange(a, b.start(""))
}

// routedPair returns two hosts without daemons whose addresses are on lo. They have two cables between
// them, with link-local addresses alone, and a route by both, as BGP unnumbered makes.
func routedPair(t *testing.T, format string, mtu int) (a, b *node) {
	nodes := jumbo.hosts(t, 2)
	for i, n := range nodes {
		n.outer = fmt.Sprintf(format, i+1)
		n.runAll("ip link del eth0", "ip addr add "+n.outer+" dev lo")
		for _, setting := range []string{"ipv4/conf/default/ignore_routes_with_linkdown", "ipv6/conf/default/ignore_routes_with_linkdown", "ipv4/fib_multipath_hash_policy"} {
			lab.Check(t, n.Sysctl(setting, "1"))
		}
	}
	a, b = nodes[0], nodes[1]
	a.cableTo(b, "up0", "up0", mtu)
	a.cableTo(b, "up1", "up1", mtu)
	for i, n := range nodes {
		n.runAll(fmt.Sprintf("ip addr add fe80::%d/64 dev up0", i+1), fmt.Sprintf("ip addr add fe80::%d/64 dev up1", i+1),
			fmt.Sprintf("ip route add %s nexthop via inet6 fe80::%d dev up0 nexthop via inet6 fe80::%[2]d dev up1", nodes[1-i].outer, 2-i))
	}
	return a, b
}

func TestRoutedHosts(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		format       string
		mtu, pathMTU int
	}{{"203.0.113.%d", 1500, 1024}, {"2001:db8:f::%d", 9000, 4096}} {
		t.Run(fmt.Sprintf(c.format, 0), func(t *testing.T) {
			t.Parallel()
			a, b := routedPair(t, c.format, c.mtu)
			exchange(a.start("--device lo --peer "+b.outer), b.start("--device "+b.outer+" --peer "+a.outer))
			group := netip.MustParseAddrPort("239.1.2.3:5001")
			burst(a, b, a.member(group), b.member(group), group, 4, 20000)
			if s := a.status(); s.DatagramMTU != c.pathMTU-4 || a.peer(b).PathMTU != c.pathMTU || s.Drops["send_failed"] > 0 {
				t.Errorf("on uplinks of MTU %d: %+v", c.mtu, s)
			}

			b.run("ip link set up0 down")
			exchange(a, b)
			b.run("ip link set up1 down")
			a.awaitStatus("no carrier", func(s datapath.Status) bool { return !s.Carrier && strings.Contains(s.CarrierReason, "uplink") })
			b.runAll("ip link set up1 up", "ip addr add fe80::2/64 dev up1", "ip route replace "+a.outer+" via inet6 fe80::1 dev up1")
			exchange(a, b)
		})
	}
}

// RoCE's checksum covers the source port. Beside those that leave, Linux changes that of
// packets that arrive, when their ports are those of a flow that it has translated.
func TestMasqueradeChangesTheSourcePort(t *testing.T) {
	t.Parallel()
	need.Tools(t, "nft")
	for _, u := range []underlay{plain, ipv6Only} {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			nodes := u.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			a.run("nft add table inet nat ; add chain inet nat out { type nat hook postrouting priority srcnat ; } ; " +
				"add rule inet nat out oifname eth0 meta l4proto udp counter masquerade fully-random")
			if u == ipv6Only { // masquerade would give the group's packets the link-local address
				a.run("nft insert rule inet nat out ip6 daddr ff00::/8 return")
			}
			exchange(a.start("--queues 2"), b.start("--queues 2"))
			untilEveryWorker(a, b)
			if translated := numbers(t, `packets (\d+)`, a.run("nft list table inet nat"))[0]; translated == 0 {
				t.Error("no flow was translated")
			}
			for _, n := range nodes {
				if drops := n.drops(); drops["bad_icrc"] > 0 {
					t.Errorf("%s has dropped %v", n.outer, drops)
				}
			}
		})
	}
}
