package arpfilter

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/test/lab"
)

func TestEachAnswersForItsOwn(t *testing.T) {
	h := newHost(t)
	ours, ib0 := h.ethernet("ibcm0", "192.0.2.1/24", "192.0.2.5/24"), h.ipoib("ib0", "192.0.2.2/24", "192.0.2.5/24")
	eth0 := h.ethernet("eth0", "198.51.100.3/24")
	h.run("ip link set lo up", "ip addr add 203.0.113.4/32 dev lo")
	const others = "192.0.2.5 198.51.100.3 203.0.113.4" // of both, of Ethernet and of lo
	unfiltered := func() {
		t.Helper()
		ours.expect("192.0.2.1 192.0.2.2 "+others, "")
		ib0.expect("192.0.2.1 192.0.2.2 "+others, "")
	}
	unfiltered()

	f, log := h.filter("ibcm0")
	if ib0.answers(neighbour, "192.0.2.1") || ib0.answers("0.0.0.0", "192.0.2.1") {
		t.Error("ib0 answers a request or a probe after Start has returned")
	}
	t.Log(h.run("nft flush ruleset", "nft list ruleset")) // as a firewall's reload does
	ours.expect("192.0.2.1 "+others, "192.0.2.2")
	ib0.expect("192.0.2.2 "+others, "192.0.2.1")
	eth0.expect("192.0.2.1 192.0.2.2 "+others, "")

	lab.Check(t, h.Sysctl("ipv4/ip_forward", "1"))
	for _, c := range []*cable{ours, ib0} {
		lab.Check(t, h.Sysctl("ipv4/conf/"+c.name+"/proxy_arp", "1"))
		lab.Check(t, h.Sysctl("ipv4/neigh/"+c.name+"/proxy_delay", "0"))
		c.expect("198.51.100.77", "")
	}

	f.Close()
	h.awaitTables(0)
	unfiltered()
	if log.Len() > 0 {
		t.Error(log)
	}
}

func TestFollowsTheHost(t *testing.T) {
	h := newHost(t)
	ours := h.ethernet("ibcm0", "192.0.2.1/24")
	h.filter("ibcm0")
	h.awaitTables(0)

	ib0 := h.ipoib("ib0")
	h.awaitTables(1)
	h.run("ip link set lo up", "ip addr add 203.0.113.4/32 dev lo")
	ib0.expect("203.0.113.4", "192.0.2.1")

	child := h.ipoib("ib0.8001", "192.0.2.2/24")
	ours.expect("192.0.2.1", "192.0.2.2")
	child.expect("192.0.2.2", "192.0.2.1")

	h.run("ip addr del 192.0.2.2/24 dev ib0.8001", "ip addr add 192.0.2.2/24 dev ibcm0")
	ours.expect("192.0.2.1 192.0.2.2", "")
	child.expect("203.0.113.4", "192.0.2.1 192.0.2.2")

	h.run("ip addr flush dev ibcm0", "ip addr add 192.0.2.3/24 dev ib0",
		"ip link add br0 up type bridge", "ip link set ibcm0 master br0", "ip addr add 192.0.2.6/24 dev br0",
		"ip link add vrrp link br0 up type macvlan", "ip addr add 192.0.2.7/24 dev vrrp")
	ib0.expect("192.0.2.3", "192.0.2.6 192.0.2.7")
	ours.expect("", "192.0.2.3")
	if !ours.answers(neighbour, "192.0.2.6") {
		t.Error("the bridge does not answer for its own address")
	}

	h.run("ip link set ibcm0 down", "ip link set ibcm0 name elsewhere")
	h.awaitTables(0)
	h.run("ip link set elsewhere name ibcm0")
	h.awaitTables(1)
	h.run("ip link del ib0", "ip link del ib0.8001")
	h.awaitTables(0)
}

