package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// bridging returns n running hosts. The first bridged of them have their addresses
// on br0, whose MAC is not the TAP's.
func bridging(t *testing.T, n, bridged int, flags string) []*node {
	t.Helper()
	nodes := jumbo.hosts(t, n)
	for i, h := range nodes {
		if i >= bridged {
			h.start(flags)
			h.trustNeighbors("ibcm0")
			continue
		}
		lab.Check(t, h.Sysctl("ipv6/conf/default/accept_dad", "0"))
		h.daemon = lab.Daemon(t, h.Host, "--device eth0 --keep "+flags)
		h.runAll(fmt.Sprintf("ip link add br0 address 02:00:00:00:00:%02x type bridge", i+1), "ip link set ibcm0 master br0 up", "ip link set br0 up",
			"ip addr add "+h.v4+"/24 dev br0", "ip addr add "+h.v6+"/64 dev br0 nodad")
		h.trustNeighbors("br0")
	}
	return nodes
}

// runAll runs several ip commands in one process.
func (n *node) runAll(commands ...string) {
	n.t.Helper()
	script := filepath.Join(n.t.TempDir(), "batch")
	lab.Check(n.t, os.WriteFile(script, []byte(strings.ReplaceAll("\n"+strings.Join(commands, "\n"), "\nip ", "\n")+"\n"), 0o600))
	_, err := n.Run("ip", "-batch", script)
	lab.Check(n.t, err)
}

// trustNeighbors keeps the kernel from checking its entries for an hour, so that only the daemons can mend them.
func (n *node) trustNeighbors(dev string) {
	n.t.Helper()
	trust := " dev " + dev + " base_reachable 3600000 delay_probe 3600000"
	n.runAll("ip ntable change name arp_cache"+trust, "ip ntable change name ndisc_cache"+trust)
}

// lodger returns a namespace whose eth0 is one end of a veth in n, and the name of the other end.
// Its kind is "veth", for a port of br0, or "macvlan".
func (n *node) lodger(kind string, id int) (guest *node, port string) {
	t := n.t
	t.Helper()
	h, err := host.New()
	lab.Check(t, err)
	t.Cleanup(h.Close)
	guest = &node{Host: h, t: t, v4: fmt.Sprintf("198.51.100.%d", id), v6: fmt.Sprintf("2001:db8:1b::%d", id)}
	lab.Check(t, h.Sysctl("ipv6/conf/default/accept_dad", "0"))
	port = fmt.Sprintf("guest%d", id)
	if kind == "veth" {
		n.runAll(fmt.Sprintf("ip link add %s mtu 65520 type veth peer name eth0 mtu 65520 netns %d", port, guest.resider()), "ip link set "+port+" master br0 up")
	} else {
		n.run(fmt.Sprintf("ip link add %s link ibcm0 netns %d type macvlan mode bridge", port, guest.resider()))
		guest.run("ip link set " + port + " name eth0")
	}
	guest.runAll("ip link set eth0 up", "ip addr add "+guest.v4+"/24 dev eth0", "ip addr add "+guest.v6+"/64 dev eth0 nodad")
	guest.trustNeighbors("eth0")
	return guest, port
}

// resider returns a process in n, by which ip can name the namespace.
func (n *node) resider() int { return lab.Start(n.t, n.Host, "sleep", "600").Cmd.Process.Pid }

func (n *node) macOn(dev string) string {
	n.t.Helper()
	return strings.Fields(n.run("ip -brief link show " + dev))[2]
}

// reach pings both addresses of each of the others.
func (n *node) reach(others ...*node) {
	n.t.Helper()
	for _, o := range others {
		n.ping(o.v4)
		n.ping(o.v6)
	}
}

// guestsAre requires that status has each guest's addresses at the MAC of its eth0.
func (n *node) guestsAre(guests ...*node) {
	n.t.Helper()
	listed := fmt.Sprint(n.status().Guests)
	for _, g := range guests {
		contains(n.t, listed, "{"+g.v4+" "+g.macOn("eth0")+"}", "{"+g.v6+" "+g.macOn("eth0")+"}")
	}
}

