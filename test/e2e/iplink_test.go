package e2e

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// awaitStatus waits until the daemon's status is as what says.
func (n *node) awaitStatus(what string, holds func(datapath.Status) bool) {
	n.t.Helper()
	lab.Eventually(n.t, patience, func() error {
		if s := n.status(); !holds(s) {
			return fmt.Errorf("want %s: %+v", what, s)
		}
		return nil
	})
}

// logs waits until the daemon has logged a line with all of parts.
func (n *node) logs(parts ...string) {
	n.t.Helper()
	lab.Eventually(n.t, patience, func() error {
	lines:
		for line := range strings.Lines(n.daemon.Output()) {
			for _, part := range parts {
				if !strings.Contains(line, part) {
					continue lines
				}
			}
			return nil
		}
		return fmt.Errorf("no line of the log has %q", parts)
	})
}

// trickle is flows that are slow enough to leave the machine to other tests.
func trickle(from, to *node) *flows {
	f := startFlows(from, to, 2)
	for _, tx := range f.senders {
		conn, err := tx.(*net.TCPConn).SyscallConn()
		lab.Check(from.t, err)
		lab.Check(from.t, conn.Control(func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE, 32*units.MiB)
		}))
		lab.Check(from.t, err)
	}
	f.resume()
	return f
}

// goOn requires that running flows move on, by more than their sockets can have held.
func (f *flows) goOn() {
	f.t.Helper()
	f.awaitReceived(f.sent.Load() + units.MiB)
}

func TestIPLinkSetUnderTraffic(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	there, back := trickle(a, b), trickle(b, a)
	name := "ibcm0"
	set := func(args string) {
		t.Helper()
		b.run("ip link set " + name + " " + args)
	}
	works := func(size int) {
		t.Helper()
		there.goOn()
		back.goOn()
		lab.Eventually(t, patience, func() (err error) {
			for to, headers := range map[string]int{b.v4: 28, b.v6: 48} {
				if _, err = a.try(fmt.Sprintf("ping -n -c 1 -W 1 -M do -s %d %s", size-headers, to)); err != nil {
					break
				}
			}
			return err
		})
	}

	for _, mtu := range []int{9000, 1280, 65521, 65520} {
		set(fmt.Sprint("mtu ", mtu))
		b.logs("link changed", fmt.Sprint("mtu=", mtu))
		b.awaitStatus("the new MTU", func(s datapath.Status) bool { return s.MTU == mtu })
		carried := min(mtu, datapath.MaxMTU)
		works(carried)
		if here, far := b.peer(a).MTU, a.peer(b).MTU; here != carried || far != carried {
			t.Errorf("at MTU %d, the ends send up to %d and %d", mtu, here, far)
		}
	}
	b.logs("level=WARN", "mtu=65521", "most=65520")

	const mac = "02:00:00:00:00:42"
	set("address " + mac)
	b.logs("link changed", "mac="+mac)
	b.awaitStatus("the new MAC", func(s datapath.Status) bool { return s.MAC.String() == mac })
	works(datapath.MaxMTU)

	set("down")
	b.logs("link changed", "up=false")
	b.awaitStatus("no carrier", func(s datapath.Status) bool { return !s.Carrier })
	_, _ = a.try("ping -n -c 1 -W 0.1 " + b.v4) // it is there to be dropped
	b.awaitDrops("link_down", 1)
	set("name storage")
	name = "storage"
	set("up")
	b.logs("link changed", "name=storage")
	b.logs("link changed", "up=true")
	b.awaitStatus("the new name", func(s datapath.Status) bool { return s.Name == name && s.Carrier })
	works(datapath.MaxMTU)

	b.run("ip link add br0 up mtu 65520 type bridge")
	set("master br0")
	b.logs("link changed", "master=br0")
	b.moveAddresses(name, "br0")
	works(datapath.MaxMTU)
	set("nomaster")
	b.logs("link changed", `master=""`)
	b.moveAddresses("br0", name)
	works(datapath.MaxMTU)

	there.pause()
	b.run("ip link del " + name)
	b.logs("the interface was deleted")
	lab.Check(t, b.daemon.Wait())
	back.close()
}

// moveAddresses takes the node's addresses from one link to another, with no moment at which it lacks them.
func (n *node) moveAddresses(from, to string) {
	n.t.Helper()
	n.addAddresses(to)
	n.run(fmt.Sprintf("ip address del %s/24 dev %s", n.v4, from))
	n.run(fmt.Sprintf("ip address del %s/64 dev %s", n.v6, from))
}

func (n *node) addAddresses(link string) {
	n.t.Helper()
	n.run(fmt.Sprintf("ip address add %s/24 dev %s", n.v4, link))
	n.run(fmt.Sprintf("ip address add %s/64 dev %s nodad", n.v6, link))
}

