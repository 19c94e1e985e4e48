//go:build ib

package ib

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// ipGroups has an IP group of each family, and its MGID in the default partition by RFC 4391.
var ipGroups = map[netip.AddrPort]string{
	netip.MustParseAddrPort("239.129.2.3:5004"):            "ff12:401b:ffff::f81:203",
	netip.MustParseAddrPort("[ff05::1234:5678:9abc]:5006"): "ff12:601b:ffff::1234:5678:9abc",
}

// receiveGroup returns a command that joins a group on a link, and prints what comes.
func receiveGroup(group netip.AddrPort, link string) string {
	if group.Addr().Is4() {
		return fmt.Sprintf("socat -u UDP4-RECV:%d,ip-add-membership=%v:%s -", group.Port(), group.Addr(), link)
	}
	return fmt.Sprintf("socat -u UDP6-RECV:%d,ipv6-join-group=[%v]:%s -", group.Port(), group.Addr(), link)
}

// greet sends "hello" to a group five times a second.
func (i *iface) greet(group netip.AddrPort) *lab.Process {
	i.t.Helper()
	return i.start("while echo hello; do sleep 0.2; done | socat -u - UDP-SENDTO:%v,so-bindtodevice=%s", group, i.name)
}

// The daemon and ib_ipoib hear each other's multicast, and the daemon is in a group only as far as its host needs.
func TestMulticastWithKernel(t *testing.T) {
	for _, daemonSends := range []bool{true, false} {
		t.Run(map[bool]string{true: "from the daemon", false: "to the daemon"}[daemonSends], func(t *testing.T) {
			s := newSubnet(t)
			from, to, state := s.b.kernel(datapath.Datagram), s.a.daemon("").iface, joinedFully
			if daemonSends {
				from, to, state = to, from, joinedToSend
			}
			for group, mgid := range ipGroups {
				sender := from.greet(group) // at first to a group without members
				receiver := to.start("%s", receiveGroup(group, to.name))
				receiver.Await(t, rig.Patience, "hello")
				s.awaitJoinState(s.a, mgid, state)
				_, _ = sender.Stop(rig.Kill), receiver.Stop(rig.Kill)
				if !daemonSends {
					s.awaitJoinState(s.a, mgid, notJoined)
				}
			}
		})
	}
}

// A kernel peer reaches a namespace that is bridged to the daemon's interface, and its groups.
func TestBridgedGuestsGroups(t *testing.T) {
	s := newSubnet(t)
	d, k := s.a.daemon(""), s.b.kernel(datapath.Datagram)
	inner := s.a.newIface("eth0", 21)
	s.a.run(`set -e
		ip netns add inner
		ip link add br0 up type bridge
		ip link add inner up master br0 type veth peer name eth0 netns inner
		ip netns exec inner sh -ec '
			echo 10 >/proc/sys/net/ipv4/conf/eth0/igmpv3_unsolicited_report_interval
			echo 10 >/proc/sys/net/ipv6/conf/eth0/mldv2_unsolicited_report_interval
			ip link set eth0 up; ip addr add %v/24 dev eth0; ip addr add %v/64 dev eth0 nodad'`, inner.ip4, inner.ip6)
	receivers := map[netip.AddrPort]*lab.Process{}
	for group := range ipGroups {
		receivers[group] = s.a.start("ip netns exec inner %s", receiveGroup(group, inner.name))
		await(t, func() error { return contains(s.a.run("ip -n inner maddr"), group.Addr().String()) })
	}

	// The namespace has made all its reports before it is bridged, as before a daemon starts. Only a query finds its groups.
	s.a.run("sleep 0.2; ip addr flush dev %s; ip link set %[1]s master br0", d.name)
	s.a.run("ip netns exec inner ping -c 1 -w %v %v", rig.Patience.Seconds(), k.ip4)
	k.reach(inner.ip6, small)
	for group, receiver := range receivers {
		k.greet(group)
		receiver.Await(t, rig.Patience, "hello")
		_ = receiver.Stop(rig.Kill)
	}
	for _, mgid := range ipGroups {
		s.awaitJoinState(s.a, mgid, notJoined)
	}
}