func TestGuestsOfABridgeAreLeftAlone(t *testing.T) {
	h := newHost(t)
	ours, guest := h.ethernet("ibcm0"), h.ethernet("vnet0")
	h.ipoib("ib0", "192.0.2.2/24")
	h.run("ip link add br0 up type bridge", "ip link set ibcm0 master br0", "ip link set vnet0 master br0")
	h.filter("ibcm0")
	lab.Eventually(t, patience, func() error {
		if guest.answers(neighbour, "192.0.2.2") || ours.next(layers.ARPRequest) != neighbour {
			return fmt.Errorf("the guest's request for ib0 does not go to the fabric, and there alone")
		}
		return nil
	})
}

func TestRequestsNameTheirOwnLink(t *testing.T) {
	h := newHost(t)
	ours := h.ethernet("ibcm0", "198.51.100.1/24", "192.0.2.1/24")
	bare := h.ethernet("ibcm1")
	h.ipoib("ib0", "192.0.2.2/24")
	h.run("ip link set lo up", "ip addr add 203.0.113.4/32 dev lo", "ip route add 10.0.0.0/8 dev ibcm0", "ip route add 172.16.0.0/12 dev ibcm1")
	sender := func(c *cable, from, to string) string {
		h.run("ip neigh flush all")
		lab.Check(t, h.Do(func() error {
			conn, err := net.DialUDP("udp4", &net.UDPAddr{IP: net.ParseIP(from)}, &net.UDPAddr{IP: net.ParseIP(to), Port: 9})
			if err == nil {
				_, err = conn.Write(nil)
				_ = conn.Close()
			}
			return err
		}))
		return c.next(layers.ARPRequest)
	}
	if got := sender(ours, "192.0.2.2", "192.0.2.50"); got != "192.0.2.2" {
		t.Fatalf("without the filter, Linux asks as %q", got)
	}
	h.filter("ibcm0")
	h.filter("ibcm1")
	for _, c := range []struct {
		on             *cable
		from, to, want string
	}{
		{ours, "192.0.2.2", "192.0.2.51", "192.0.2.1"},
		{ours, "192.0.2.2", "10.0.0.1", "198.51.100.1"},
		{ours, "203.0.113.4", "192.0.2.52", "203.0.113.4"},
		{bare, "192.0.2.2", "172.16.0.1", "0.0.0.0"},
	} {
		if got := sender(c.on, c.from, c.to); got != c.want {
			t.Errorf("for a packet from %s to %s, %s asks as %q, want %s", c.from, c.to, c.on.name, got, c.want)
		}
	}
}

func TestThousandsOfAddresses(t *testing.T) {
	h := newHost(t)
	h.ethernet("ibcm0")
	ib0 := h.ipoib("ib0", "192.0.2.2/24")
	var batch strings.Builder
	for n := range 5000 {
		fmt.Fprintf(&batch, "addr add 10.%d.%d.1/%d dev ibcm0\n", n>>8, n&255, []int{24, 32}[min(n/500, 1)])
	}
	path := filepath.Join(t.TempDir(), "batch")
	lab.Check(t, os.WriteFile(path, []byte(batch.String()), 0o600))
	h.filter("ibcm0")
	h.run("ip -batch " + path)
	ib0.expect("192.0.2.2", "10.0.0.1 10.19.135.1")
}

func TestRefusalIsOneLineWithTheCure(t *testing.T) {
	h := newHost(t)
	lab.Check(t, h.Do(Check))
	h.awaitTables(0)

	h.ethernet("ibcm0", "192.0.2.1/24")
	h.ipoib("ib0")
	link, err := h.Netlink().LinkByName("ibcm0")
	lab.Check(t, err)
	h.run(fmt.Sprint("nft add table arp ipoibd-", link.Attrs().Index))
	f, log := h.filter("ibcm0")
	h.run("ip addr add 192.0.2.2/24 dev ib0", "sleep 0.2")
	f.Close()
	if text := log.String(); strings.Count(text, "\n") != 1 || !strings.Contains(text, unix.EEXIST.Error()) || !strings.Contains(text, "arp_ignore=1") {
		t.Errorf("the log:\n%s", text)
	}
}
