package packet_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/tuntap"
)

var hostMAC, peerMAC = packet.MAC{2, 0, 0, 0, 0, 1}, packet.MAC{2, 0, 0, 0, 0, 2}

// kernel is Linux behind a TAP, with a UDP socket on port 7 of the given family.
type kernel struct {
	*host.Host
	tap  *tuntap.Device
	conn *net.UDPConn
}

func newKernel(t *testing.T, family netip.Addr) *kernel {
	t.Helper()
	need.Root(t)
	need.Tools(t, "ip")
	h, err := host.New()
	must(t, err)
	t.Cleanup(h.Close)
	k, network := &kernel{Host: h}, "udp6"
	if family.Is4() {
		network = "udp4"
	}
	must(t, h.Do(func() (err error) {
		addrs := []netip.Prefix{netip.PrefixFrom(host4, 24), netip.PrefixFrom(host6, 64)}
		if k.tap, err = tuntap.Open(tuntap.Config{Name: "tap0", MAC: hostMAC, MTU: 65520, Addrs: addrs}); err == nil {
			t.Cleanup(func() { _ = k.tap.Close() })
			k.conn, err = net.ListenUDP(network, &net.UDPAddr{Port: 7})
		}
		return err
	}))
	t.Cleanup(func() { _ = k.conn.Close() })
	must(t, k.conn.SetDeadline(time.Now().Add(10*time.Second)))
	for _, peer := range []netip.Addr{peer4, peer6} {
		_, err := h.Run("ip", "neigh", "add", peer.String(), "lladdr", peerMAC.String(), "dev", "tap0")
		must(t, err)
	}
	return k
}

func (k *kernel) write(t *testing.T, ip packet.IP) {
	t.Helper()
	header := tuntap.Header{Ethernet: packet.Ethernet{Dst: hostMAC, Src: peerMAC, Type: ip.Type()}}
	if ip.Dst().IsMulticast() {
		header.Dst = packet.MulticastMAC(ip.Dst())
	}
	must(t, k.tap.Write(&header, ip))
}

// read returns the next packet for the peer.
func (k *kernel) read(t *testing.T) packet.IP {
	t.Helper()
	buf := make([]byte, 1<<16)
	for deadline := time.Now().Add(5 * time.Second); ; {
		var header tuntap.Header
		n, err := k.tap.Read(&header, buf)
		if errors.Is(err, tuntap.ErrEmpty) && time.Now().Before(deadline) {
			err = poll.Wait([]unix.PollFd{{Fd: int32(k.tap.FD()), Events: unix.POLLIN}}, deadline)
		}
		must(t, err)
		if header.Dst == peerMAC {
			ip, err := packet.ParseIP(header.Type, buf[:n])
			must(t, err)
			return ip
		}
	}
}

func TestLinuxReassembles(t *testing.T) {
	for name, s := range map[string]spec{
		"IPv4":            {src: peer4, dst: host4},
		"IPv4 options":    {src: peer4, dst: host4, options: []layers.IPv4Option{recordRoute, copied}},
		"IPv4 multicast":  {src: peer4, dst: netip.MustParseAddr("224.0.0.1"), flags: layers.IPv4DontFragment},
		"IPv6":            {src: peer6, dst: host6},
		"IPv6 extensions": {src: peer6, dst: host6, extensions: []layers.IPProtocol{hop, dest, route, dest}},
		"IPv6 atomic":     {src: peer6, dst: host6, extensions: []layers.IPProtocol{hop, frag}},
		"IPv6 multicast":  {src: peer6, dst: netip.IPv6LinkLocalAllNodes()},
	} {
		t.Run(name, func(t *testing.T) {
			k := newKernel(t, s.dst)
			s.data = noise(65001)
			for _, mtus := range [][]int{{1020}, {4092, 1500}} {
				for _, piece := range split(t, s.build(t), mtus...) {
					k.write(t, piece)
				}
				buf := make([]byte, 1<<16)
				if n, err := k.conn.Read(buf); err != nil || !bytes.Equal(buf[:n], s.data) {
					t.Fatalf("MTUs %v: got %d bytes, %v", mtus, n, err)
				}
			}
		})
	}
}

func TestLinuxObeysTooBig(t *testing.T) {
	for _, c := range []struct {
		peer      netip.Addr
		mtu, want int
	}{{peer4, 1020, 1020}, {peer6, 2044, 2044}, {peer6, 1020, 1280}} {
		k := newKernel(t, c.peer)
		send := func() packet.IP {
			_, err := k.conn.WriteToUDPAddrPort(noise(9000), netip.AddrPortFrom(c.peer, 7))
			must(t, err)
			return k.read(t)
		}
		big := send()
		if big.MayFragment() {
			t.Fatalf("%v: Linux sent %d bytes that may be fragmented", c.peer, len(big))
		}
		k.write(t, big.TooBig(make([]byte, packet.MaxTooBigLen), c.mtu))
		if route, err := k.Run("ip", "route", "get", c.peer.String()); !strings.Contains(route, fmt.Sprint("mtu ", c.want)) {
			t.Errorf("%+v: route is %s %v", c, route, err)
		}
		// What follows either fits, or is the link's to split.
		if next := send(); len(next) > c.want || len(next) > c.mtu && !next.MayFragment() {
			t.Errorf("%+v: the next packet has %d bytes", c, len(next))
		}
	}
}