func TestGuestsPassTCP(t *testing.T) {
	t.Parallel()
	for kind, bridged := range map[string]int{"veth": 1, "macvlan": 0} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			nodes := bridging(t, 2, bridged, "")
			a, b := nodes[0], nodes[1]
			c := startCapture(a, b)
			one, _ := a.lodger(kind, 11)
			two, _ := a.lodger(kind, 12)
			b.reach(one)
			two.reach(b)
			for _, g := range []*node{one, two, a} {
				for _, ends := range [][2]*node{{g, b}, {b, g}} {
					transfer(ends[0], ends[1], ends[1].v4, 128*units.KiB)
					transfer(ends[0], ends[1], ends[1].v6, 128*units.KiB)
				}
				contains(t, b.run("ip neigh show "+g.v4), a.mac())
				contains(t, b.run("ip neigh show "+g.v6), a.mac())
			}
			a.guestsAre(one, two)
			contains(t, fmt.Sprint(b.peer(a).IPs), one.v4, two.v6)
			c.stop()

			address := strings.ReplaceAll(a.status().Address.String(), ":", "")
			arps := c.decode(t, "arp && ip.src == "+a.outer, "arp.hw.type", "arp.hw.size", "arp.src.hw", "arp.src.proto_ipv4", "arp.dst.proto_ipv4")
			for _, r := range arps {
				if r["arp.hw.type"] != "32" || r["arp.hw.size"] != "20" || strings.ReplaceAll(r["arp.src.hw"], ":", "") != address || r["arp.src.proto_ipv4"] == r["arp.dst.proto_ipv4"] {
					t.Errorf("not RFC 4391's ARP from %s, or an announcement: %v", address, r)
				}
			}
			options := c.decode(t, "icmpv6.opt.type <= 2 && ip.src == "+a.outer, "icmpv6.opt.length", "icmpv6.checksum.status", "icmpv6.nd.na.flag.s", "icmpv6.nd.na.target_address")
			for _, r := range options {
				if r["icmpv6.opt.length"] != "3" || r["icmpv6.checksum.status"] != "1" || r["icmpv6.nd.na.target_address"] != "" && !r.isSet("icmpv6.nd.na.flag.s") {
					t.Errorf("not RFC 4391's NDP, or unsolicited: %v", r)
				}
			}
			contains(t, fmt.Sprint(arps, options), one.v4, two.v4, one.v6)
		})
	}
}

