package datapath

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	wire "github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/gso"
	"github.com/ipoibd/ipoibd/tuntap"
)

// offloading is the packets that workers have given a host, and what it has been left to do on each.
type offloading struct {
	packets []packet.IP
	left    []tuntap.Virtio
}

// offload has the host leave the same work on each IP packet.
func (n *node) offload(leaves tuntap.Virtio) *offloading {
	o := &offloading{}
	n.tap.leaves, n.tap.written = leaves, func(_ int, h *tuntap.Header, payload []byte) {
		o.packets, o.left = append(o.packets, bytes.Clone(payload)), append(o.left, h.Virtio)
	}
	return o
}

const (
	tcpHeadersLen = 40
	allOffloads   = packet.OffloadTCP | packet.OffloadUDP | packet.OffloadTunnel
)

var cutInto1000 = tuntap.Virtio{
	Flags: unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, GSOType: unix.VIRTIO_NET_HDR_GSO_TCPV4, GSOSize: 1000,
	HeaderLen: packet.EthernetLen + tcpHeadersLen, ChecksumStart: packet.EthernetLen + 20, ChecksumOffset: packet.TCPChecksumAt,
}

func noOffload(s *settings) { s.NoOffload = true }

func scripted(a, b *node) *tcpEnd { return &tcpEnd{node: a, other: &tcpEnd{node: b}} }

func TestUnfinishedPacketsCrossWholeOrInOrder(t *testing.T) {
	for name, c := range map[string]struct {
		receiver func(*settings)
		length   int
		whole    bool
	}{
		"agreed":                  {asIs, 65000, true},
		"padded":                  {asIs, 65300, true},
		"to a small MTU":          {func(s *settings) { s.mtu = 1040 }, 65000, true},
		"no room for the trailer": {asIs, 65532 - tcpHeadersLen, false},
		"refused":                 {noOffload, 65000, false},
		"as datagrams":            {func(s *settings) { s.Mode = Datagram }, 65000, false},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, asIs, c.receiver)
			a.send(b, 0, 1, 100)
			r.run(2 * time.Second)
			b.take()
			a.offload(cutInto1000)
			host, sent := b.offload(tuntap.Virtio{}), scripted(a, b).segment(layers.TCP{}, c.length)
			r.run(10 * ms)
			if c.whole {
				if len(b.inbox) != 1 || !bytes.Equal(b.inbox[0], sent) || host.left[0] != cutInto1000 {
					t.Fatalf("%d packets came, with %+v", len(b.inbox), host.left)
				}
				return
			}
			u, _ := packet.IP(sent).Offloaded(1000)
			for n := range u.Segments() {
				if n >= len(b.inbox) || !bytes.Equal(b.inbox[n], u.Segment(make([]byte, 1040), n)) || host.left[n] != (tuntap.Virtio{}) {
					t.Fatalf("segment %d is not among the %d that came", n, len(b.inbox))
				}
			}
			if a.slotsOut() != 0 {
				t.Errorf("%d slots are out", a.slotsOut())
			}
		})
	}
}

func TestAFullMessageLeavesInEqualPacketsAndLeaksNothing(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	for range 4 { // what the slots last held
		a.outbox = append(a.outbox, frame{packet.Ethernet{Dst: b.mac, Src: a.mac, Type: packet.IPv4}, bytes.Repeat([]byte{0xff}, 65532)})
	}
	r.run(ms)
	a.offload(cutInto1000)
	var sent []byte
	r.Filter = func(p underlay.Packet) bool {
		if len(p.Data) == wire.BTHLen+4096 {
			sent = append(sent, p.Data[wire.BTHLen:]...)
		}
		return true
	}
	ip := scripted(a, b).segment(layers.TCP{}, 65300)
	r.run(10 * ms)
	want := make([]byte, 65536)
	copy(want, slices.Concat([]byte{8, 0, 0, 0}, ip, []byte{1000 >> 8, 1000 & 0xff}))
	if !bytes.Equal(sent, want) {
		t.Errorf("%d bytes left in full packets, and ended in %x", len(sent), sent[max(len(sent)-200, 0):])
	}
}

func TestSegmentsAboveThePeersMTUDrawTooBig(t *testing.T) {
	r, a, b := pair(t, asIs, func(s *settings) { s.mtu = 1039 })
	a.send(b, 0, 1, 100)
	r.run(10 * ms)
	b.take()
	a.offload(cutInto1000)
	scripted(a, b).segment(layers.TCP{}, 3000)
	r.run(10 * ms)
	if len(b.inbox) != 0 || a.dropped(drop.TooBig) != 3 || len(a.inbox) == 0 {
		t.Errorf("%d packets came, and %d answers to %d drops", len(b.inbox), len(a.inbox), a.dropped(drop.TooBig))
	}
}

