package e2e

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// A router whose next link has no offloads cuts what was coalesced, and a third host checks the outcome.
func TestSegmentsAreCoalescedAndForwarded(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ethtool")
	for _, c := range []struct {
		name, sender, router string
		coalesced            bool
	}{
		{"datagrams", "--mode datagram", "--mode datagram", true},
		{"plain segments on a connection", "--no-tcp-offload", "", true},
		{"without offloads", "--mode datagram", "--mode datagram --no-tcp-offload", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			nodes := jumbo.hosts(t, 3)
			a, router, far := nodes[0].start("--mtu 1500 "+c.sender), nodes[1].start("--mtu 1500 "+c.router), nodes[2]
			lab.Check(t, router.Sysctl("ipv4/ip_forward", "1"))
			router.run("ethtool -K eth0 tx off")
			far.run("ip addr add 203.0.113.3/32 dev eth0")
			far.run(fmt.Sprintf("ip route add %s via %s", a.v4, router.outer))
			router.run("ip route add 203.0.113.3 via " + far.outer)
			a.run("ip route add 203.0.113.3 via " + router.v4)
			transfer(a, far, "203.0.113.3", 4*units.MiB)
			transfer(a, router, router.v6, 4*units.MiB)
			if message, frame := router.meanMessage(), router.meanFrame(); message > 1500 || frame > 1514 != c.coalesced {
				t.Errorf("on average, packets of %d bytes became frames of %d", message, frame)
			}
			far.checksumsWereRight()
			router.checksumsWereRight()
		})
	}
}

// burst sends so many datagrams at once, and requires that all arrive intact and in order.
func burst(from, to *node, sender, receiver *net.UDPConn, dst netip.AddrPort, count, size int) {
	t := from.t
	t.Helper()
	raw, err := receiver.SyscallConn()
	lab.Check(t, err)
	lab.Check(t, raw.Control(func(fd uintptr) { // it holds the whole burst
		lab.Check(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64*units.MiB))
	}))
	want, got := make([]byte, size), make([]byte, size+1)
	_, _ = noise(1).Read(want)
	lab.Check(t, sender.SetDeadline(time.Now().Add(patience)))
	for n := range uint32(count) {
		binary.BigEndian.PutUint32(want, n)
		_, err := sender.WriteToUDPAddrPort(want, dst)
		lab.Check(t, err)
	}
	lab.Check(t, receiver.SetDeadline(time.Now().Add(patience)))
	for n := range uint32(count) {
		binary.BigEndian.PutUint32(want, n)
		if length, err := receiver.Read(got); err != nil || !bytes.Equal(got[:length], want) {
			t.Fatalf("in place of datagram %d came %d bytes of number %d (%v). The sender dropped %v, and the receiver %v",
				n, length, binary.BigEndian.Uint32(got), err, from.drops(), to.drops())
		}
	}
}

// drops returns the daemon's counts that are not 0.
func (n *node) drops() map[string]uint64 {
	drops := n.status().Drops
	maps.DeleteFunc(drops, func(_ string, count uint64) bool { return count == 0 })
	return drops
}

// slowDown limits the node's own Ethernet to 100 Mbit/s, behind a queue of 25 ms.
func (n *node) slowDown() {
	n.t.Helper()
	need.Tools(n.t, "tc")
	n.run("tc qdisc add dev eth0 root tbf rate 100mbit burst 16k limit 320k")
}

func TestBurstOfLargeMulticastArrivesWhole(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		underlay
		group string
		slow  bool
	}{
		{jumbo, "239.1.2.3:5001", false},
		{plain, "239.1.2.3:5001", false},
		{ipv6Only, "[ff15::123]:5001", false},
		{jumbo, "239.1.2.3:5001", true},
	} {
		t.Run(fmt.Sprintf("%s, slow %v", c.name, c.slow), func(t *testing.T) {
			t.Parallel()
			a, b := c.pair(t, "", "")
			a.ping(b.v4)
			if c.slow {
				a.slowDown()
			}
			group := netip.MustParseAddrPort(c.group)
			burst(a, b, a.member(group), b.member(group), group, 64, 64000)
		})
	}
}

// The TAP's own queue has room for 900 datagrams, and the Ethernet's has not. For more, the TAP has to push back.
func TestDatagramsWaitForASlowLink(t *testing.T) {
	t.Parallel()
	for _, count := range []int{900, 8000} {
		t.Run(strconv.Itoa(count), func(t *testing.T) {
			a, b := jumbo.pair(t, "--mode datagram", "--mode datagram")
			if count > 1000 && !a.pushesBack() {
				t.Skip("a TAP of this kernel cannot push back")
			}
			a.ping(b.v4)
			a.slowDown()
			receiver := b.sink()
			burst(a, b, a.sink(), receiver, receiver.LocalAddr().(*net.UDPAddr).AddrPort(), count, 1400)
		})
	}
}

// What waits for ARP on the Ethernet is charged to the engine's socket, as what waits for a slow link is.
func TestHostThatIsDownHoldsUpNoDatagrams(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1].start("--mode datagram")
	a.run("ip ntable change name arp_cache dev eth0 retrans 600000")
	a.start("--mode datagram --peer 192.0.2.8 --peer 192.0.2.9 --peer " + b.outer)
	a.ping(b.v4)
	group := netip.MustParseAddrPort("239.1.2.3:5001")
	burst(a, b, a.member(group), b.member(group), group, 16, 64000)
	a.ping(b.v4)
}