func TestGuestsResolveAndDefendAddresses(t *testing.T) {
	t.Parallel()
	need.Tools(t, "arping", "dnsmasq")
	nodes := bridging(t, 2, 1, "")
	a, b := nodes[0], nodes[1]
	g, _ := a.lodger("veth", 11)
	b.reach(g)

	// After the first, arping's requests are unicast.
	contains(t, b.run("arping -c 2 -I ibcm0 "+g.v4), "Received 2 response")
	for _, c := range []struct {
		prober, owner *node
		dev           string
	}{{g, b, "eth0"}, {b, g, "ibcm0"}} {
		out, _ := c.prober.try("arping -D -c 3 -I " + c.dev + " " + c.owner.v4)
		contains(t, out, "Unicast reply from "+c.owner.v4)
		lab.Check(t, c.prober.Sysctl("ipv6/conf/"+c.dev+"/accept_dad", "1"))
		c.prober.run("ip addr add " + c.owner.v6 + "/64 dev " + c.dev)
		c.prober.awaitOutput("ip addr show "+c.dev, "dadfailed")
		c.prober.run("ip addr del " + c.owner.v6 + "/64 dev " + c.dev)
	}

	b.run("ip addr add 2001:db8:5::1/64 dev ibcm0 nodad")
	lab.Start(t, b.Host, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--leasefile-ro", "--interface=ibcm0", "--dhcp-range=2001:db8:5::,ra-only")
	g.ping("2001:db8:5::1") // from an address that it has made itself
	linkLocal, _, _ := strings.Cut(strings.Fields(g.run("ip -6 -brief addr show eth0 scope link"))[2], "/")
	b.ping(linkLocal + "%ibcm0")
}

func TestGuestsOutlastARestart(t *testing.T) {
	t.Parallel()
	nodes := bridging(t, 2, 1, "")
	a, b := nodes[0], nodes[1]
	g, _ := a.lodger("veth", 11)
	quiet, _ := a.lodger("veth", 12)
	b.reach(g, quiet, a)
	in, out := startFlows(b, g, 2), startFlows(g, b, 2)
	for range 2 {
		for _, f := range []*flows{in, out} {
			f.resume()
			f.pause()
		}
		a.kill()
		a.daemon = lab.Daemon(t, a.Host, "--device eth0 --keep")
	}
	b.reach(a)
	// The packet that makes the daemon ask is not lost.
	b.run("ping -c 1 -W 20 " + quiet.v4)
	b.run("ping -c 1 -W 20 " + quiet.v6)
	in.close()
	out.close()

	// A new MAC leaves the guest's peers as they were.
	quiet.run("ip link set eth0 address 02:00:00:00:12:12")
	b.reach(quiet)
	a.guestsAre(quiet)
}

// A card gives a new QPN at each start. Here, another underlay address does as much.
func TestGuestsFollowAPeerToItsNewAddress(t *testing.T) {
	t.Parallel()
	nodes := bridging(t, 2, 1, "")
	a, b := nodes[0], nodes[1]
	g, _ := a.lodger("veth", 11)
	routed, _ := a.lodger("veth", 12)
	far := &node{v4: "203.0.113.1", v6: "2001:db8:f::1"}
	b.runAll("ip addr add "+far.v4+" dev lo", "ip addr add "+far.v6+" dev lo")
	lab.Check(t, b.Sysctl("ipv4/conf/all/arp_ignore", "1"))
	routed.runAll("ip route add default via "+b.v4, "ip route add default via "+b.v6)
	g.reach(b)
	routed.reach(far)
	a.reach(b)

	b.kill()
	b.runAll("ip addr flush eth0", "ip addr add 192.0.2.99/24 dev eth0")
	b.start("")
	g.reach(b)
	routed.reach(far)
	a.reach(b)
}

func TestGuestMoves(t *testing.T) {
	t.Parallel()
	need.Tools(t, "arping")
	for _, how := range []string{"announced", "RARP", "silent"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			nodes := bridging(t, 3, 2, "")
			from, to, third := nodes[0], nodes[1], nodes[2]
			g, port := from.lodger("veth", 11)
			left, _ := from.lodger("veth", 12)
			joined, _ := to.lodger("veth", 13)
			all := []*node{third, left, joined, from, to}
			g.reach(all...)

			// As in a migration, the guest notices nothing, and keeps its neighbours.
			lab.Check(t, g.Sysctl("ipv4/conf/eth0/arp_evict_nocarrier", "0"))
			lab.Check(t, g.Sysctl("ipv6/conf/eth0/ndisc_evict_nocarrier", "0"))
			from.run(fmt.Sprintf("ip link set %s netns %d", port, to.resider()))
			to.run("ip link set " + port + " master br0 up")
			to.awaitOutput("bridge link show dev "+port, "forwarding")
			moved := time.Now()
			switch how {
			case "announced":
				g.run("arping -U -c 1 -I eth0 " + g.v4)
				third.awaitOutput("ip neigh show "+g.v4, to.mac())
			case "RARP":
				g.sendFrame("ff:ff:ff:ff:ff:ff", 0x8035)
				to.daemon.Await(t, patience, "RARP")
			}
			if how == "silent" { // peers find a guest that sends nothing
				for _, n := range all {
					n.reach(g)
				}
			}
			g.reach(all...)
			t.Logf("all five stations were reached, over IPv4 and IPv6, %v after the move", time.Since(moved).Round(time.Millisecond))
			to.guestsAre(g)
			if listed := fmt.Sprint(from.status().Guests); strings.Contains(listed, g.v4+" ") {
				t.Errorf("the old host still has %s", listed)
			}
		})
	}
}

