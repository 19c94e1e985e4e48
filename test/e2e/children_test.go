package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func (n *node) addChild(name, options, addr string) {
	n.t.Helper()
	n.script(fmt.Sprintf("ip tuntap add %s mode tap %s; ip addr add %s/24 dev %[1]s; ip link set %[1]s up", name, options, addr))
}

func (n *node) awaitNoInterface(name string) {
	n.t.Helper()
	lab.Eventually(n.t, patience, func() error {
		if out := n.run(ipoibd("status")) + n.run("ip link"); strings.Contains(out, name) {
			return fmt.Errorf("%s is still there:\n%s", name, out)
		}
		return nil
	})
}

func TestChildrenComeAndGoByNetlink(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	f := trickle(a, b)
	for _, c := range []struct{ options, deletion string }{
		{"", "ip link del ibcm0.800a"},
		{"multi_queue", "ip link del ibcm0.800a"},
		{"multi_queue", "ip tuntap del ibcm0.800a mode tap multi_queue"},
	} {
		a.addChild("ibcm0.800a", c.options, "10.1.0.1")
		b.addChild("ibcm0.800A", c.options, "10.1.0.2")
		began := time.Now()
		a.ping("-s 60000 10.1.0.2")
		t.Logf("%q: a ping passes after %v", c.options, time.Since(began).Round(time.Millisecond))
		contains(t, a.run(ipoibd("status ibcm0.800a")), "P_Key 0x800a", "connected, MTU 65520")
		a.run(c.deletion)
		b.run("ip link del ibcm0.800A")
		a.awaitNoInterface("ibcm0.800a")
		f.goOn()
	}
	f.pause()
	if n := strings.Count(a.daemon.Output(), "msg=ready interface=ibcm0 "); n != 1 {
		t.Errorf("the parent was made %d times", n)
	}
}

func TestAChildFollowsItsParentAndOutlastsTheDaemon(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	for n, node := range nodes {
		node.addChild("ibcm0.8001", "", fmt.Sprint("10.1.0.", n+1))
	}
	parent := func(lines ...string) string { return partitionTable("ibcm0", "0xffff", "10.0.0.1/24", lines...) }
	a, b := startPartitioned(nodes[0], parent("mtu = 30000", "retry = 3")), nodes[1].start("")
	b.ping("-s 20000 10.1.0.1")
	contains(t, a.run(ipoibd("status ibcm0.8001")), "MTU 30000", "retry 3")
	a.reload(parent("mode = 'datagram'"))
	a.awaitOutput(ipoibd("status ibcm0.8001"), "datagram, MTU 4092")
	b.ping("10.1.0.1")

	// A table for its partition comes first, and the child returns when that goes.
	a.reload(parent(), partitionTable("storage", "0x8001", "10.2.0.1/24"))
	contains(t, a.statusOf("ibcm0.8001").CarrierReason, "both in partition 0x8001")
	a.reload(parent())
	b.ping("-s 60000 10.1.0.1")

	// An interface that was kept becomes a child with all that it has.
	a.reload(parent(), partitionTable("ibcm0.8005", "0x8005", "10.5.0.1/24", "keep = true"))
	a.reload(parent())
	b.addChild("ibcm0.8005", "", "10.5.0.2")
	b.ping("-s 60000 10.5.0.1")

	b.stop()
	contains(t, b.run("ip addr show ibcm0.8001"), "10.1.0.2/24")
	b.start("")
	a.ping("-s 60000 10.1.0.2")

	container, err := host.New()
	lab.Check(t, err)
	t.Cleanup(container.Close)
	pid := lab.Start(t, container, "sleep", "1000").Cmd.Process.Pid
	b.run(fmt.Sprint("ip link set ibcm0.8001 netns ", pid))
	for _, command := range []string{"ip link set ibcm0.8001 name net1", "ip addr add 10.1.0.3/24 dev net1", "ip link set net1 up"} {
		lab.Run(t, container, command)
	}
	a.ping("-s 60000 10.1.0.3")
}

func TestABadChildWaitsAndHarmsNothing(t *testing.T) {
	t.Parallel()
	need.Tools(t, "socat")
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1].start("")
	a.addChild("ibcm0.8002", "", "10.2.0.1")
	holder := lab.Start(t, a.Host, "socat", "-u", "TUN,tun-name=ibcm0.8002,tun-type=tap,iff-no-pi", "/dev/null")
	a.awaitOutput("ip link show ibcm0.8002", "LOWER_UP")
	a.start("--metrics 127.0.0.1:9791")
	for name, reason := range map[string]string{
		"ibcm0.vm": "does not end in a P_Key", "ibcm0.10": "does not end in a P_Key", "ibcm0.8000": "names no partition",
		"ibcm0.7fff": "both in partition 0xffff", "ibcm0.8002": "in use by a running program",
	} {
		if name != "ibcm0.8002" {
			a.run("ip tuntap add " + name + " mode tap")
		}
		a.awaitOutput(ipoibd("status --json "+name), reason)
		a.logs("waiting", name, reason)
	}
	if text := a.scrape(); strings.Count(text, "\nipoibd_carrier{") != 1 || strings.Count(text, "\nipoibd_waiting{") != 6 {
		t.Errorf("want the parent's carrier alone, and whether each waits:\n%s", text)
	}
	a.script("ip tuntap add ibcm1.8003 mode tap; ip tuntap add ibcm0.8004 mode tun")
	a.ping("-s 60000 " + b.v4)
	if out := a.run(ipoibd("status")); strings.Contains(out, ".8003") || strings.Contains(out, ".8004") || strings.Count(a.daemon.Output(), "ibcm0.vm") != 1 {
		t.Errorf("it has taken another's interface, or repeats itself:\n%s", out)
	}

	_ = holder.Stop(syscall.SIGTERM)
	b.addChild("ibcm0.8002", "", "10.2.0.2")
	a.ping("-s 60000 10.2.0.2")
	a.run("ip tuntap del ibcm0.vm mode tap")
	a.awaitNoInterface("ibcm0.vm")
}
