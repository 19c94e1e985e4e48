//go:build ib

package ib

import (
	"fmt"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

// kernelInPartition is kernel, for a child of ib0.
func (g *guest) kernelInPartition(key verbs.PKey, mode datapath.Mode) *iface {
	g.t.Helper()
	k := g.newIface(fmt.Sprintf("ib0.%04x", uint16(key)), 10+g.number)
	g.run("modprobe ib_ipoib && ip link set ib0 up && echo %#x >/sys/class/net/ib0/create_child", uint16(key))
	k.configure(mode)
	return k
}

// The daemon follows its port's membership of a partition as the SM changes it.
func TestPartition(t *testing.T) {
	for _, p := range []pairing{qp1AndConnectedKernel, twoDaemons} {
		t.Run(p.name, func(t *testing.T) {
			s := newCable(t)
			members := func(a, b string) []string {
				return []string{defaultPartition, fmt.Sprintf("Second=0x0001, ipoib : %s=%s, %s=%s;", s.a.guid, a, s.b.guid, b)}
			}
			s.startSM(members("limited", "full")...)
			cable := s.capture()
			d := s.a.daemon("--pkey 0x8001 " + p.flags)
			var peer *iface
			if p.kernel != "" {
				peer = s.b.kernelInPartition(0x8001, p.kernel)
			} else {
				peer = s.b.daemon("--pkey 0x8001").iface
			}
			talksAs := func(key verbs.PKey) {
				t.Helper()
				await(t, func() error { return equal(d.status().Subnet.PKey, key) })
				d.reach(peer.ip4, large)
				peer.reach(d.ip6, large)
			}

			talksAs(0x0001)
			d.send(peer, peer.ip4)
			// Only what goes to the SM may be outside the partition.
			ours := fmt.Sprintf("infiniband.lrh.slid == %d && infiniband.bth.destqp > 1", uint16(d.status().Subnet.LID))
			keys := map[string]int{}
			for _, row := range cable.fields(ours, "infiniband.bth.p_key") {
				keys[row[0]]++
			}
			if len(keys) != 1 || keys["1"] == 0 {
				t.Errorf("the daemon's packets had these keys: %v", keys)
			}

			s.repartition(members("full", "full")...)
			talksAs(0x8001)

			s.repartition(members("limited", "limited")...)
			for _, g := range []*guest{s.a, s.b} {
				await(t, func() error { return contains(g.run("cat %s/pkeys/[0-2]", port), "0x0001") })
			}
			await(t, func() error { return equal(d.status().Subnet.PKey, 0x0001) })
			if d.ping(peer.ip4, small) == nil {
				t.Error("two limited members talk")
			}

			s.repartition(defaultPartition, fmt.Sprintf("Second=0x0001, ipoib : %s=full;", s.b.guid))
			d.awaitNoCarrier("P_Key 0x8001 is not in the port's table")
			s.repartition(members("full", "limited")...)
			talksAs(0x8001)
			lab.Check(t, equal(d.status().Peers[0].Transport, datapath.RC))
		})
	}
}

func TestChildReachesTheKernelsChild(t *testing.T) {
	s := newSubnet(t, defaultPartition, "Second=0x0001, ipoib : ALL=full;")
	parent := s.a.daemon("")
	k := s.b.kernelInPartition(0x8001, datapath.Datagram)
	s.a.run("ip addr del %v/24 dev ibcm0; ip tuntap add ibcm0.8002 mode tap", parent.ip4)
	child := &daemon{iface: s.a.newIface("ibcm0.8001", 3), process: parent.process}
	s.a.run("set -e; ip tuntap add %s mode tap; ip addr add %v/24 dev %[1]s; ip link set %[1]s up", child.name, child.ip4)
	t.Logf("a large ping passes after %v", child.timePing(k, time.Now))
	lab.Check(t, equal(child.status().Subnet.PKey, 0x8001))

	lacking := &daemon{iface: s.a.newIface("ibcm0.8002", 4)}
	await(t, func() error {
		return contains(lacking.status().CarrierReason, "P_Key 0x8002 is not in the port's table")
	})
	s.a.run("ip link del %s; ip link del %s; ip addr add %v/24 dev ibcm0", child.name, lacking.name, parent.ip4)
	s.b.run("ip link del %s", k.name)
	peer := s.b.newIface("ib0", 12)
	peer.configure(datapath.Datagram)
	parent.reach(peer.ip4, small)
}