func TestUnfinishedPacketIsCutIfThePeerComesBackWithoutOffloads(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	a.send(b, 0, 1, 100)
	r.run(10 * ms)
	b.take()
	b.kill()
	noOffload(&b.settings)
	b.start(0)
	a.offload(cutInto1000)
	scripted(a, b).segment(layers.TCP{}, 5000)
	r.run(time.Second)
	if len(b.inbox) != 5 {
		t.Errorf("%d packets came", len(b.inbox))
	}
}

// Whatever the host says is left to do, and whatever follows a peer's packet, no slot is lost.
func FuzzOffload(f *testing.F) {
	host := &node{stack: stack{ip: guestIP(1)}}
	seed := scripted(host, host).segment(layers.TCP{}, 3000)
	f.Add(slices.Concat(seed, []byte{3, 232}), uint8(1), uint8(1), uint16(1000), uint16(34), uint16(16), uint16(0), true)
	f.Add(seed, uint8(1), uint8(0), uint16(0), uint16(34), uint16(6), uint16(0), false)
	tunnel := gso.Shape{Tunnel: gso.IPv4, TunnelChecksum: true}.Build(1000, 3000)
	f.Add(slices.Concat([]byte(tunnel.IP), []byte{3, 232, 0, 50}), uint8(9), uint8(0x21), uint16(1000), uint16(84), uint16(16), uint16(64), true)
	f.Fuzz(func(t *testing.T, ip []byte, flags, kind uint8, size, start, at, inner uint16, agreed bool) {
		r, a, b := pair(t, asIs, func(s *settings) { s.NoOffload = !agreed })
		r.until(t, a, b)
		a.offload(tuntap.Virtio{Flags: flags, GSOType: kind, GSOSize: size, ChecksumStart: start, ChecksumOffset: at, OuterTransport: 34, InnerNetwork: inner})
		a.sendIP(b.mac, ip)
		c := newCrowd(r, b)
		c.terms.Offloads = allOffloads
		c.admit(1)
		c.visitors[0].send(ip[:min(len(ip), MaxMTU)])
		c.run(ms)
		r.run(2 * time.Second)
		if a.slotsOut() != 0 {
			t.Errorf("%d slots are out", a.slotsOut())
		}
	})
}

// The QP may fill just as the last segment has been cut, and the packet's own slot given back.
func TestQPFillsInMidPacket(t *testing.T) {
	for segments := 2; segments <= 9; segments++ {
		for ahead := range segments {
			r, a, b := pair(t, asIs, noOffload)
			r.until(t, a, b)
			b.take()
			a.send(b, 0, ahead, 100)
			r.run(0)
			a.offload(cutInto1000)
			const packets = 150
			for range packets {
				scripted(a, b).segment(layers.TCP{}, segments*1000)
			}
			r.run(100 * ms)
			if want := ahead + packets*segments; len(b.inbox) != want {
				t.Fatalf("%d packets of %d came", len(b.inbox), want)
			}
		}
	}
}

// Whichever way a packet takes while QPs break, the host gets it whole with its work, or finished.
func TestNoPacketArrivesUnfinishedUnannounced(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		r, a, b := pair(t, func(s *settings) { s.Retry = 1 }, func(s *settings) { s.NoOffload = seed%4 == 0 })
		r.until(t, a, b)
		b.take()
		a.offload(cutInto1000)
		host, cut := b.offload(tuntap.Virtio{}), false
		r.Filter = func(p underlay.Packet) bool { return overUD(p) || !cut }
		whole, finished := map[string]bool{}, map[string]bool{}
		for range 200 {
			if random.IntN(20) == 0 {
				cut = !cut
			}
			sent := scripted(a, b).segment(layers.TCP{}, 1+random.IntN(1<<(10+random.IntN(6))))
			whole[string(sent)] = true
			u, _ := packet.IP(slices.Clone(sent)).Offloaded(1000)
			if u.Segments() == 1 {
				packet.FinishChecksum(u.IP[u.Header:], packet.TCPChecksumAt)
				finished[string(u.IP)] = true
			}
			for n := range u.Segments() {
				finished[string(u.Segment(make([]byte, 1040), n))] = true
			}
			r.run(time.Duration(random.IntN(20)) * ms)
		}
		if len(b.inbox) == 0 || a.status().Counters.RetryExceeded == 0 {
			t.Fatalf("seed %d: %d packets came, and %d QPs broke", seed, len(b.inbox), a.status().Counters.RetryExceeded)
		}
		for n, got := range b.inbox {
			if left := host.left[n] != (tuntap.Virtio{}); left && !whole[string(got)] || !left && !finished[string(got)] {
				t.Fatalf("seed %d: %d bytes came with %+v", seed, len(got), host.left[n])
			}
		}
	}
}
