package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// script runs commands that are separated by semicolons.
func (n *node) script(commands string) {
	n.t.Helper()
	for command := range strings.SplitSeq(commands, ";") {
		n.run(command)
	}
}

// The device "lan" stands on eth0, as a VLAN does, so it can be deleted and made again.
const makeLAN = "ip link add lan link eth0 address 02:00:00:00:00:02 up type macvlan; ip addr add 192.0.2.2/24 dev lan"

// launch starts the node's daemon, whether or not it can run.
func (n *node) launch(flags string) {
	n.daemon = lab.Start(n.t, n.Host, lab.Binary, strings.Fields(fmt.Sprintf("run --addr %s/24 --addr %s/64 %s", n.v4, n.v6, flags))...)
}

// awaitWaiting requires a reason in the log, the status and the metrics, and no carrier.
func (n *node) awaitWaiting(reason string) {
	n.t.Helper()
	n.logs("waiting", reason)
	n.awaitStatus("waiting", func(s datapath.Status) bool {
		return s.Waiting && !s.Carrier && strings.Contains(s.CarrierReason, reason)
	})
	contains(n.t, n.run(ipoibd("status")), "Waiting: "+reason)
	n.awaitOutput("ip link show ibcm0", "NO-CARRIER")
}

// healsFor requires that a large ping passes soon, and logs how soon.
func (n *node) healsFor(to *node, after string) {
	n.t.Helper()
	began := time.Now()
	n.ping("-s 60000 " + to.v4)
	took := time.Since(began)
	n.t.Logf("%s: ping is back after %v", after, took.Round(time.Millisecond))
	if took > 20*time.Second {
		n.t.Error("that is as long as the hosts' own ARP would take")
	}
}

func TestTheInterfaceFollowsItsDevice(t *testing.T) {
	t.Parallel()
	const intoBridge = "ip link add br0 address 02:00:00:00:00:02 up type bridge; ip addr flush dev lan; ip link set lan master br0"
	for _, c := range []struct{ name, harm, reason, cure, device, gid string }{
		{"made again", "ip link del lan", "no device is named", makeLAN, "lan", "192.0.2.2"},
		{"made again at once", "", "", "ip link del lan;" + makeLAN, "lan", "192.0.2.2"},
		{"put in a bridge", intoBridge, "lan has lost the address", "ip addr add 192.0.2.2/24 dev br0", "br0", "192.0.2.2"},
		{"another address", "ip addr flush dev lan", "lan has lost the address", "ip addr add 192.0.2.22/24 dev lan", "lan", "192.0.2.22"},
		{"a lower MTU", "", "", "ip link set lan mtu 1500", "lan", "192.0.2.2"},
		{"a higher MTU", "ip link set lan mtu 300", "the MTU of lan is 300", "ip link set lan mtu 9000", "lan", "192.0.2.2"},
	} {
		for _, first := range []string{"to it", "from it"} {
			t.Run(c.name+"/"+first, func(t *testing.T) {
				t.Parallel()
				nodes := jumbo.hosts(t, 2)
				a, b := nodes[0].start(""), nodes[1]
				b.script("ip addr flush dev eth0;" + makeLAN)
				b.start("--device lan")
				b.script("ip addr add 203.0.113.2/25 dev ibcm0; ip route add 203.0.113.128/25 via " + a.v4)
				own := func() string {
					return b.run("ip -4 -o addr show ibcm0") + b.run("ip route show 203.0.113.128/25") + b.mac()
				}
				was, f := own(), trickle(b, a)
				f.goOn()
				if c.harm != "" {
					b.script(c.harm)
					b.awaitWaiting(c.reason)
				}
				b.script(c.cure)
				if first == "to it" {
					a.healsFor(b, c.name)
				} else {
					b.healsFor(a, c.name)
				}
				a.ping("-s 60000 " + b.v6)
				f.goOn()
				b.awaitStatus("its new place", func(s datapath.Status) bool {
					return s.Device == c.device && s.GID.Addr().String() == c.gid && !s.Waiting
				})
				if now := own(); now != was {
					t.Errorf("the interface had\n%s\nand has\n%s", was, now)
				}
				f.pause()
			})
		}
	}
}

