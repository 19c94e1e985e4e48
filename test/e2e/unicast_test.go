package e2e

import (
	"os"
	"testing"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/need"
)

// bulk returns how much a transfer sends: 1 GiB with IPOIBD_TEST_FULL=1, and otherwise less.
func bulk() int64 {
	if os.Getenv("IPOIBD_TEST_FULL") == "1" {
		return units.GiB
	}
	return 32 * units.MiB
}

func TestPing(t *testing.T) {
	t.Parallel()
	for _, u := range underlays {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			a, b := u.pair(t, "", "")
			// The very first packet waits for its neighbour and its connection, and is not lost.
			a.run("ping -n -c 1 -W 30 -M do -s 65492 " + b.v4)
			for _, ends := range [][2]*node{{a, b}, {b, a}} {
				from, to := ends[0], ends[1]
				from.ping(to.v4)
				from.ping(to.v6)
				from.ping("-M do -s 65492 " + to.v4)
				from.ping("-M do -s 65472 " + to.v6)
				from.ping("-M dont -s 65507 " + to.v4) // the host's own fragments
				if p := from.peer(to); p.Transport != datapath.RC || p.MTU != 65520 || p.PathMTU != u.pathMTU {
					t.Errorf("want RC with MTU 65520 and path MTU %d: %+v", u.pathMTU, p)
				}
			}
		})
	}
}

func TestGibibyteByTCP(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	transfer(a, b, b.v4, units.GiB)
}

func TestTCP(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name     string
		underlay underlay
		flags    string
	}{
		{"MTU 1500", plain, ""},
		{"IPv6 only", ipv6Only, ""},
		{"no offload", jumbo, "--no-udp-offload"},
		{"in-band CM", jumbo, "--cm in-band"},
		{"one buffer", jumbo, "--srq-memory 64KiB"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			a, b := c.underlay.pair(t, c.flags, c.flags)
			transfer(a, b, b.v4, bulk())
			transfer(b, a, a.v6, bulk())
			if p := a.peer(b); p.Transport != datapath.RC {
				t.Errorf("want RC: %+v", p)
			}
		})
	}
}

func TestTCPOverALossyUnderlay(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ethtool")
	a, b := jumbo.pair(t, "", "")
	for _, n := range []*node{a, b} {
		n.run("ethtool -K eth0 tx-udp-segmentation off")
		n.dropArrivals("udp dport 4791 numgen random mod 100 0")
	}
	transfer(a, b, b.v4, bulk())
	if c := a.status().Counters; *c.Retransmits == 0 {
		t.Error("one packet in a hundred was lost, and none was sent again")
	}
}

func TestPartitions(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 5)
	// With --peer, broadcasts reach every host, so the P_Key alone keeps them apart.
	const peers = " --peer 192.0.2.1,192.0.2.2,192.0.2.3,192.0.2.4,192.0.2.5"
	full, alsoFull := nodes[0].start("--pkey 0x8001"+peers), nodes[1].start("--pkey 0x8001"+peers)
	limited, alsoLimited := nodes[2].start("--pkey 0x0001"+peers), nodes[3].start("--pkey 0x0001"+peers)
	outsider := nodes[4].start("--pkey 0x8002" + peers)

	full.ping("-s 60000 " + alsoFull.v4)
	full.ping("-s 60000 " + limited.v4)
	alsoLimited.ping("-s 60000 " + full.v6)
	limited.pingFails(alsoLimited.v4)
	full.pingFails(outsider.v4)
	outsider.pingFails(full.v6)
	outsider.awaitDrops("bad_pkey", 1)
	if peers := outsider.status().Peers; len(peers) > 0 {
		t.Errorf("the other partition has learnt of %+v", peers)
	}
}
