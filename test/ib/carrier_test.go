//go:build ib

package ib

import (
	"errors"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
)

// awaitNoCarrier waits until the interface is up without carrier, and its status and a line of its log give the reason.
func (d *daemon) awaitNoCarrier(reason string) {
	d.t.Helper()
	await(d.t, func() error { return contains(d.process.Output(), reason) })
	await(d.t, func() error {
		return errors.Join(
			contains(d.status().CarrierReason, reason),
			contains(d.run("ip -o link show %s", d.name), "<NO-CARRIER,BROADCAST,MULTICAST,UP>"))
	})
}

// Each fault of the subnet gives one line with its cause and its cure, and the cure is all that it takes.
func TestNoCarrier(t *testing.T) {
	s := newCable(t)
	s.a.run("rdma link delete hca0; ip link set cable mtu 2200; rdma link add hca0 type rxe netdev cable") // a port of MTU 2048
	d := s.a.startDaemon("--pkey 0x8001")
	var reasons []string
	explains := func(reason string) {
		t.Helper()
		d.awaitNoCarrier(reason)
		reasons = append(reasons, reason)
	}

	explains("no subnet manager has set up the port: check the cable, and that OpenSM or a switch's manager runs")
	s.awaitPorts("INIT")
	s.startSM()
	explains("P_Key 0x8001 is not in the port's table: add the port to that partition at the subnet manager")
	s.repartition(defaultPartition, "Second=0x0001 : ALL=full;")
	explains("the subnet has no broadcast group ff12:401b:8001::ffff:ffff: give partition 0x8001 the flag ipoib at the subnet manager")
	s.repartition(defaultPartition, "Second=0x0001, ipoib, mtu=5 : ALL=full;")
	explains("the broadcast group's MTU, 4096, is above the port's, 2048: lower the mtu of partition 0x8001 at the subnet manager")
	for _, reason := range reasons {
		if n := strings.Count(d.process.Output(), reason); n != 1 {
			t.Errorf("%d lines say %q", n, reason)
		}
	}
	s.stopSM()
	explains("does not answer: check that it runs")

	s.startSM(defaultPartition, "Second=0x0001, ipoib : ALL=full;")
	d.awaitCarrier()
	d.reach(s.b.kernelInPartition(0x8001, datapath.Datagram).ip4, small)
	lab.Check(t, equal(d.status().CarrierReason, ""))
}