func TestMTUAboveTheDatagramSize(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "--mode datagram", "--mode datagram")
	f := trickle(a, b)
	a.run("ip link set ibcm0 mtu 65520")
	a.logs("level=WARN", "mtu=65520", "most=4092")
	a.ping("-M dont -s 30000 " + b.v4)
	a.learnsMTU(b.v6, 4092)
	f.goOn()
	f.pause()
}

// container returns an empty host that is to have n's addresses.
func (n *node) container() *node {
	n.t.Helper()
	h, err := host.New()
	lab.Check(n.t, err)
	n.t.Cleanup(h.Close)
	return &node{Host: h, t: n.t, v4: n.v4, v6: n.v6}
}

// handOver moves a link to another host, and sets it up there. It returns the name of that namespace.
func (n *node) handOver(link string, to *node) string {
	n.t.Helper()
	ns := open(to, func() (*os.File, error) { return os.Open("/proc/thread-self/ns/net") })
	defer func() { _ = ns.Close() }()
	path := fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.Fd())
	n.run("ip link set " + link + " netns " + path)
	to.addAddresses(link)
	to.run("ip link set " + link + " up")
	name, err := os.Readlink(path)
	lab.Check(n.t, err)
	return name
}

func TestMoveToAnotherNamespace(t *testing.T) {
	t.Parallel()
	need.Tools(t, "setpriv")
	for name, root := range map[string]bool{"root": true, "CAP_NET_ADMIN alone": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nodes := jumbo.hosts(t, 2)
			a, b := nodes[0].start(""), nodes[1]
			if root {
				b.start("")
			} else {
				b.daemon = lab.Start(t, b.Host, "setpriv", "--bounding-set", "-all,+net_admin", "--inh-caps", "-all", lab.Binary, "run", "--device", "eth0")
				b.logs("msg=ready")
			}

			first, last := b.container(), b.container()
			from, link := b, "ibcm0"
			for step, to := range []*node{first, last, b, last} {
				if namespace := from.handOver(link, to); to == b {
					b.logs("link changed", `namespace=""`)
				} else {
					b.logs("link changed", "namespace="+namespace)
				}
				a.ping(b.v4)
				mtu, mac, renamed := 9000+step, fmt.Sprintf("02:00:00:00:00:1%d", step), fmt.Sprint("eth", step+1)
				to.run(fmt.Sprintf("ip link set %s down", link))
				to.run(fmt.Sprintf("ip link set %s name %s mtu %d address %s up", link, renamed, mtu, mac))
				b.awaitStatus("the link as it is there", func(s datapath.Status) bool {
					return s.Name == renamed && s.MTU == mtu && s.MAC.String() == mac && s.Carrier
				})
				to.run(fmt.Sprintf("ip address replace %s/64 dev %s nodad", b.v6, renamed))
				transfer(a, to, b.v4, units.MiB)
				transfer(to, a, a.v6, units.MiB)
				if step == 0 {
					setCable("down")(b)
					to.awaitOutput("ip link show "+renamed, "NO-CARRIER")
					setCable("up")(b)
					to.awaitOutput("ip link show "+renamed, "LOWER_UP")
				}
				from, link = to, renamed
			}
			if got := strings.Count(b.daemon.Output(), "CAP_SYS_ADMIN"); root && got != 0 || !root && got != 1 {
				t.Errorf("the log speaks of CAP_SYS_ADMIN %d times", got)
			}

			// The sockets of the transfers still hold the last namespace, so the end comes in a new one.
			end := b.container()
			b.logs("link changed", "namespace="+last.handOver(link, end))
			end.Close()
			b.logs("the interface was deleted")
			lab.Check(t, b.daemon.Wait())
		})
	}
}

func TestMoveWithNoCapability(t *testing.T) {
	t.Parallel()
	need.Tools(t, "setpriv")
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0].start(""), nodes[1]
	b.run("ip tuntap add ibcm0 mode tap user 0")
	b.daemon = lab.Start(t, b.Host, "setpriv", "--bounding-set", "-all", "--inh-caps", "-all", lab.Binary, "run", "--device", "eth0")
	b.logs("msg=ready")

	away := b.container()
	b.handOver("ibcm0", away)
	b.logs("level=WARN", "MTU", "CAP_NET_ADMIN")
	away.run("ip link set ibcm0 address 02:00:00:00:00:42")
	b.logs("link changed", "mac=02:00:00:00:00:42")
	a.ping(b.v4)

	away.run("ip link set ibcm0 mtu 9000")
	away.handOver("ibcm0", b)
	b.awaitStatus("the MTU that it was given there", func(s datapath.Status) bool { return s.MTU == 9000 && s.Carrier })
	a.ping("-M do -s 8972 " + b.v4)
}
