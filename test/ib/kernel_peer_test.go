//go:build ib

package ib

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// The kernel trusts its neighbour entries for an hour here, so only the daemon's asking can mend them.
func TestKernelPeerFindsARestartedDaemon(t *testing.T) {
	s := newSubnet(t)
	cable := s.capture()
	k, d := s.b.kernel(datapath.Connected), s.a.daemon("")
	k.run("ip ntable change name arp_cache dev ib0 base_reachable 3600000; ip ntable change name ndisc_cache dev ib0 base_reachable 3600000")
	pings := []*lab.Process{k.start("ping -n -i 0.2 %v", d.ip4), k.start("ping -n -i 0.2 %v", d.ip6)}
	answers := func(ping *lab.Process) int { return strings.Count(ping.Output(), "bytes from") }
	for _, step := range []struct {
		name, flags string
		end         func(*daemon)
	}{
		{"SIGKILL", "", (*daemon).kill},
		{"SIGTERM", "--cm qp1", (*daemon).stop},
		{"SIGKILL with connections", "", (*daemon).kill},
	} {
		for _, ping := range pings {
			ping.Await(t, rig.Patience, "bytes from")
		}
		await(t, func() error {
			record, _ := d.try("cat /run/ipoibd/*")
			return contains(record, fmt.Sprintln(d.ip4, k.ip4), fmt.Sprintln(d.ip6, k.ip6))
		})
		old := d.status().QPN
		step.end(d)
		time.Sleep(300 * time.Millisecond) // for the answers that are on their way
		before := []int{answers(pings[0]), answers(pings[1])}
		d = s.a.startDaemon(step.flags)
		d.process.Await(t, rig.Patience, "msg=carrier")
		carrier := time.Now()
		for n, ping := range pings {
			lab.Eventually(t, rig.Patience/4, func() error { return equal(answers(ping) > before[n], true) })
		}
		t.Logf("after %s, both pings are answered within %.1f s of the carrier", step.name, time.Since(carrier).Seconds())
		if d.status().QPN == old {
			t.Fatalf("the QPN is still %v", old)
		}
	}
	if n := cable.count("arp.opcode == 1"); n < 4 {
		t.Errorf("the capture has %d ARP requests", n)
	}
	const announcement = "arp.src.proto_ipv4 == arp.dst.proto_ipv4 || arp.opcode == 2 && infiniband.bth.destqp == 0xffffff || icmpv6.nd.na.flag.s == 0"
	if got := cable.fields(announcement, "_ws.col.Info"); len(got) > 0 {
		t.Errorf("addresses were announced: %v", got)
	}
}

func TestKernelConnectsThoughTheDaemonStartedFirst(t *testing.T) {
	s := newSubnet(t)
	d := s.a.daemon("")
	lab.Check(t, equal(d.status().CM, datapath.InBand))
	d.run("ip link set %s down", d.name) // it is on ib0's IP network
	a, b := s.a.kernel(datapath.Connected), s.b.kernel(datapath.Connected)
	a.reach(b.ip4, large)
	b.reach(a.ip4, large)
	d.stop()
	a.reach(b.ip4, large)
}

func TestFirstLargePingToAKernelPeerIsAnswered(t *testing.T) {
	s := newSubnet(t)
	k := s.b.kernel(datapath.Datagram)
	first := func(size int) float64 {
		k.run("ip neigh flush dev ib0")
		d := s.a.daemon("")
		defer d.stop()
		defer d.run("rm -rf /run/ipoibd")
		out := d.run("ping -n -c 1 -W 30 -s %d %v", size, k.ip4)
		took, err := strconv.ParseFloat(regexp.MustCompile(`time=([\d.]+)`).FindStringSubmatch(out)[1], 64)
		lab.Check(t, err)
		return took
	}
	t.Logf("the first small ping takes %v ms, and the first large one %v ms", first(56), first(60000))
}

func TestTimeoutsStayLowUnderOpenSM(t *testing.T) {
	s := newSubnet(t)
	d, k := s.a.daemon("--cm qp1"), s.b.kernel(datapath.Connected)
	d.reach(k.ip4, large)
	status := d.status()
	if own, out := status.Retries.AckTimeout, *status.Peers[0].Outbound.AckTimeout; own > 15 || out > 15 {
		t.Errorf("the interface has ACK timeout %v, and its connection %v", own, out)
	}
}

func TestDatagramModeTakesTheGroupsMTU(t *testing.T) {
	s := newSubnet(t, "Default=0x7fff, ipoib, mtu=5 : ALL=full;")
	k := s.b.kernel(datapath.Datagram)
	for flags, mtu := range map[string]int{"": 4092, "--mtu 2044": 2044} {
		d := s.a.daemon("--mode datagram " + flags)
		lab.Check(t, equal(strings.TrimSpace(d.run("cat /sys/class/net/%s/mtu", d.name)), strconv.Itoa(mtu)))
		d.reach(k.ip4, mtu)
		d.stop()
	}
}
