//go:build ib

package ib

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// listenTo starts an application that is in the groups 239.1.0.N on the interface.
func (i *iface) listenTo(groups ...int) *lab.Process {
	var options strings.Builder
	for _, n := range groups {
		fmt.Fprintf(&options, ",ip-add-membership=239.1.0.%d:%s", n, i.name)
	}
	return i.start("exec socat -u UDP4-RECV:5000,reuseaddr%s -", &options)
}

var memberRecord = regexp.MustCompile(`(?s)MGID\.+(\S+).*?JoinState\.+(0x\w)`)

// fullMemberships returns the groups in which the subnet administrator has a's port as a full member.
func (s *subnet) fullMemberships() (mgids []netip.Addr) {
	s.t.Helper()
	const gid = "fe80::5054:ff:fe00:a"
	for _, match := range memberRecord.FindAllStringSubmatch(s.b.run("saquery --smkey 1 --gid %s MCMR", gid), -1) {
		if state, _ := strconv.ParseUint(match[2], 0, 4); samad.JoinState(state)&samad.FullMember != 0 {
			mgids = append(mgids, netip.MustParseAddr(match[1]))
		}
	}
	return mgids
}

// wantListening waits until a's port is in just these of the default partition's groups 239.1.0.N.
func (s *subnet) wantListening(limit time.Duration, want ...int) {
	s.t.Helper()
	began := time.Now()
	lab.Eventually(s.t, limit, func() error {
		var got []int
		for _, mgid := range s.fullMemberships() {
			if netip.MustParsePrefix("ff12:401b:ffff::f01:0/120").Contains(mgid) {
				got = append(got, int(mgid.As16()[15]))
			}
		}
		slices.Sort(got)
		return equal(fmt.Sprint(got), fmt.Sprint(want))
	})
	s.t.Logf("in the groups %v after %v", want, time.Since(began).Round(time.Millisecond))
}

func upTo(last int) (all []int) {
	for n := range last {
		all = append(all, n+1)
	}
	return all
}

func TestLeavesGroupsBesideKernel(t *testing.T) {
	need.Tools(t, "socat")
	const promised, beforeAnyCheck = 12 * time.Second, 15 * time.Second
	s := newSubnet(t, defaultPartition, "p1=0x0001, ipoib : ALL=full;")
	k, d := s.a.kernel(datapath.Datagram), s.a.daemon("")
	cable := s.capture()

	// 21 is ib0's too, and 22 a child's in the same partition. The child in another has other groups than ours.
	s.a.run("set -e; ip link add link ib0 name same up type ipoib; ip link add link ib0 name other up type ipoib pkey 0x8001")
	same, other := s.a.newIface("same", 21), s.a.newIface("other", 22)
	onKernel := k.listenTo(21)
	same.listenTo(22)
	other.listenTo(1)
	s.wantListening(rig.Patience, 21, 22)
	twenty, shared := d.listenTo(upTo(20)...), d.listenTo(21, 22)
	s.wantListening(rig.Patience, upTo(22)...)
	_, _ = twenty.Stop(syscall.SIGTERM), shared.Stop(syscall.SIGTERM)
	s.wantListening(promised, 21, 22)

	// The kernel's leave takes the port out, and the daemon joins again.
	joining := s.capture()
	d.listenTo(21)
	const joined21 = "infiniband.mad.method == 0x81 && infiniband.mcmemberrecord.mgid == ff12:401b:ffff::f01:15"
	await(t, func() error { return equal(joining.count(joined21) > 0, true) })
	leaving := s.capture()
	_ = onKernel.Stop(syscall.SIGTERM)
	const left21 = "infiniband.mad.method == 0x95 && infiniband.mcmemberrecord.mgid == ff12:401b:ffff::f01:15"
	await(t, func() error { return equal(leaving.count(left21) > 0, true) })
	s.wantListening(beforeAnyCheck, 21, 22)

	// An interface in another namespace may need any group.
	s.a.run("ip netns add away && ip link add link ib0 name hidden netns away type ipoib")
	held := d.listenTo(30)
	s.wantListening(rig.Patience, 21, 22, 30)
	_ = held.Stop(syscall.SIGTERM)
	d.process.Await(t, rig.Patience, "another network namespace")
	s.wantListening(0, 21, 22, 30)
	s.a.run("ip -n away link del hidden")
	s.wantListening(rig.Patience, 21, 22)

	tables := func() []string {
		return slices.Concat(cable.fields("infiniband.mad.method == 0x92 && infiniband.rmpp.rmpptype == 1", "infiniband.mad.transactionid")...)
	}
	var early []string
	await(t, func() error { early = tables(); return equal(len(early) > 0, true) })
	repeated := time.After(3 * time.Second) // OpenSM's kernel waits 2 s for a table's ACK
	lab.Check(t, equal(d.status().Subnet.Reregistrations, 0))

	d.listenTo(upTo(20)...)
	d.listenTo(22)
	s.wantListening(rig.Patience, upTo(22)...)
	d.stop()
	s.wantListening(0, 22)
	left := s.fullMemberships()
	for mgid, stays := range map[string]bool{
		"ff12:401b:ffff::ffff:ffff": true, "ff12:401b:ffff::1": true, "ff12:401b:8001::f01:1": true,
		"ff12:601b:ffff::1:ff00:11": true, "ff12:601b:ffff::1:ff00:1": false, // the solicited-node groups of ib0 and of the daemon
	} {
		if slices.Contains(left, netip.MustParseAddr(mgid)) != stays {
			t.Errorf("%s is to stay: %v; the port is in %v", mgid, stays, left)
		}
	}

	<-repeated
	all := strings.Join(tables(), " ")
	if !slices.ContainsFunc(early, func(id string) bool { return strings.Count(all, id) == 1 }) {
		t.Errorf("the subnet administrator has repeated each table: %s", all)
	}
}
