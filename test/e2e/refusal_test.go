package e2e

import (
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// belongings lists what a daemon could leave behind on a host.
func (n *node) belongings() string {
	n.t.Helper()
	need.Tools(n.t, "ss")
	links, err := n.Netlink().LinkList()
	lab.Check(n.t, err)
	var all string
	for _, link := range links {
		l := link.Attrs()
		all += fmt.Sprintln(l.Name, l.HardwareAddr, l.MTU, l.Flags&net.FlagUp)
	}
	return all + n.run("ip -oneline addr show scope global") + n.run("ss -Hlnutx")
}

// refuses requires that a command fails with one line, which has the cause and the cure, and changes nothing.
func (n *node) refuses(command []string, cause, cure string) {
	t := n.t
	t.Helper()
	before := n.belongings()
	p := lab.Start(t, n.Host, command[0], command[1:]...)
	lab.Eventually(t, patience, func() error {
		if !p.Ended() {
			return fmt.Errorf("%q still runs", command)
		}
		return nil
	})
	out := p.Output()
	var exit *exec.ExitError
	if !errors.As(p.Wait(), &exit) || !exit.Exited() || !strings.HasPrefix(out, "ipoibd: ") || strings.Count(out, "\n") != 1 {
		t.Errorf("%q: want one line and a failure, got %v:\n%s", command, p.Wait(), out)
	}
	contains(t, out, cause, cure)
	if after := n.belongings(); after != before {
		t.Errorf("%q: the host had\n%s\nand has\n%s", command, before, after)
	}
}

// runArgs returns the command that runs a daemon which would leave much behind.
func runArgs(flags string) []string {
	return strings.Fields(ipoibd("run --keep --addr 198.51.100.1/24 " + flags))
}

func TestBadDevices(t *testing.T) {
	t.Parallel()
	n := plain.hosts(t, 1)[0]
	n.run("ip link add small0 mtu 300 up type veth")
	n.run("ip addr add 203.0.113.1/24 dev small0")
	for _, c := range []struct{ flags, cause, cure string }{
		{"", "missing", "--device"},
		{"--device 192.0.2.1/24", "has a prefix length", "without /24"},
		{"--device 239.0.0.1", "no interface here has the address", "ip addr"},
		{"--device small0", "MTU of small0 is 300", "raise it"},
	} {
		n.refuses(runArgs(c.flags), c.cause, c.cure)
	}
}

func TestBadValues(t *testing.T) {
	t.Parallel()
	n := plain.hosts(t, 1)[0]
	for _, c := range []struct{ flags, cause, cure string }{
		{"--mtu 65521", "--mtu", "68 to 65520"},
		{"--mtu 4", "code of a path MTU", "--path-mtu 2048"},
		{"--mtu 1000 --addr 2001:db8::1/64", "needs IPv6", "1280"},
		{"--path-mtu 1500", "not a path MTU", "1024"},
		{"--path-mtu 4096", "above the 1024 that eth0 carries", "lower it"},
		{"--pkey 0x8000", "names no partition", "0x8001"},
		{"--pkey 0x10000", "not a P_Key", "16 bits"},
		{"--mode fast", "--mode", "connected or datagram"},
		{"--srq-policy most", "not an SRQ policy", "windows"},
		{"--srq-size 0", "--srq-size", "from 1"},
		{"--srq-size 5000", "above --srq-memory", "raise"},
		{"--srq-memory 1TiB", "--srq-memory", "16GiB"},
		{"--rnr-timer 1s", "too long", "655.36ms"},
		{"--rnr-retry 7", "forever", "0 to 6"},
		{"--rnr-retry Forever", "stuck peer", "0 to 6"},
		{"--retry 8", "--retry", "0 to 6"},
		{"--ack-timeout 0", "turns the timer off", "1 to 31"},
		{"--addr 198.51.100.2", "prefix length", "198.51.100.1/24"},
		{"--addr 192.0.2.200/25", "within 192.0.2.0/24", "subnet of its own"},
		{"--addr 127.0.0.2/8", "cannot be an interface's address", "unicast"},
		{"--peer 239.0.0.1", "not one host", "its address"},
		{"--peer 192.0.2.2/24", "has no address", "give an IP address"},
		{"--peer 2001:db8::2", "cannot be reached", "address family"},
		{"--gid-index 1", "for RDMA ports", "--device"},
		{"--frobnicate", "unknown flag", "--help"},
		{"ib-sixteen-long0", "cannot name an interface", "15 bytes"},
	} {
		n.refuses(runArgs("--device eth0 "+c.flags), c.cause, c.cure)
	}
	n.refuses(append(runArgs("--device eth0 --peer"), "one\ntwo"), "has no address", "give an IP address")
	n.refuses(strings.Fields(ipoibd("demo --flows 0")), "--flows", "1 to 256")
	n.refuses(strings.Fields(ipoibd("demo --congestion none")), "no congestion control", "tcp_available_congestion_control")
}

func TestPortTaken(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0]
	// The kernel's rdma_rxe binds the port on all addresses.
	rxe := open(n, func() (net.PacketConn, error) { return net.ListenPacket("udp4", ":4791") })
	n.refuses(runArgs("--device eth0"), "port 4791 on 192.0.2.1 is taken", "ss -ulpn")
	lab.Check(t, rxe.Close())

	// A child that another test is starting may hold the socket for a moment more.
	lab.Eventually(t, patience, func() error {
		if out := n.run("ss -Hlnu"); out != "" {
			return errors.New(out)
		}
		return nil
	})
	n.start("")
	n.refuses(runArgs("ibcm1 --device eth0"), "another ipoibd", "stop that")
}

func TestNameTaken(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	a.run("ip addr add 192.0.2.101/24 dev eth0")
	a.refuses(runArgs("eth0 --device 192.0.2.101"), "eth0 already exists", "another name")
	a.refuses(runArgs("ibcm0 --device 192.0.2.101"), "ibcm0 is in use", "another name")
	a.ping(b.v4)
}

func TestNoPrivilege(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0]
	command := strings.Join(runArgs("--device eth0"), " ")
	n.refuses(withTun(t, "666", command), "not permitted", "CAP_NET_ADMIN")
	n.refuses(withTun(t, "600", command), "no permission to open /dev/net/tun", "run as root")
	n.refuses(withTun(t, "", command), "/dev/net/tun", "modprobe tun")
}

// The cure that the refusal names is enough. Without the right to load eBPF, the daemon says so once.
func TestNetAdminIsEnough(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0].start(""), nodes[1]
	command := withTun(t, "666", "--inh-caps +net_admin --ambient-caps +net_admin "+ipoibd("run --device eth0 --addr "+b.v4+"/24"))
	b.daemon = lab.Start(t, b.Host, command[0], command[1:]...)
	b.daemon.Await(t, patience, "no socket census")
	transfer(a, b, b.v4, bulk())
	b.stop()
	if log := b.daemon.Output(); strings.Count(log, "census,") != 1 {
		t.Errorf("want one warning:\n%s", log)
	}
}
