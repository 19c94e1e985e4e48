package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const udpOffload, tunnelOffload = "tx-udp-segmentation", "tx-udp_tnl-segmentation"

// offers reports whether ibcm0 has an offload, which an old kernel may not allow.
func (n *node) offers(feature string) bool {
	need.Tools(n.t, "ethtool")
	return strings.Contains(n.run("ethtool -k ibcm0"), feature+": on")
}

// vxlan joins two addresses by the tunnel of that number, and returns to's addresses in it. That end is
// made first, since Linux counts a datagram without a checksum as wrong until there is a tunnel to take it.
func vxlan(id int, from, to *node, fromAddr, toAddr, options string) (v4, v6 string) {
	end := func(n *node, host int, remote string) (v4, v6 string) {
		v4, v6 = fmt.Sprintf("198.18.%d.%d", id, host), fmt.Sprintf("2001:db8:f:%d::%d", id, host)
		n.run(fmt.Sprintf("ip link add vx%d up mtu 1400 type vxlan id %[1]d dstport %d nolearning remote %s %s", id, 5000+id, remote, options))
		n.run(fmt.Sprintf("ip addr add %s/24 dev vx%d", v4, id))
		n.run(fmt.Sprintf("ip addr add %s/64 dev vx%d nodad", v6, id))
		return v4, v6
	}
	v4, v6 = end(to, 2, fromAddr)
	end(from, 1, toAddr)
	return v4, v6
}

// sendSegmented makes one send of length bytes, and requires that the receiver gets them in datagrams of that size.
func sendSegmented(t *testing.T, sender, receiver *net.UDPConn, dst netip.AddrPort, size, length int) {
	t.Helper()
	raw, err := sender.SyscallConn()
	lab.Check(t, err)
	lab.Check(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, size) }))
	lab.Check(t, err)
	lab.Check(t, receiver.SetReadBuffer(units.MiB))
	data, got := make([]byte, length), make([]byte, 1<<16)
	_, _ = noise(1).Read(data)
	_, err = sender.WriteToUDPAddrPort(data, dst)
	lab.Check(t, err)
	lab.Check(t, receiver.SetDeadline(time.Now().Add(patience)))
	for want := range slices.Chunk(data, size) {
		n, err := receiver.Read(got)
		if err != nil || !bytes.Equal(got[:n], want) {
			t.Fatalf("%d bytes to %v in datagrams of %d: one has %d other bytes (%v)", length, dst, size, n, err)
		}
	}
}

// transferSegmented is sendSegmented to addr, which is to's.
func transferSegmented(from, to *node, addr string, size, length int) {
	from.t.Helper()
	sender := open(from, func() (*net.UDPConn, error) { return net.ListenUDP("udp", nil) })
	receiver := open(to, func() (*net.UDPConn, error) { return net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(addr)}) })
	sendSegmented(from.t, sender, receiver, netip.MustParseAddrPort(receiver.LocalAddr().String()), size, length)
}

// crossAllTunnels sends TCP and segmented UDP of both families through VXLAN of both, with its checksums and without.
// It requires that the UDP sends come to b's TAP in fewer frames than they have datagrams, or that none does.
func crossAllTunnels(a, b *node, whole bool) {
	for id, c := range []struct{ from, to, options string }{
		{a.v4, b.v4, "udpcsum"}, {a.v4, b.v4, "noudpcsum"}, {a.v6, b.v6, ""}, {a.v6, b.v6, "udp6zerocsumtx udp6zerocsumrx"},
	} {
		v4, v6 := vxlan(id+1, a, b, c.from, c.to, c.options)
		for _, addr := range []string{v4, v6} {
			transfer(a, b, addr, units.MiB)
			lab.Eventually(a.t, patience, func() error { // the daemon may have yet to hear of the tunnel
				if arrivesWhole(a, b, addr) != whole {
					return fmt.Errorf("a send to %s through %+v should come whole: %v", addr, c, whole)
				}
				return nil
			})
		}
	}
	b.checksumsWereRight()
}

func arrivesWhole(a, b *node, addr string) bool {
	const size, count = 1000, 50
	before := b.linkCounters().RxPackets
	transferSegmented(a, b, addr, size, count*size-1)
	return b.linkCounters().RxPackets-before < count
}

