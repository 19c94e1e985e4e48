package e2e

import (
	"net"
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
)

// spreadAll sends broadcast and multicast of both families from the first node to
// the others, in sizes below and above what one UD packet holds.
func spreadAll(t *testing.T, nodes []*node) {
	t.Helper()
	for _, c := range []struct{ group, dst string }{
		{"239.1.2.3:5001", "198.51.100.255:5001"},
		{"239.1.2.3:5002", "239.1.2.3:5002"},
		{"[ff15::123]:5003", "[ff15::123]:5003"},
	} {
		var sockets []*net.UDPConn
		for _, n := range nodes {
			sockets = append(sockets, n.member(netip.MustParseAddrPort(c.group)))
		}
		spread(t, sockets[0], netip.MustParseAddrPort(c.dst), sockets[1:], 1, 100, 900, 1400, 4064, 4065, 9000, 65000, 100)
	}
}

func TestBroadcastAndMulticast(t *testing.T) {
	t.Parallel()
	for _, u := range underlays {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			nodes := u.hosts(t, 3)
			for _, n := range nodes {
				n.start("")
			}
			spreadAll(t, nodes)

			// Only the last host answers, so the answer has crossed the link.
			lab.Check(t, nodes[2].Sysctl("ipv4/icmp_echo_ignore_broadcasts", "0"))
			nodes[0].ping("-b 198.51.100.255")
			nodes[0].ping("-b -I ibcm0 255.255.255.255")
			nodes[0].ping("-L -s 8000 ff02::1%ibcm0")
		})
	}
}

func TestPeersWhereMulticastIsFiltered(t *testing.T) {
	t.Parallel()
	for _, u := range []underlay{jumbo, ipv6Only} {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			nodes := u.hosts(t, 3)
			for _, n := range nodes {
				n.dropArrivals("meta pkttype multicast udp dport 4791")
			}
			a, b := nodes[0].start(""), nodes[1].start("")
			a.pingFails(b.v4)
			a.pingFails(b.v6)

			a.stop()
			b.stop()
			startWithPeers(nodes)
			a.ping(b.v6)
			a.ping("-M do -s 65492 " + b.v4)
			spreadAll(t, nodes)
			transfer(a, b, b.v4, bulk())
		})
	}
}

func TestPeersBesideMulticastDuplicateNothing(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 3)
	startWithPeers(nodes)
	spreadAll(t, nodes)
}

// startWithPeers gives every daemon the same list, which so includes its own host.
func startWithPeers(nodes []*node) {
	var flags string
	for _, n := range nodes {
		flags += " --peer " + n.outer
	}
	for _, n := range nodes {
		n.start(flags)
	}
}
