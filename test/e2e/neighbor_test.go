package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestNeighborsSeeTheHostsOwnMAC(t *testing.T) {
	t.Parallel()
	need.Tools(t, "arping", "ndisc6")
	a, b := jumbo.pair(t, "", "")
	mac := strings.ToUpper(b.mac())
	contains(t, a.run("arping -f -w 30 -I ibcm0 "+b.v4), mac)
	contains(t, a.run("ndisc6 -1 -n -r 30 "+b.v6+" ibcm0"), mac)
}

func TestDuplicateAddressDetection(t *testing.T) {
	t.Parallel()
	need.Tools(t, "arping")
	for name, flags := range map[string]string{"multicast": "", "peers": "--peer 192.0.2.1 --peer 192.0.2.2"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := jumbo.pair(t, flags, flags)
			out, err := a.try("arping -D -w 30 -I ibcm0 " + b.v4)
			if contains(t, out, strings.ToUpper(b.mac())); err == nil {
				t.Errorf("arping finds %s free", b.v4)
			}
			a.run("arping -D -c 1 -I ibcm0 198.51.100.9")
			a.run("arping -D -c 1 -I ibcm0 " + a.v4) // a host does not hear its own probe

			lab.Check(t, a.Sysctl("ipv6/conf/ibcm0/dad_transmits", "3"))
			b.run("ip addr add 2001:db8:1b::8/64 dev ibcm0 nodad")
			a.run("ip addr add 2001:db8:1b::8/64 dev ibcm0")
			a.run("ip addr add 2001:db8:1b::9/64 dev ibcm0")
			a.awaitOutput("ip addr show dev ibcm0 dadfailed", "2001:db8:1b::8/64")
			a.awaitOutput("ip addr show dev ibcm0 -tentative", "2001:db8:1b::9/64")
		})
	}
}

func TestFrameForAForgottenMAC(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	for _, n := range nodes { // a router solicitation would give the sender's address away
		lab.Check(t, n.Sysctl("ipv6/conf/default/router_solicitations", "0"))
	}
	a, b := nodes[0].start("--keep"), nodes[1].start("")
	for _, addr := range []string{b.v4, b.v6} {
		// A permanent entry keeps the host from ever asking, so the daemon has to.
		a.run("ip neigh flush dev ibcm0 nud all")
		a.run(fmt.Sprintf("ip neigh replace %s lladdr %s dev ibcm0 nud permanent", addr, b.mac()))
		b.run(fmt.Sprintf("ip neigh replace %s lladdr %s dev ibcm0 nud permanent", a.v4, a.mac()))
		b.run(fmt.Sprintf("ip neigh replace %s lladdr %s dev ibcm0 nud permanent", a.v6, a.mac()))
		a.kill()
		a.start("--keep")
		contains(t, a.run("ip neigh show "+addr), "PERMANENT")
		if peers := a.status().Peers; len(peers) > 0 {
			t.Fatalf("a new daemon knows %+v", peers)
		}
		a.run("ping -n -c 1 -W 30 " + addr)
	}
}

func TestFrameForAMACThatNobodyHas(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	// Left to itself, the host would trust these entries for hours.
	for family, addr := range map[string]string{"ipv4": b.v4, "ipv6": b.v6} {
		lab.Check(t, a.Sysctl(family+"/neigh/ibcm0/base_reachable_time_ms", "10000000"))
		a.run("ip neigh replace " + addr + " lladdr 02:00:00:00:00:01 dev ibcm0 nud reachable")
		a.ping(addr)
		contains(t, a.run("ip neigh show "+addr), b.mac())
	}
	a.awaitDrops("unknown_neighbor", 1)
}
