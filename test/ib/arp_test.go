//go:build ib

package ib

import (
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// hexAddress returns a link address as tshark writes it, less the flags.
func hexAddress(text string) string { return strings.ReplaceAll(strings.TrimSpace(text), ":", "")[2:] }

func (i *iface) kernelAddress() string {
	return hexAddress(i.run("cat /sys/class/net/%s/address", i.name))
}

// awaitFilter waits until the ARP filter has an address, or with none, until there is no filter.
func (g *guest) awaitFilter(addr netip.Addr) {
	g.t.Helper()
	await(g.t, func() error {
		rules := g.run("nft list ruleset")
		if !addr.IsValid() {
			return equal(rules, "")
		}
		return contains(rules, addr.String())
	})
}

// wantSenders checks that each ARP packet so far names an address of the interface that
// sent it, and that each of those addresses has answered.
func (c *capture) wantSenders(owners map[netip.Addr]string) {
	c.t.Helper()
	silent := maps.Clone(owners)
	for _, row := range c.fields("arp", "arp.opcode", "arp.src.proto_ipv4", "arp.src.hw") {
		const reply = "2"
		ip := netip.MustParseAddr(row[1])
		if from := hexAddress(row[2]); from != owners[ip] {
			c.t.Errorf("ARP operation %s for %v came from %s, and not from %s", row[0], ip, from, owners[ip])
		} else if row[0] == reply {
			delete(silent, ip)
		}
	}
	if len(silent) > 0 {
		c.t.Errorf("no reply for %v", silent)
	}
}

func TestARPBesideKernel(t *testing.T) {
	need.Tools(t, "nft", "setpriv")
	s := newSubnet(t)
	// On a, ib_ipoib comes after the daemon, whose one capability is CAP_NET_ADMIN.
	a := s.a.newIface("ibcm0", 1)
	da := &daemon{iface: a, process: a.start(
		"echo pid=$$; ulimit -l unlimited; exec setpriv --bounding-set -all,+net_admin %s run --config %s", lab.Binary, a.writeConfig("connected"))}
	da.process.Await(t, rig.Patience, "msg=ready")
	ka, kb := s.a.kernel(datapath.Datagram), s.b.kernel(datapath.Datagram)
	db := s.b.daemon("--keep")
	s.b.run("ip route replace 198.51.100.0/24 dev ibcm0") // as on a, where that route came first
	da.awaitCarrier()
	s.a.awaitFilter(ka.ip4)
	owners := map[netip.Addr]string{
		da.ip4: hexAddress(da.status().Address.String()), ka.ip4: ka.kernelAddress(),
		db.ip4: hexAddress(db.status().Address.String()), kb.ip4: kb.kernelAddress(),
	}

	cable := s.capture()
	da.reach(db.ip4, large)
	for range scaled(20, 4) {
		s.b.run("ip neigh flush all")
		s.a.run("ip neigh flush all && ping -n -M do -s 65492 -c 1 -W 10 %v", db.ip4)
	}
	// With these routes, some of the pings and answers leave by the interface that does not have their source address.
	s.a.run("ip route add %v dev ib0", kb.ip4)
	s.b.run("ip route add %v dev ib0", ka.ip4)
	for _, ping := range [][2]*iface{{da.iface, kb}, {db.iface, ka}} {
		s.onBoth("ip neigh flush all")
		ping[0].run("ping -n -I %v -c 1 -W 10 %v", ping[0].ip4, ping[1].ip4)
	}
	cable.wantSenders(owners)

	// NDP needs no filter.
	kb.reach(da.ip6, small)
	kb.reach(ka.ip6, small)
	for _, i := range []*iface{da.iface, ka} {
		entry := strings.Fields(s.b.run("ip neigh show %v dev ib0", i.ip6))
		lab.Check(t, equal(hexAddress(entry[2]), owners[i.ip4]))
	}

	if strings.Contains(da.process.Output(), "stays in multicast groups") {
		t.Error("with its one capability, the daemon cannot list the kernel's groups")
	}

	db.kill()
	s.b.awaitFilter(netip.Addr{})

	// The filter outlasts a reload that rebuilds the interface, and follows a bond and a move.
	a.writeConfig("datagram")
	da.reload()
	await(t, func() error { return equal(da.status().Mode, datapath.Datagram) })
	s.a.run("set -e; modprobe bonding max_bonds=0; ip link add bond0 type bond mode active-backup; " +
		"ip link set ib0 down; ip link set ib0 master bond0; ip addr add 203.0.113.1/24 dev bond0")
	s.a.awaitFilter(netip.MustParseAddr("203.0.113.1"))
	s.a.run("ip link del bond0 && ip netns add away && ip link set ibcm0 netns away")
	s.a.awaitFilter(netip.Addr{})
	s.a.run("ip addr replace %v/24 dev ib0 && ip -n away link set ibcm0 netns $$", ka.ip4)
	s.a.awaitFilter(ka.ip4)
	da.stop()
	s.a.awaitFilter(netip.Addr{})
}

func (i *iface) writeConfig(mode string) (path string) {
	return i.write("ipoibd.toml", fmt.Sprintf("[[interface]]\nname = %q\ndevice = \"hca0\"\naddr = [\"%v/24\", \"%v/64\"]\nmode = %q", i.name, i.ip4, i.ip6, mode))
}