// sendFrame sends a frame with a body of zeros from eth0.
func (n *node) sendFrame(to string, etherType uint16) {
	n.t.Helper()
	dst, err := net.ParseMAC(to)
	lab.Check(n.t, err)
	lab.Check(n.t, n.Do(func() error {
		link, err := net.InterfaceByName("eth0")
		if err != nil {
			return err
		}
		fd, err := syscall.Socket(syscall.AF_PACKET, syscall.SOCK_RAW|syscall.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer func() { _ = syscall.Close(fd) }()
		frame := append(append(dst, link.HardwareAddr...), byte(etherType>>8), byte(etherType))
		return os.NewSyscallError("sendto", syscall.Sendto(fd, append(frame, make([]byte, 46)...), 0, &syscall.SockaddrLinklayer{Ifindex: link.Index}))
	}))
}

func TestRoutersBehindAHost(t *testing.T) {
	t.Parallel()
	nodes := bridging(t, 2, 1, "")
	a, b := nodes[0], nodes[1]
	g, _ := a.lodger("veth", 11)
	for i, router := range []*node{g, a} {
		h, err := host.New()
		lab.Check(t, err)
		t.Cleanup(h.Close)
		v4, v6 := fmt.Sprintf("10.0.%d.", i), fmt.Sprintf("2001:db8:f%d::", i)
		far := &node{Host: h, t: t, v4: v4 + "2", v6: v6 + "2"}
		router.runAll(fmt.Sprintf("ip link add far up type veth peer name eth0 netns %d", far.resider()), "ip addr add "+v4+"1/24 dev far", "ip addr add "+v6+"1/64 dev far nodad")
		lab.Check(t, router.Sysctl("ipv4/ip_forward", "1"))
		lab.Check(t, router.Sysctl("ipv6/conf/all/forwarding", "1"))
		far.runAll("ip link set eth0 up", "ip addr add "+far.v4+"/24 dev eth0", "ip addr add "+far.v6+"/64 dev eth0 nodad",
			"ip route add default via "+v4+"1", "ip route add default via "+v6+"1")
		b.runAll("ip route add "+v4+"0/24 via "+router.v4, "ip route add "+v6+"/64 via "+router.v6)
		b.reach(far)
		transfer(b, far, far.v4, units.MiB)
		transfer(far, b, b.v6, units.MiB)
		if listed := fmt.Sprint(a.status().Guests); strings.Contains(listed, far.v4) || strings.Contains(listed, far.v6) {
			t.Errorf("forwarded addresses are among the guests: %s", listed)
		}
	}
}

func TestGuestsAndMTUs(t *testing.T) {
	t.Parallel()
	t.Run("too-big goes to the guest", func(t *testing.T) {
		t.Parallel()
		nodes := bridging(t, 2, 1, "--mode datagram --mtu 9000")
		g, _ := nodes[0].lodger("veth", 11)
		g.reach(nodes[1])
		for _, to := range []string{nodes[1].v4, nodes[1].v6} {
			g.awaitOutput("ping -n -c 1 -W 0.2 -M do -s 8000 "+to, "4092")
		}
	})
	for _, mode := range []string{"connected", "datagram"} {
		t.Run("guests at 1500, "+mode, func(t *testing.T) {
			t.Parallel()
			nodes := bridging(t, 2, 1, "--mode "+mode)
			a, b := nodes[0], nodes[1]
			g, port := a.lodger("veth", 11)
			g.run("ip link set eth0 mtu 1500")
			a.run("ip link set " + port + " mtu 1500")
			transfer(b, g, g.v4, units.MiB) // which the MSS alone sees to
			a.run("ip link set ibcm0 mtu 1500")
			for _, to := range []string{g.v4, g.v6} {
				b.ping("-W 0.2 -s 3000 " + to)
			}
		})
	}
}

func TestWhatIPoIBCannotCarryIsExplainedOnce(t *testing.T) {
	t.Parallel()
	a := bridging(t, 1, 1, "")[0]
	g, port := a.lodger("veth", 11)
	a.awaitOutput("bridge link show dev "+port, "forwarding")
	kinds := map[string]uint16{"vlan": 0x8100, "lldp": 0x88cc, "stp": 46, "0x8863": 0x8863}
	for range 3 {
		for _, etherType := range kinds {
			g.sendFrame("ff:ff:ff:ff:ff:ff", etherType)
		}
	}
	a.awaitDrops("unsupported_protocol", 12)
	a.stop()
	for kind := range kinds {
		if n := strings.Count(a.daemon.Output(), "kind="+kind); n != 1 {
			t.Errorf("%s is explained %d times", kind, n)
		}
	}
}

func TestTwoHostsOnOneEthernetMakeNoStorm(t *testing.T) {
	t.Parallel()
	nodes := bridging(t, 3, 2, "")
	a, b, third := nodes[0], nodes[1], nodes[2]
	a.runAll(fmt.Sprintf("ip link add cable type veth peer name cable netns %d", b.resider()), "ip link set cable master br0 up")
	b.run("ip link set cable master br0 up")
	third.pingFails("-b 198.51.100.255")
	a.awaitDrops("loop", 1)
	a.daemon.Await(t, patience, "same Ethernet")
	if frames := numbers(t, `"tx":\{"bytes":\d+,"packets":(\d+)`, a.run("ip -json -stats link show cable"))[0]; frames > 1000 {
		t.Errorf("25 broadcasts became %d frames", frames)
	}
}

func TestGuestsWindowsCountTowardTheSRQ(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ss")
	nodes := bridging(t, 2, 1, "--srq-policy windows --srq-memory 512MiB")
	a, b := nodes[0], nodes[1]
	g, _ := a.lodger("veth", 11)
	b.reach(g)
	f := startFlows(b, g, senders)
	burstIsCovered(f, b, a, "a guest's flows")
	f.close()
}
