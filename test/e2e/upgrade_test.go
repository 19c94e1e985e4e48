//go:build upgrade

package e2e

import (
	"flag"
	"fmt"
	"testing"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

var release = flag.String("release", "", "the binary of the last release, which `make test-upgrade` builds")

func (n *node) startRelease(flags ...string) {
	n.t.Helper()
	n.daemon = lab.Start(n.t, n.Host, *release, append([]string{"run", "--device", "eth0", "--addr", n.v4 + "/24", "--addr", n.v6 + "/64"}, flags...)...)
	n.logs("msg=ready")
}

func TestUpgradeMeetsTheRelease(t *testing.T) {
	t.Parallel()
	for _, queues := range []int{1, 2, 4} {
		t.Run(fmt.Sprint(queues, " workers"), func(t *testing.T) {
			t.Parallel()
			nodes := jumbo.hosts(t, 2)
			a, b := nodes[0].start(fmt.Sprint("--queues ", queues)), nodes[1]
			b.startRelease()
			for range 8 {
				transfer(a, b, b.v4, 2*units.MiB)
				transfer(b, a, a.v6, 2*units.MiB)
			}
			s := a.status()
			if s.Peers[0].Connections != 2 || s.Workers[0].Sent.Bytes < 16*units.MiB || s.Workers[0].Received.Bytes < 16*units.MiB {
				t.Errorf("there should be one connection each way, on the first worker: %+v", s)
			}
		})
	}
}

// The release takes TCP's offloads alone, and would count any other trailer as a bad message.
func TestUpgradeSegmentsUDPAndTunnelsForTheRelease(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0].start(""), nodes[1]
	b.startRelease()
	crossAllTunnels(a, b, false)
	if arrivesWhole(a, b, b.v4) || arrivesWhole(b, a, a.v4) {
		t.Error("a segmented send came whole")
	}
	if bad := b.status().Drops["bad_message"]; bad != 0 {
		t.Errorf("the release has refused %d messages", bad)
	}
}

// The release replies to no probe, so it gets what any path carries.
func TestUpgradeSendsEverySizeToTheRelease(t *testing.T) {
	t.Parallel()
	for _, mtu := range []int{9000, 1500} {
		t.Run(fmt.Sprint("MTU ", mtu), func(t *testing.T) {
			t.Parallel()
			nodes := jumbo.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			a.segmentsItself()
			b.run(fmt.Sprint("ip link set eth0 mtu ", mtu))
			a.start("--mode datagram")
			b.startRelease("--mode", "datagram")
			spreadAll(t, nodes)
			everySizeArrives(a, b)
			everySizeArrives(b, a)
			transfer(a, b, b.v4, 2*units.MiB)
			transfer(b, a, a.v4, 2*units.MiB)
		})
	}
}

// One host after the other is upgraded under TCP, and the second is put back.
func TestUpgradeAHostAtATime(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	a.startRelease("--keep")
	b.startRelease("--keep", "--queues", "2")
	macs := a.mac() + b.mac()
	f := startFlows(a, b, 8)
	defer f.close()
	f.resume()
	for _, step := range []func(){
		func() { a.stop(); a.start("--keep") },
		func() { b.stop(); b.start("--keep --queues 4") },
		func() { b.kill(); b.startRelease("--keep", "--queues", "2") },
	} {
		step()
		f.pause()
		f.resume()
	}
	if f.pause(); a.mac()+b.mac() != macs {
		t.Error("a MAC has changed")
	}
}

func TestUpgradeGivesTheReleaseWholeWindows(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ss")
	nodes := jumbo.hosts(t, 2)
	old, b := nodes[0], nodes[1].start("--srq-memory 512MiB")
	old.startRelease("--srq-policy", "flight")
	f := startFlows(old, b, senders)
	defer f.close()
	burstIsCovered(f, old, b, "the release's flows")
	if p := b.peer(old); p.Inbound.Credits || p.Outbound.Credits {
		t.Errorf("credits are in force: %+v, %+v", p.Inbound, p.Outbound)
	}
}

// The release would ignore congestion marks.
func TestUpgradeSendsTheReleaseAClassAndNoECN(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	c := startCapture(a, b)
	a.start("--traffic-class 106")
	b.startRelease()
	a.ping("-Q 2 -s 1000 " + b.v4)
	transfer(a, b, b.v4, units.MiB)
	transfer(b, a, a.v4, units.MiB)
	c.stop()
	sent := c.sentBy(a)
	for _, p := range sent {
		if p.dscp != 26 || p.ecn != verbs.NotECT {
			t.Fatalf("sent %+v", p)
		}
	}
	if len(sent) < units.MiB/jumbo.pathMTU {
		t.Errorf("only %d packets were captured", len(sent))
	}
}
