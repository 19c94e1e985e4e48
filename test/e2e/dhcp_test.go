package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const (
	dhcpDiscover = iota + 1
	dhcpOffer
	dhcpRequest
	dhcpDecline
	dhcpAck
	dhcpNak
	dhcpRelease
	dhcpInform
)

const (
	dhcpSubnet = "198.51.100"
	dhcpRange  = "--dhcp-range=198.51.100.100,198.51.100.199 "
)

// dhcpHosts returns a host with addresses, for a server, and one without.
func dhcpHosts(t *testing.T, u underlay) (server, client *node) {
	t.Helper()
	nodes := u.hosts(t, 2)
	return nodes[0].start(""), nodes[1].startBare()
}

func TestDHCPForGuests(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"bridge", "macvlan"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			nodes := plain.hosts(t, 3)
			server, home, away := nodes[0].start(""), nodes[1].startBare(), nodes[2].startBare()
			c := startCapture(server, home)
			const reserved = "02:00:5e:00:53:01"
			server.dnsmasq(dhcpRange + "--dhcp-range=2001:db8:1b::100,2001:db8:1b::1ff -O option:T1,3 --dhcp-host=id:" + guestIdentifier(reserved) + ",198.51.100.50")
			guestOf := func(n *node, port, mac string) *node {
				if kind == "macvlan" {
					return n.dhcpNeighbor(kind, "ibcm0", mac)
				}
				if _, err := n.try("ip link show br0"); err != nil {
					n.run("ip link add br0 up type bridge")
					n.run("ip link set ibcm0 master br0")
				}
				g := n.dhcpNeighbor("veth", port, mac)
				n.run("ip link set " + port + " master br0")
				return g
			}

			const roaming = "02:00:5e:00:53:02"
			one, two := guestOf(home, "one", reserved), guestOf(home, "two", roaming)
			isc, busybox := one.dhclient("", "eth0"), two.udhcpc("eth0", "")
			for _, g := range []*node{one, two} {
				g.awaitLease("eth0", "fe80:")
				g.dhclient("", "-6 eth0")
			}
			for _, g := range []*node{one, two} {
				g.v4, g.v6 = g.awaitLease("eth0", dhcpSubnet), g.awaitLease("eth0", "2001:db8:1b::1")
				for _, ends := range [][2]*node{{g, server}, {server, g}} {
					transfer(ends[0], ends[1], ends[1].v4, 64*units.KiB)
					transfer(ends[0], ends[1], ends[1].v6, 64*units.KiB)
				}
			}
			if one.v4 != "198.51.100.50" || one.v4 == two.v4 || one.v6 == two.v6 {
				t.Errorf("the guests have %s and %s, and %s and %s", one.v4, one.v6, two.v4, two.v6)
			}
			isc.Await(t, patience, "event RENEW "+one.v4)
			lab.Check(t, busybox.Cmd.Process.Signal(syscall.SIGUSR1))
			busybox.Await(t, patience, "event renew "+two.v4)

			// The lease follows the MAC, to another host and another program.
			two.run("ip link del eth0")
			moved := guestOf(away, "two", roaming)
			moved.dhclient("", "eth0")
			if got := moved.awaitLease("eth0", dhcpSubnet); got != two.v4 {
				t.Errorf("the guest had %s, and has %s after its move", two.v4, got)
			}
			c.stop()
			requireIPoIBForm(t, c, dhcpDiscover, dhcpOffer, dhcpRequest, dhcpAck)
		})
	}
}

// renewAndRebind waits until dhclient has extended its lease by unicast, and then,
// since a filter stops that, by broadcast.
func (n *node) renewAndRebind(dhclient *lab.Process) {
	n.t.Helper()
	need.Tools(n.t, "nft")
	extended := func(to string) {
		pattern := regexp.MustCompile(" to " + to + ` port 67\nDHCPACK .*\nevent RE`)
		lab.Eventually(n.t, patience, func() error {
			if !pattern.MatchString(dhclient.Output()) {
				return fmt.Errorf("dhclient has written nothing like %s", pattern)
			}
			return nil
		})
	}
	extended(`(198|203)\.\S+`)
	n.run("nft add table ip dhcp")
	n.run("nft add chain ip dhcp out { type filter hook output priority 0 ; }")
	n.run("nft add rule ip dhcp out udp dport 67 ip daddr != 255.255.255.255 drop")
	extended("255.255.255.255")
	n.run("nft delete table ip dhcp")
}

func TestDHCPServers(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		serve    dhcpServer
		released string
	}{
		"dnsmasq": {serveByDnsmasq, "DHCPRELEASE(ibcm0) 198.51.100.1"},
		"ISC":     {serveByISC, "via ibcm0 (found)"},
		"Kea":     {serveByKea, "was released properly"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, client := dhcpHosts(t, jumbo)
			log := c.serve(server, "ibcm0", dhcpSubnet)
			leases := dhcpFile(t, "")
			p := client.dhclientWith(leases, "", "ibcm0")
			client.renewAndRebind(p)
			_ = p.Stop(syscall.SIGKILL) // the error names the signal
			client.dhclientWith(leases, "", "-r ibcm0")
			log.Await(t, patience, c.released)
		})
	}
}

