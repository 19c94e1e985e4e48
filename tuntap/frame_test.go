package tuntap

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

var fromPeer = Header{Ethernet: packet.Ethernet{Dst: hostMAC, Src: peerMAC, Type: packet.IPv4}}

func listen(t testing.TB, h *host.Host) (conn *net.UDPConn) {
	t.Helper()
	must(t, h.Do(func() (err error) {
		conn, err = net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(host4, 7)))
		return err
	}))
	must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}

func datagram(t testing.TB, from, to netip.Addr, data []byte) []byte {
	t.Helper()
	ip := &layers.IPv4{Version: 4, TTL: 64, Protocol: layers.IPProtocolUDP, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	udp := &layers.UDP{SrcPort: 7, DstPort: 7}
	must(t, udp.SetNetworkLayerForChecksum(ip))
	buf := gopacket.NewSerializeBuffer()
	must(t, gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, ip, udp, gopacket.Payload(data)))
	return buf.Bytes()
}

// echo passes a datagram through the device to a socket of the host, and back.
func echo(t *testing.T, h *host.Host, d *Device, size int) {
	t.Helper()
	ip(t, h, fmt.Sprintf("neigh replace %v lladdr %v dev tap0", peer4, peerMAC))
	conn := listen(t, h)
	defer func() { _ = conn.Close() }()
	data, buf := make([]byte, size), make([]byte, 1<<16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)

	must(t, d.Write(&fromPeer, datagram(t, peer4, host4, data)))
	n, from, err := conn.ReadFromUDPAddrPort(buf)
	must(t, err)
	if !bytes.Equal(buf[:n], data) {
		t.Fatalf("the host got %d bytes that are not the %d written", n, size)
	}

	_, err = conn.WriteToUDPAddrPort(data, from)
	must(t, err)
	var header Header
	for deadline := time.Now().Add(5 * time.Second); header.Type != packet.IPv4; {
		if n, err = d.Read(&header, buf); errors.Is(err, ErrEmpty) && time.Now().Before(deadline) {
			err = poll.Wait([]unix.PollFd{{Fd: int32(d.FD()), Events: unix.POLLIN}}, deadline)
		}
		must(t, err)
	}
	if want := (Header{Ethernet: packet.Ethernet{Dst: peerMAC, Src: hostMAC, Type: packet.IPv4}}); header != want {
		t.Errorf("header is %+v, want %+v", header, want)
	}
	if !bytes.Equal(buf[packet.IPv4HeaderLen:n], datagram(t, host4, peer4, data)[packet.IPv4HeaderLen:]) {
		t.Errorf("read %d bytes that are not the datagram of %d", n, size)
	}
}

func TestFramesOfEverySize(t *testing.T) {
	h := newHost(t)
	d := open(t, h, config())
	for _, size := range []int{0, 1, 1472, 9000, 65492} {
		echo(t, h, d, size)
	}
}

func TestDiscardEmptiesTheQueue(t *testing.T) {
	const frames = 20
	h := newHost(t)
	d := open(t, h, config())
	echo(t, h, d, 1)
	conn := listen(t, h)
	for range frames {
		_, err := conn.WriteToUDPAddrPort(make([]byte, 1000), netip.AddrPortFrom(peer4, 9))
		must(t, err)
	}
	must(t, conn.Close())
	if n := d.Discard(); n < frames {
		t.Errorf("%d frames were dropped", n)
	}
	echo(t, h, d, 2)
}

func TestNoAllocation(t *testing.T) {
	h := newHost(t)
	must(t, h.Sysctl("ipv6/conf/default/disable_ipv6", "1"))
	c := config()
	c.Addrs = c.Addrs[:1]
	d := open(t, h, c)
	// The host answers each of these at once.
	request := append(append([]byte{0, 1, 8, 0, 6, 4, 0, 1}, peerMAC[:]...), 192, 0, 2, 2, 0, 0, 0, 0, 0, 0, 192, 0, 2, 1)
	buf := make([]byte, 100)
	allocs := testing.AllocsPerRun(100, func() {
		header := Header{Ethernet: packet.Ethernet{Dst: packet.Broadcast, Src: peerMAC, Type: packet.ARP}}
		must(t, d.Write(&header, request))
		_, err := d.Read(&header, buf)
		must(t, err)
		if _, err := d.Read(&header, buf); !errors.Is(err, ErrEmpty) {
			t.Fatal(err)
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func TestDeletionWakesTheReader(t *testing.T) {
	h := newHost(t)
	d := open(t, h, Config{Name: "tap0"})
	fds := []unix.PollFd{{Fd: int32(d.FD()), Events: unix.POLLIN}}
	woken := make(chan error)
	go func() {
		var err error
		for deadline := time.Now().Add(10 * time.Second); err == nil && fds[0].Revents == 0 && time.Now().Before(deadline); {
			err = poll.Wait(fds, deadline)
		}
		woken <- err
	}()
	ip(t, h, "link del tap0")
	must(t, <-woken)
	if fds[0].Revents&unix.POLLERR == 0 {
		t.Errorf("poll gave %#x", fds[0].Revents)
	}
	_, readErr := d.Read(&Header{}, make([]byte, 100))
	for _, err := range []error{readErr, d.Write(&fromPeer, make([]byte, 100)), d.SetCarrier(true)} {
		if !errors.Is(err, ErrGone) {
			t.Errorf("got %v", err)
		}
	}
}

// BenchmarkWrite takes a datagram all the way to a socket's reader. Given a header
// length, the kernel puts the rest of a frame in pages, not in one piece of memory.
func BenchmarkWrite(b *testing.B) {
	for _, size := range []int{9000, 65492} {
		for _, layout := range []string{"paged", "linear"} {
			b.Run(fmt.Sprint(size, "/", layout), func(b *testing.B) {
				h := newHost(b)
				d, conn := open(b, h, config()), listen(b, h)
				defer func() { _ = conn.Close() }()
				header, buf := fromPeer, make([]byte, size)
				payload := datagram(b, peer4, host4, buf)
				if layout == "paged" {
					header.Virtio.HeaderLen = 128
				}
				b.SetBytes(int64(size))
				for b.Loop() {
					err := d.Write(&header, payload)
					if err == nil {
						_, err = conn.Read(buf)
					}
					if err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
