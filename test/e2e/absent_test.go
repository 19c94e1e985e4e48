package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// The test's subnet has nobody at absentHosts addresses from firstAbsent on.
const firstAbsent, absentHosts = 100, 126

func (u underlay) absent() (addrs []string) {
	for i := range absentHosts {
		addrs = append(addrs, netip.MustParsePrefix(fmt.Sprintf(u.prefix, firstAbsent+i)).Addr().String())
	}
	return addrs
}

// socketMemory returns what the kernel charges the node's UDP sockets for packets that have yet to leave.
func (n *node) socketMemory() (sum int64) {
	n.t.Helper()
	for _, bytes := range numbers(n.t, `,t(\d+),`, n.run("ss -uanm")) {
		sum += bytes
	}
	return sum
}

// losesNothingTo sends broadcasts, which every listed host gets a copy of, and pings between them.
func (n *node) losesNothingTo(live *node) {
	n.t.Helper()
	group := netip.MustParseAddrPort("239.1.2.3:5001")
	sender, receiver := n.member(group), live.member(group)
	var most int64
	for range 8 {
		burst(n, live, sender, receiver, group, 1, 64000)
		n.run("ping -n -c 1 -W 30 -s 30000 " + live.v4)
		most = max(most, n.socketMemory())
	}
	drops := n.drops()
	n.t.Logf("at most %s of socket memory; %v", units.BytesSize(float64(most)), drops)
	if drops["send_failed"] > 0 || drops["host_unreachable"] == 0 {
		n.t.Errorf("want drops for the absent hosts alone: %+v", n.status())
	}
}

// Linux keeps 208 KiB for each address that does not answer ARP, and charges them to the sender's socket.
func TestAbsentHostsCostALivePeerNothing(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ss")
	for _, c := range []struct {
		underlay
		mode string
	}{{jumbo, "connected"}, {plain, "datagram"}, {ipv6Only, "connected"}} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			nodes := c.hosts(t, 3)
			a, b, late := nodes[0], nodes[1], nodes[2]
			a.start("--mode " + c.mode + " --peer " + strings.Join(append(c.absent(), b.outer), " --peer "))
			a.ping(b.start("--mode " + c.mode).v4)
			a.losesNothingTo(b)

			// One of them is switched on.
			late.runAll("ip addr flush dev eth0 scope global", "ip addr add "+fmt.Sprintf(c.prefix, firstAbsent)+" dev eth0")
			late.start("--mode " + c.mode).ping("-s 30000 " + a.v4)
			a.losesNothingTo(late)
		})
	}
}

// They are switched off at once, while they are being sent to, and Linux forgets their MACs.
func TestHostsThatDieCostALivePeerNothing(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ss")
	nodes := jumbo.hosts(t, 3)
	a, b, rack := nodes[0], nodes[1], nodes[2]
	var commands []string
	for _, addr := range jumbo.absent() {
		commands = append(commands, "ip addr add "+addr+"/32 dev eth0")
	}
	rack.runAll(commands...)
	a.start("--peer " + strings.Join(append(jumbo.absent(), b.outer), " --peer ")).ping(b.start("").v4)
	lab.Eventually(t, patience, func() error {
		_, _ = a.try("ping -n -b -c 2 -i 0.01 -W 0.01 198.51.100.255")
		if known := strings.Count(a.run("ip -4 neigh show dev eth0"), "lladdr"); known <= absentHosts {
			return fmt.Errorf("%d hosts have answered", known)
		}
		return nil
	})
	rack.run("ip link set eth0 down")
	a.run("ip neigh flush dev eth0")
	a.losesNothingTo(b)
}
