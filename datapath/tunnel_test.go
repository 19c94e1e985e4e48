package datapath

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/gso"
	"github.com/ipoibd/ipoibd/tuntap"
)

// sendOffloaded has the host send p, and leave the same work on all that follows it.
func (n *node) sendOffloaded(to packet.MAC, p gso.Packet) tuntap.Virtio {
	u, _ := p.Offloaded()
	n.tap.leaves = tx.Virtio(&u)
	n.outbox = append(n.outbox, frame{packet.Ethernet{Dst: to, Src: n.mac, Type: p.IP.Type()}, p.IP})
	return n.tap.leaves
}

func samePackets(a, b []packet.IP) bool {
	return slices.EqualFunc(a, b, func(p, q packet.IP) bool { return bytes.Equal(p, q) })
}

// tunnelsAt returns those of a host that the packets of [gso.Shapes] are for.
func tunnelsAt(port uint16) tuntap.Tunnels {
	t := tuntap.Tunnels{Ports4: map[uint16]bool{port: true}, Ports6: map[uint16]bool{port: true}, Addrs: map[netip.Addr]bool{}}
	for _, shape := range gso.Shapes() {
		t.Addrs[shape.Build(8, 8).IP.Dst()] = true
	}
	return t
}

func TestUDPAndTunnelsCrossWholeOnlyWhereAgreed(t *testing.T) {
	lacking := func(kinds packet.Offloads) func(*settings) { return func(s *settings) { s.lacks = kinds } }
	for name, c := range map[string]struct {
		receiver    func(*settings)
		port        uint16 // of its kernel's tunnel
		udp, tunnel bool   // come whole
	}{
		"agreed":       {asIs, 4789, true, true},
		"to a program": {asIs, 4790, true, false},
		"Linux 6.12":   {lacking(packet.OffloadTunnel), 4789, true, false},
		"Linux 6.1":    {lacking(packet.OffloadTunnel | packet.OffloadUDP), 4789, false, false},
		"refused":      {noOffload, 4789, false, false},
		"as datagrams": {func(s *settings) { s.Mode = Datagram }, 4789, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, asIs, c.receiver)
			b.ifc.SetTunnels(tunnelsAt(c.port))
			a.send(b, 0, 1, 100)
			r.run(2 * time.Second)
			for _, shape := range gso.Shapes() {
				if shape.Tunnel == 0 && !shape.UDP {
					continue
				}
				for _, count := range []int{1, 2, 64, 65} {
					p, host := shape.Build(1000, count*1000-1), b.offload(tuntap.Virtio{})
					left, want := a.sendOffloaded(b.mac, p), []packet.IP{p.IP}
					r.run(100 * ms)
					agreed := c.tunnel || c.udp && shape.Tunnel == 0
					if !agreed || count == 1 || count > 64 && shape.UDP {
						left, want = tuntap.Virtio{}, p.Segments
					}
					if !samePackets(host.packets, want) || slices.ContainsFunc(host.left, func(v tuntap.Virtio) bool { return v != left }) {
						t.Fatalf("%v, %d segments: %d packets came for %d, with %+v", shape, count, len(host.packets), len(want), host.left)
					}
				}
			}
			if a.slotsOut() != 0 {
				t.Errorf("%d slots are out", a.slotsOut())
			}
		})
	}
}

// Segments that are longer than a datagram are fragmented in their turn.
func TestSegmentedMulticast(t *testing.T) {
	for size, pieces := range map[int]int{500: 120, 5000: 6 * 12, 25000: 2*26 + 11, 29000: 2*30 + 3} {
		r, a, b := pair(t, asIs, asIs)
		p, group := gso.Shape{UDP: true}.Build(size, 60000), netip.MustParseAddr("239.1.2.3")
		copy(p.IP[16:], group.AsSlice())
		p.IP.SetLength()
		a.sendOffloaded(packet.MulticastMAC(group), p)
		r.run(100 * ms)
		var got, want []byte
		for _, piece := range b.inbox {
			got = append(got, piece[packet.IPv4HeaderLen:]...)
		}
		for _, segment := range p.Segments { // whose checksums follow from the field, which the new address has not changed
			want = append(want, segment[packet.IPv4HeaderLen:]...)
		}
		if len(b.inbox) != pieces || !bytes.Equal(got, want) || a.slotsOut() != 0 {
			t.Errorf("segments of %d came in %d pieces with %d bytes, and %d slots are out", size, len(b.inbox), len(got), a.slotsOut())
		}
	}
}

func TestDHCPNeverCrossesWhole(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	b.inbox = nil
	p := gso.Shape{UDP: true}.Build(100, 300)
	p.IP[22], p.IP[23] = 0, 67
	a.sendOffloaded(b.mac, p)
	r.run(100 * ms)
	if len(b.inbox) != 3 || a.slotsOut() != 0 {
		t.Errorf("%d packets came, and %d slots are out", len(b.inbox), a.slotsOut())
	}
}

func TestWorkThatWasNotAgreedOnIsCounted(t *testing.T) {
	r, _, b := pair(t, asIs, asIs)
	c := newCrowd(r, b)
	c.terms.Offloads = packet.OffloadTCP | packet.OffloadUDP
	c.admit(1)
	b.inbox = nil
	udp, vxlan := gso.Shape{UDP: true}.Build(100, 300), gso.Shape{Tunnel: gso.IPv4}.Build(100, 300)
	c.visitors[0].send(append(vxlan.IP, 0, 100, 0, 50))
	c.visitors[0].send(slices.Concat(udp.IP, []byte{0, 100, 0, 0}))
	c.run(10 * ms)
	if !samePackets(b.inbox, []packet.IP{udp.IP}) || b.dropped(drop.BadMessage) != 1 {
		t.Errorf("%d packets came, and %d were counted", len(b.inbox), b.dropped(drop.BadMessage))
	}
}
