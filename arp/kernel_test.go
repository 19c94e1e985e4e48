package arp

import (
	"errors"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/tuntap"
)

// station is Linux behind a TAP, with the least of datapaths: it sends unicast
// only to addresses that ToHost has learned.
type station struct {
	*host.Host
	t       *testing.T
	tap     *tuntap.Device
	address Address
	mac     packet.MAC
	peers   sync.Map // packet.MAC to Address
}

func newStation(t *testing.T, address Address, mac packet.MAC, addrs ...string) *station {
	h, err := host.New()
	must(t, err)
	t.Cleanup(h.Close)
	s := &station{Host: h, t: t, address: address, mac: mac}
	c := tuntap.Config{Name: "tap0", MAC: mac}
	for _, addr := range addrs {
		c.Addrs = append(c.Addrs, netip.MustParsePrefix(addr))
	}
	must(t, h.Do(func() (err error) { s.tap, err = tuntap.Open(c); return err }))
	t.Cleanup(func() { _ = s.tap.Close() })
	return s
}

// newLink joins two stations. The first has a MAC other than its address's.
func newLink(t *testing.T) (a, b *station) {
	need.Root(t)
	need.Tools(t, "ip", "ping", "arping")
	t.Parallel()
	a = newStation(t, alice, localMAC, "192.0.2.1/24", "2001:db8::1/64")
	b = newStation(t, bob, bob.MAC(), "192.0.2.2/24", "2001:db8::2/64")
	var relays sync.WaitGroup
	relays.Go(func() { a.relay(b) })
	relays.Go(func() { b.relay(a) })
	t.Cleanup(relays.Wait)
	return a, b
}

func (s *station) lookup(mac packet.MAC) (Address, bool) {
	if a, ok := s.peers.Load(mac); ok {
		return a.(Address), true
	}
	return Address{}, false
}

func (s *station) relay(to *station) {
	buf := make([]byte, 2048)
	for s.t.Context().Err() == nil {
		var h tuntap.Header
		n, err := s.tap.Read(&h, buf)
		if errors.Is(err, tuntap.ErrEmpty) {
			err = poll.Wait([]unix.PollFd{{Fd: int32(s.tap.FD()), Events: unix.POLLIN}}, time.Now().Add(10*time.Millisecond))
		} else if _, known := s.lookup(h.Dst); err == nil && (known || h.Dst.IsMulticast()) {
			if n, err = ToFabric(h.Ethernet, buf, n, s.address, s.lookup); err == nil {
				err = to.receive(s.address, h.Ethernet, buf[:n])
			}
		}
		if err != nil {
			s.t.Error(err)
			return
		}
	}
}

func (s *station) receive(from Address, eth packet.Ethernet, b []byte) error {
	n, learned, err := ToHost(eth.Type, b, s.address, s.mac)
	if err != nil {
		return err
	}
	if learned.Sender.IsUnicast() {
		s.peers.Store(learned.Sender.MAC(), learned.Sender)
	}
	if eth.Src = from.MAC(); !eth.Dst.IsMulticast() {
		eth.Dst = s.mac
	}
	return s.tap.Write(&tuntap.Header{Ethernet: eth}, b[:n])
}

func (s *station) try(command string) (string, error) {
	words := strings.Fields(command)
	return s.Run(words[0], words[1:]...)
}

func (s *station) run(command string) {
	s.t.Helper()
	_, err := s.try(command)
	must(s.t, err)
}

// await repeats a command until it prints want.
func (s *station) await(command, want string) {
	s.t.Helper()
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		out, err := s.try(command)
		if strings.Contains(out, want) {
			return
		}
		if time.Now().After(deadline) {
			s.t.Fatalf("%s never printed %q, but %q, %v", command, want, out, err)
		}
	}
}

func TestLinuxResolvesThroughTheFabric(t *testing.T) {
	a, b := newLink(t)
	for own, peer := range map[string]string{"192.0.2.1": "192.0.2.2", "2001:db8::1": "2001:db8::2"} {
		a.run("ping -c 1 -W 5 " + peer)
		a.await("ip neigh show "+peer, bob.MAC().String())
		b.await("ip neigh show "+own, alice.MAC().String())
	}
	// arping takes only a reply whose target is its own MAC.
	a.run("arping -f -w 5 -I tap0 192.0.2.2")
}

func TestLinuxFindsDuplicates(t *testing.T) {
	a, b := newLink(t)
	for s, other := range map[*station]*station{a: b, b: a} {
		n := map[*station]string{a: "1", b: "2"}[other]
		if out, err := s.try("arping -D -w 5 -I tap0 192.0.2." + n); err == nil || !strings.Contains(strings.ToLower(out), other.address.MAC().String()) {
			t.Errorf("arping missed the duplicate: %s", out)
		}
		s.run("ip addr add 2001:db8::" + n + "/64 dev tap0")
		s.run("ip addr add 2001:db8::f" + n + "/64 dev tap0")
	}
	a.run("arping -D -c 1 -w 1 -I tap0 192.0.2.99")
	a.await("ip addr show dadfailed", "2001:db8::2/64")
	b.await("ip addr show dadfailed", "2001:db8::1/64")
	a.await("ip addr show -tentative", "2001:db8::f2/64")
}

func TestHostsOwnAnnouncementsPass(t *testing.T) {
	a, b := newLink(t)
	for _, ip := range []string{"192.0.2.1", "2001:db8::1"} {
		b.run("ip neigh add " + ip + " lladdr " + strangerMAC.String() + " dev tap0 nud stale")
	}
	// With these, Linux announces its addresses when its MAC is set.
	must(t, a.Sysctl("ipv4/conf/tap0/arp_notify", "1"))
	must(t, a.Sysctl("ipv6/conf/tap0/ndisc_notify", "1"))
	a.run("ip link set tap0 address 02:00:00:00:00:77")
	b.await("ip neigh show 192.0.2.1", alice.MAC().String())
	b.await("ip neigh show 2001:db8::1", alice.MAC().String())
}

func TestRequestRecoversAForgottenMAC(t *testing.T) {
	a, b := newLink(t)
	for _, peer := range []string{"192.0.2.2", "2001:db8::2"} {
		a.run("ip neigh flush dev tap0 nud all")
		a.run("ip neigh add " + peer + " lladdr " + bob.MAC().String() + " dev tap0")
		a.peers.Clear()
		neighbors, err := a.tap.Neighbors(bob.MAC())
		if len(neighbors) != 1 {
			t.Fatalf("got %v, %v", neighbors, err)
		}
		buf := make([]byte, MaxRequestLen)
		kind, n, group := Request(buf, alice, neighbors[0].Source, neighbors[0].IP)
		must(t, b.receive(alice, packet.Ethernet{Dst: packet.MulticastMAC(group), Type: kind}, buf[:n]))
		// The entry is permanent, so the host itself never asks.
		a.run("ping -c 1 -w 5 " + peer)
	}
}