func TestWhatComesLateIsWaitedFor(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0].start(""), nodes[1]
	b.run("ip addr flush dev eth0")
	b.launch("--device lan --metrics 127.0.0.1:9791")
	b.awaitWaiting("no device is named")
	contains(t, b.scrape(), `ipoibd_waiting{interface="ibcm0",reason="no device is named \"lan\""} 1`, `ipoibd_carrier{interface="ibcm0"} 0`)
	contains(t, b.run("ip addr show ibcm0"), b.v4, b.v6, "mtu 65520")

	// As at boot, the address that the others can reach comes last.
	b.script("ip link add other type veth; ip link add lan link eth0 type macvlan")
	b.awaitWaiting("lan is down")
	for _, step := range []struct{ commands, gid string }{
		{"ip link set lan addrgenmode none; ip link set lan up; ip addr add fe80::2/64 dev lan nodad", "fe80::2"},
		{"ip addr add 2001:db8:e::2/64 dev lan nodad", "2001:db8:e::2"},
		{"ip addr add 192.0.2.2/24 dev lan", "192.0.2.2"},
	} {
		b.script(step.commands)
		b.awaitStatus(step.gid, func(s datapath.Status) bool { return s.GID.Addr().String() == step.gid })
	}
	a.healsFor(b, "a late device")
	contains(t, b.scrape(), `ipoibd_waiting{interface="ibcm0",reason=""} 0`)
	if n := strings.Count(b.daemon.Output(), "no device is named"); n != 1 {
		t.Errorf("%d lines give one reason", n)
	}
}

// An interface that has waited from the start, and then had a link-local address, ends up as one that has not.
func TestALateInterfaceHasItsUsualMAC(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0]
	n.script("ip addr flush dev eth0;" + makeLAN)
	shown := func() string {
		n.logs("msg=ready", "192.0.2.2")
		return fmt.Sprint(n.mac(), n.status().MTU, strings.Fields(n.run("ip -brief -6 addr show ibcm0 scope link"))[2:])
	}
	n.launch("--device lan --mode datagram")
	want := shown()
	n.stop()
	n.script("ip link del lan")
	n.launch("--device lan --mode datagram")
	n.awaitWaiting("no device is named")
	n.script(strings.Replace(makeLAN, "ip addr add 192.0.2.2/24", "ip link show", 1))
	n.logs("msg=ready", "gid=fe80::")
	n.run("ip addr add 192.0.2.2/24 dev lan")
	if got := shown(); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestOneThatWaitsHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	works := func(n int) string { return partitionTable("ibcm0", "0xffff", fmt.Sprintf("10.0.0.%d/24", n)) }
	a := startPartitioned(nodes[0], partitionTable("card", "0xffff", "10.1.0.1/24", "device = 'mlx5_9:1'"),
		partitionTable("floating", "0xffff", "10.2.0.1/24", "device = '192.0.2.9'"), works(1))
	startPartitioned(nodes[1], works(2))
	a.ping("-s 60000 10.0.0.2")
	contains(t, a.statusOf("card").CarrierReason, "mlx5_9")
	contains(t, a.statusOf("floating").CarrierReason, "no interface here has the address")
	if n := strings.Count(a.daemon.Output(), "msg=ready"); n != 1 {
		t.Errorf("%d are ready", n)
	}
}

// The hosts are in different subnets of a network without multicast, so nothing passes but by the name.
func TestANameIsFollowed(t *testing.T) {
	t.Parallel()
	need.Tools(t, "unshare", "dnsmasq")
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1]
	a.run("ip route add default dev eth0")
	moveTo := func(addr string) {
		b.script("ip addr flush dev eth0; ip addr add " + addr + "/24 dev eth0; ip route add default dev eth0")
	}
	moveTo("203.0.113.2")
	b.start("--peer " + a.outer)

	conf := filepath.Join(t.TempDir(), "resolv.conf")
	lab.Check(t, os.WriteFile(conf, []byte("nameserver 127.0.0.1\n"), 0o600))
	a.daemon = lab.Start(t, a.Host, "unshare", "--mount", "--propagation", "private", "sh", "-c",
		"mount --bind "+conf+" /etc/resolv.conf && exec "+ipoibd("run --device eth0 --peer b.example --addr "+a.v4+"/24"))
	a.logs("msg=ready")
	a.logs("does not resolve", "peer=b.example")
	contains(t, a.run(ipoibd("status")), "Unresolved:", "b.example")
	a.pingFails(b.v4)

	for _, addr := range []string{"203.0.113.2", "203.0.113.22"} {
		moveTo(addr)
		server := lab.Start(t, a.Host, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/example/",
			"--listen-address=127.0.0.1", "--bind-interfaces", "--host-record=b.example,"+addr)
		began := time.Now()
		a.ping("-s 60000 " + b.v4)
		t.Logf("%s is in use after %v", addr, time.Since(began).Round(time.Millisecond))
		if left := a.status().UnresolvedPeers; len(left) > 0 {
			t.Errorf("unresolved: %v", left)
		}
		_ = server.Stop(syscall.SIGTERM)
	}
}
