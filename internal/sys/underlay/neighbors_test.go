package underlay

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/need"
)

// absentees returns addresses of the pair's subnet where nobody is. Linux is told to keep asking for them, so that what waits never goes.
func absentees(t *testing.T, h *host.Host) (addrs []netip.Addr) {
	need.Tools(t, "ip")
	_, err := h.Run("ip", "ntable", "change", "name", "arp_cache", "dev", host.Device, "retrans", "600000")
	succeed(t, err)
	for i := range byte(126) {
		addrs = append(addrs, netip.AddrFrom4([4]byte{192, 0, 2, 100 + i}))
	}
	return addrs
}

func (s *socket) held() int { return int(s.memory()[unix.SK_MEMINFO_WMEM_ALLOC]) }

// Each absent host is sent as much as Linux would hold for it, which together is more than a socket has.
func TestAbsentHostsLeaveRoom(t *testing.T) {
	for name, h := range map[string]roce.Header{
		"RC":                  {Opcode: roce.SendMiddle, DestQPN: roce.FirstRCQPN},
		"RC to another queue": {Opcode: roce.SendMiddle, DestQPN: roce.FirstRCQPN + 1},
		"datagrams":           {Opcode: roce.UDSend, DestQPN: 2},
	} {
		t.Run(name, func(t *testing.T) {
			pair, a, b := listenOnPair(t)
			succeed(t, a.Connect(h.DestQPN))
			payload := make([]byte, 4096)
			send := func(dst netip.Addr, count int) {
				for range count {
					a.Send(dst, &h, payload)
				}
				a.Flush(time.Now())
			}
			live := func() {
				t.Helper()
				send(b.endpoint.Addr, 40)
				for range 40 {
					receive(t, b)
				}
			}
			live()
			for _, dst := range absentees(t, pair.A) {
				send(dst, 52)
				live()
			}
			a.neighbors.epochEnds = time.Time{}
			for n := range 10 { // each is a run of its own, and all are in one batch
				a.Send(b.endpoint.Addr, &h, payload[:100+4*n])
			}
			a.Flush(time.Now())
			for range 10 {
				receive(t, b)
			}
			drops, s := a.Drops(), a.socketFor(b.endpoint.Addr, &h)
			if drops[drop.SendFailed] > 0 || drops[drop.HostUnreachable] == 0 || s.held() > s.buffer/2 || a.unresolved.held() > a.unresolved.buffer/2 {
				t.Errorf("the sockets hold %d and %d bytes, after %v", s.held(), a.unresolved.held(), drops.ByName())
			}
		})
	}
}

// What waited for a host leaves when it comes, and that is the sign that more may be sent.
func TestHostThatComesIsSentTo(t *testing.T) {
	pair, a, b := listenOnPair(t)
	h := roce.Header{Opcode: roce.UDSend, DestQPN: 2}
	_, err := pair.B.Run("ip", "link", "set", host.Device, "arp", "off")
	succeed(t, err)
	for _, dst := range append(absentees(t, pair.A), b.endpoint.Addr) {
		for range 52 {
			a.Send(dst, &h, make([]byte, 4096))
		}
	}
	a.Flush(time.Now())
	if !a.neighbors.waiting(b.endpoint.Addr) {
		t.Fatal("the host is not waited for")
	}
	_, err = pair.B.Run("ip", "link", "set", host.Device, "arp", "on")
	succeed(t, err)
	b.Send(a.endpoint.Addr, &h, nil)
	b.Flush(time.Now())
	receive(t, b)
	time.Sleep(measureEvery)

	before := a.Drops()
	for range 20 {
		a.Send(b.endpoint.Addr, &h, make([]byte, 4096))
	}
	if a.Flush(time.Now()); a.Drops() != before {
		t.Errorf("drops went from %v to %v", before, a.Drops())
	}
}

func TestAbsentHostsLeaveRoomInAPlainSocket(t *testing.T) {
	pair, a, b := listenOnPair(t)
	var from, to *Plain
	succeed(t, pair.A.Do(func() (err error) { from, err = ListenPlain(a.endpoint, 0); return err }))
	defer func() { succeed(t, from.Close()) }()
	succeed(t, pair.B.Do(func() (err error) { to, err = ListenPlain(b.endpoint, 0); return err }))
	defer func() { succeed(t, to.Close()) }()
	packet := make([]byte, 4096)
	live := func() {
		t.Helper()
		succeed(t, from.Send(to.Self(), roce.Class{}, packet))
		succeed(t, to.conn.SetReadDeadline(time.Now().Add(10*time.Second)))
		if sender, _, err := to.Receive(packet); err != nil || sender != from.Self() {
			t.Fatalf("from %v: %v", sender, err)
		}
	}
	live()
	for _, dst := range absentees(t, pair.A) {
		for range 52 {
			if err := from.Send(netip.AddrPortFrom(dst, roce.UDPPort), roce.Class{}, packet); !errors.Is(err, unix.EHOSTUNREACH) {
				succeed(t, err)
			}
		}
		live()
	}
}

func TestNeighborsAreBoundedAndKeepWhoWasResolved(t *testing.T) {
	var n neighbors
	self, peer, now := netip.MustParseAddr("172.17.0.2"), netip.MustParseAddr("172.17.0.3"), time.Now()
	n.init(self)
	n.resolved(now, peer)
	n.ask(now, peer, &socket{})
	// Docker makes MACs of IP addresses.
	n.takeStamp([]byte{2, 0x42, 172, 17, 0, 3, 2, 0x42, 172, 17, 0, 2, 8, 0, 0x45, 26: 172, 17, 0, 2, 172, 17, 0, 3})
	for i := range 3 * maxNeighbors {
		n.ask(now, netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)}), &socket{})
	}
	if len(n.hosts) != maxNeighbors || !n.resolved(now, peer) || n.resolved(now.Add(epochTime), peer) {
		t.Errorf("%d hosts, of which the peer is %+v", len(n.hosts), n.hosts[peer])
	}
}