func TestDHCPDeclineNakAndInform(t *testing.T) {
	t.Parallel()
	server, client := dhcpHosts(t, jumbo)
	c := startCapture(server, client)
	reserve := "--dhcp-authoritative --dhcp-host=id:" + client.hostIdentifier()
	log := server.dnsmasq(dhcpRange + reserve + ",198.51.100.50")
	server.run("ip addr add 198.51.100.50/24 dev ibcm0")
	p := client.udhcpc("ibcm0", "-a500")
	log.Await(t, patience, "DHCPDECLINE(ibcm0) 198.51.100.50")
	client.awaitLease("ibcm0", "198.51.100.1")

	lab.Check(t, log.Stop(syscall.SIGTERM))
	log = server.dnsmasq(dhcpRange + reserve + ",198.51.100.60")
	lab.Check(t, p.Cmd.Process.Signal(syscall.SIGUSR1))
	p.Await(t, patience, "event nak")
	p.Await(t, patience, "event bound 198.51.100.60")
	client.inform("198.51.100.60", server)
	lab.Check(t, p.Cmd.Process.Signal(syscall.SIGUSR2))
	log.Await(t, patience, "DHCPRELEASE(ibcm0) 198.51.100.60")
	c.stop()
	requireIPoIBForm(t, c, dhcpDiscover, dhcpOffer, dhcpRequest, dhcpDecline, dhcpAck, dhcpNak, dhcpRelease, dhcpInform)
}

// inform asks a server for settings from the address ip, and requires an answer in Ethernet form.
func (n *node) inform(ip string, server *node) {
	n.t.Helper()
	mac, err := net.ParseMAC(n.mac())
	lab.Check(n.t, err)
	request, reply := make([]byte, 300), make([]byte, 1500)
	copy(request, []byte{1, 1, 6, 0, 'x', 'i', 'd', '!'})
	copy(request[12:], net.ParseIP(ip).To4())
	copy(request[28:], mac)
	copy(request[236:], []byte{99, 130, 83, 99, 53, 1, dhcpInform, 255})
	conn := open(n, func() (*net.UDPConn, error) {
		return net.DialUDP("udp4", &net.UDPAddr{IP: net.ParseIP(ip), Port: 68}, &net.UDPAddr{IP: net.ParseIP(server.v4), Port: 67})
	})
	lab.Check(n.t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = conn.Write(request)
	lab.Check(n.t, err)
	size, err := conn.Read(reply)
	lab.Check(n.t, errors.Join(err, conn.Close())) // a client may want the port
	if !bytes.Equal(reply[1:16], request[1:16]) || !bytes.Equal(reply[28:44], request[28:44]) {
		n.t.Errorf("the answer to %x is %x", request, reply[:size])
	}
}

// Whatever a client makes of the TAP's MAC, it gets the address that is reserved for
// the host, under another MAC too. One with an identifier of its own gets that one's.
func TestDHCPIdentifiers(t *testing.T) {
	t.Parallel()
	const derived, configured = "198.51.100.50", "198.51.100.51"
	for name, c := range map[string]struct {
		start func(*node) *lab.Process
		want  string
	}{
		"dhclient":            {func(n *node) *lab.Process { return n.dhclient("", "ibcm0") }, derived},
		"dhclient with DUID":  {func(n *node) *lab.Process { return n.dhclient("", "-i ibcm0") }, derived},
		"udhcpc":              {func(n *node) *lab.Process { return n.udhcpc("ibcm0", "") }, derived},
		"dhcpcd":              {func(n *node) *lab.Process { return n.dhcpcd("ibcm0") }, derived},
		"networkd":            {func(n *node) *lab.Process { return n.networkd("ibcm0") }, derived},
		"dhclient configured": {func(n *node) *lab.Process { return n.dhclient("send dhcp-client-identifier 0:6e:6f:64:65;", "ibcm0") }, configured},
		"udhcpc configured":   {func(n *node) *lab.Process { return n.udhcpc("ibcm0", "-x 61:006e6f6465") }, configured},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, client := dhcpHosts(t, jumbo)
			server.dnsmasq(dhcpRange + "--dhcp-host=id:00:6e:6f:64:65," + configured + " --dhcp-host=id:" + client.hostIdentifier() + "," + derived)
			for _, mac := range []string{client.mac(), "02:00:5e:00:53:07"} {
				client.run("ip link set ibcm0 address " + mac)
				client.run("ip -4 addr flush dev ibcm0")
				lab.Eventually(t, patience, func() error {
					if got := client.status().MAC.String(); got != mac {
						return fmt.Errorf("the daemon knows the MAC %s", got)
					}
					return nil
				})
				p := c.start(client)
				if got := client.awaitLease("ibcm0", dhcpSubnet); got != c.want {
					t.Errorf("with the MAC %s it has %s, want %s", mac, got, c.want)
				}
				_ = p.Stop(syscall.SIGKILL) // the error names the signal
			}
		})
	}
}

