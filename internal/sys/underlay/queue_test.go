package underlay

import (
	"net"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

func openQueues(t *testing.T, first *UDP, count int) []*UDP {
	queues := []*UDP{first}
	for i := 1; i < count; i++ {
		link, err := first.OpenQueue(i)
		succeed(t, err)
		t.Cleanup(func() { succeed(t, link.Close()) })
		queues = append(queues, link.(*UDP))
	}
	return queues
}

// receive returns the next packet, and its source port.
func receive(t *testing.T, u *UDP) (p Packet, port uint16) {
	t.Helper()
	for end := time.Now().Add(10 * time.Second); !u.Receive(end, &p); succeed(t, u.Wait(nil, end)) {
		if time.Now().After(end) {
			t.Fatalf("a packet for queue %d is lost", u.index)
		}
	}
	return p, u.in.envelopes[u.in.next-1].source().Port()
}

// The packets are all of one size, so that only their queues keep them out of one run.
func TestKernelSteersByQPN(t *testing.T) {
	_, a, b := listenOnPair(t)
	senders, receivers := openQueues(t, a, 4), openQueues(t, b, 4)
	destinations := []struct {
		qpn   verbs.QPN
		queue int
	}{
		{0x800010, 0}, {0x800011, 1}, {0xabcde2, 2}, {0xfffff3, 3},
		{verbs.GSIQPN, 0}, {0x7ffff2, 0}, {verbs.MulticastQPN, 0}, {0x800004, 0}, {0x80000f, 0},
	}
	ports := map[uint16]bool{}
	for i, from := range senders {
		for _, d := range destinations {
			succeed(t, from.Connect(d.qpn))
			for range 3 {
				from.Send(b.endpoint.Addr, &roce.Header{Opcode: roce.SendMiddle, DestQPN: d.qpn}, make([]byte, 1024))
			}
			if !from.Bundled() {
				t.Errorf("packets for %v make no run", d.qpn)
			}
		}
		from.Flush(time.Now())
		for n, d := range destinations {
			for range 3 {
				p, port := receive(t, receivers[d.queue])
				var h roce.Header
				if _, err := h.Parse(p.Data); err != nil || h.DestQPN != d.qpn || p.Foreign {
					t.Fatalf("queue %d got %+v in place of a packet for %v: %v", d.queue, h, d.qpn, err)
				}
				if first := i == 0 && roce.QueueOf(d.qpn) == 0; first != (port == roce.UDPPort) || !first && port < 0xc000 {
					t.Errorf("queue %d sends to %v from port %d", i, d.qpn, port)
				}
				if n < len(receivers) {
					ports[port] = true
				}
			}
		}
	}
	if len(ports) != len(senders)*len(receivers) {
		t.Errorf("the pairs of queues have the source ports %v", ports)
	}
}

func TestSourcePortKeepsNothing(t *testing.T) {
	_, a, b := listenOnPair(t)
	succeed(t, a.Connect(roce.FirstRCQPN+1))
	source := a.sources[1]
	succeed(t, unix.Sendto(b.sockets[0].fd, make([]byte, 100), 0, sockaddr(source.name(), 0)))
	for end := time.Now().Add(10 * time.Second); source.memory()[unix.SK_MEMINFO_DROPS] == 0; time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("the socket holds %d bytes", source.memory()[unix.SK_MEMINFO_RMEM_ALLOC])
		}
	}
}

func TestNoOtherDaemonJoinsTheGroup(t *testing.T) {
	pair, a, b := listenOnPair(t)
	openQueues(t, b, 3)
	for _, holder := range []*UDP{a, b} {
		err := holder.home.Do(func() error { _, err := Listen(holder.endpoint, true); return err })
		if err == nil || !strings.Contains(err.Error(), "is taken, by another ipoibd") {
			t.Errorf("a second daemon on %v is told %v", holder.endpoint.Addr, err)
		}
	}
	if pair.B.Do(func() error { _, err := net.ListenPacket("udp4", b.sockets[0].name().String()); return err }) == nil {
		t.Error("a socket without SO_REUSEPORT has the port too")
	}
}

// A NIC's GRO picks a socket of the port by a hash, and not by the steering program. A veth would not show that.
func TestEverySocketOfThePortMergesArrivals(t *testing.T) {
	_, u, _ := listenOnPair(t)
	for n, s := range []*socket{u.sockets[0], u.datagrams, u.unresolved, openQueues(t, u, 2)[1].sockets[0]} {
		if on, err := unix.GetsockoptInt(s.fd, unix.IPPROTO_UDP, unix.UDP_GRO); on != 1 {
			t.Errorf("socket %d: UDP_GRO is %d: %v", n, on, err)
		}
	}
}