func TestUDPAndTunnelOffloadsNeedBothEnds(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, sender, receiver string
		agreed                 bool
	}{
		{"agreed", "", "", true},
		{"refused by the receiver", "", "--no-tcp-offload", false},
		{"off at the sender", "--no-tcp-offload", "", false},
		{"to a host in datagram mode", "", "--mode datagram", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			a, b := jumbo.pair(t, "--queues 1 "+c.sender, "--queues 1 "+c.receiver)
			if c.sender != "" && (a.offers(udpOffload) || a.offers(tunnelOffload)) {
				t.Error("offloads are still on")
			}
			for _, addr := range []string{b.v4, b.v6} {
				transfer(a, b, addr, units.MiB) // so that there is a connection
				if whole := arrivesWhole(a, b, addr); whole != (c.agreed && a.offers(udpOffload)) {
					t.Errorf("UDP to %s came whole: %v", addr, whole)
				}
			}
			transferSegmented(a, b, b.v4, 1, 64)
			transferSegmented(a, b, b.v4, 4000, 65507) // the most that UDP holds
			crossAllTunnels(a, b, c.agreed && a.offers(tunnelOffload))
		})
	}
}

func TestSegmentedSendsToAGroup(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func([]*node){
		"by multicast": func(nodes []*node) { nodes[0].start(""); nodes[1].start("") },
		"by copies":    startWithPeers,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nodes := plain.hosts(t, 2)
			start(nodes)
			for _, group := range []netip.AddrPort{netip.MustParseAddrPort("239.1.2.3:5002"), netip.MustParseAddrPort("[ff15::123]:5003")} {
				sender, receiver := nodes[0].member(group), nodes[1].member(group)
				for _, size := range []int{900, 1200, 9000} { // a datagram holds 1020
					sendSegmented(t, sender, receiver, group, size, 40000)
				}
			}
		})
	}
}

// The router has a tunnel on the same port, but is no end of this one.
func TestTunnelThatIsForwardedIsSegmented(t *testing.T) {
	t.Parallel()
	a, router, far := behindARouter(t)
	router.run("ip link add own up type vxlan id 9 dstport 5001")
	v4, v6 := vxlan(1, a, far, a.v4, behindRouter, "udpcsum")
	transfer(a, far, v4, units.MiB)
	transferSegmented(a, far, v6, 1000, 50000)
	if mean := router.meanFrame(); mean > 1514 {
		t.Errorf("frames reached the router with %d bytes on average", mean)
	}
	transferSegmented(a, far, behindRouter, 1000, 50000)
	far.checksumsWereRight()
}

// relayTunnel has a program on n take the datagrams at a port, and send them on to the next, where a kernel's tunnel can check
// what they hold. It returns the size of the largest so far.
func relayTunnel(n *node, addr string, port int) (largest *atomic.Int64) {
	socket := open(n, func() (*net.UDPConn, error) {
		return net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(addr), Port: port})
	})
	lab.Check(n.t, socket.SetReadBuffer(4*units.MiB))
	largest = new(atomic.Int64)
	go func() {
		buffer := make([]byte, 1<<16)
		for {
			size, err := socket.Read(buffer)
			if err != nil {
				return
			}
			largest.Store(max(largest.Load(), int64(size)))
			_, _ = socket.WriteToUDP(buffer[:size], &net.UDPAddr{IP: net.ParseIP(addr), Port: port + 1}) // TCP makes up for a loss
		}
	}()
	return largest
}

func TestTunnelThatEndsInAProgram(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	for n, ends := range [][2]string{{a.v4, b.v4}, {a.v6, b.v6}} {
		id := 2*n + 1
		v4, _ := vxlan(id, a, b, ends[0], ends[1], "")
		transfer(a, b, v4, units.MiB)

		// A program takes the kernel's place, and the kernel's end moves to the next port.
		mac := strings.Fields(b.run(fmt.Sprint("ip -brief link show vx", id)))[2]
		b.run(fmt.Sprint("ip link del vx", id))
		b.run(fmt.Sprintf("ip link add vx%d address %s up mtu 1400 type vxlan id %[1]d dstport %[3]d nolearning remote %s", id, mac, 5001+id, ends[0]))
		b.run(fmt.Sprintf("bridge fdb replace %s dev vx%d dst %s port %d", strings.Fields(a.run(fmt.Sprint("ip -brief link show vx", id)))[2], id, ends[0], 5000+id))
		b.run(fmt.Sprintf("ip addr add %s/24 dev vx%d", v4, id))
		lab.Eventually(t, patience, func() error { // Linux closes the old socket a moment later
			if out := b.run(fmt.Sprint("ss -Hlnu sport = :", 5000+id)); out != "" {
				return errors.New(out)
			}
			return nil
		})
		largest := relayTunnel(b, ends[1], 5000+id)
		a.run(fmt.Sprint("ip neigh flush dev vx", id))
		a.ping(v4)
		transfer(a, b, v4, units.MiB)
		const vxlanAndEthernet = 8 + 14
		if size := largest.Load(); size != 1400+vxlanAndEthernet {
			t.Errorf("the largest datagram that the program read has %d bytes", size)
		}
	}
	b.checksumsWereRight()
}