// A datagram holds 1020 bytes here, and dhclient cannot read fragments.
func TestDHCPLongMessages(t *testing.T) {
	t.Parallel()
	server, client := dhcpHosts(t, plain)
	long := strings.Repeat("x", 200)
	config := dhcpFile(t, fmt.Sprintf(`ping-check false; subnet 198.51.100.0 netmask 255.255.255.0 { range 198.51.100.100;
		option root-path %q; option merit-dump %[1]q; option extensions-path %[1]q; option nis-domain %[1]q; option nisplus-domain %[1]q; }`, long))
	server.dhcpProgram("dhcpd -d --no-pid -cf %s -lf %s ibcm0", config, dhcpFile(t, "")).Await(t, patience, "Server starting service")
	c := startCapture(server, client)
	p := client.dhclient(fmt.Sprintf(`send dhcp-max-message-size 1500; request root-path, merit-dump, extensions-path, nis-domain, nisplus-domain;
		require root-path, merit-dump, extensions-path, nis-domain, nisplus-domain;
		send user-class %q; send vendor-class-identifier %[1]q; send nis-domain %[1]q; send merit-dump %[1]q;`, long), "ibcm0")
	p.Await(t, patience, "event BOUND 198.51.100.100 "+long)
	c.stop()
	senders := map[string]bool{}
	for _, r := range c.decode(t, "ip.flags.mf == 1", "ip.src") {
		senders[r["ip.src"]] = true
	}
	if !senders["0.0.0.0"] || !senders[server.v4] {
		t.Errorf("requests and replies should both be in fragments, which came from %v", senders)
	}
}

func TestDHCPRelays(t *testing.T) {
	t.Parallel()
	const ethernet = "203.0.113"
	for name, relay := range map[string]func(n *node, down, local, up, server string){
		"ISC": func(n *node, down, _, up, server string) {
			n.dhcpProgram("dhcrelay -4 -d -a --no-pid -id %s -iu %s %s", down, up, server).Await(n.t, patience, "Socket/fallback")
		},
		"dnsmasq": func(n *node, _, local, _, server string) { n.dnsmasq("--dhcp-relay=" + local + "," + server) },
	} {
		// A router joins the link to an Ethernet, which has one more host.
		network := func(t *testing.T) (router, onLink, onEthernet *node) {
			router, onLink = dhcpHosts(t, jumbo)
			onEthernet = router.dhcpNeighbor("veth", "lan", "02:00:5e:00:53:03")
			router.run("ip addr add 203.0.113.1/24 dev lan")
			lab.Check(t, router.Sysctl("ipv4/ip_forward", "1"))
			// A veth leaves checksums undone, which ISC's programs take for damage.
			need.Tools(t, "ethtool")
			router.run("ethtool -K lan tx off")
			onEthernet.run("ethtool -K eth0 tx off")
			return router, onLink, onEthernet
		}
		// Renewals are routed to the server, and all else is relayed.
		lease := func(client *node, dev, subnet string) (ip string) {
			p := client.dhclient("", dev)
			ip = client.awaitLease(dev, subnet)
			client.renewAndRebind(p)
			return ip
		}
		t.Run(name+" for IPoIB clients", func(t *testing.T) {
			t.Parallel()
			router, client, server := network(t)
			server.run("ip addr add 203.0.113.2/24 dev eth0")
			server.run("ip route add default via 203.0.113.1")
			log := serveByDnsmasq(server, "eth0", dhcpSubnet)
			relay(router, "ibcm0", router.v4, "lan", "203.0.113.2")
			ip := lease(client, "ibcm0", dhcpSubnet)
			contains(t, log.Output(), "DHCPACK(eth0) "+ip+" ff:00:00:ff:ff")
		})
		t.Run(name+" for Ethernet clients", func(t *testing.T) {
			t.Parallel()
			router, server, client := network(t)
			server.run("ip addr add 198.51.100.2/24 dev ibcm0")
			server.run("ip route add default via " + router.v4)
			log := serveByDnsmasq(server, "ibcm0", ethernet)
			relay(router, "lan", "203.0.113.1", "ibcm0", server.v4)
			ip := lease(client, "eth0", ethernet)
			if out := log.Output(); strings.Count(out, "DHCPACK") != strings.Count(out, "DHCPACK(ibcm0) "+ip+" 02:00:5e:00:53:03") {
				t.Errorf("the server should know the client by its MAC alone:\n%s", out)
			}
		})
	}
}
