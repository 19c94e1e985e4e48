package datapath

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

func slowDatagrams(s *settings) { s.Mode, s.slow = Datagram, true }

// largeFrame has a host send TCP data as Linux leaves it to be cut: with the sum of the pseudo-header for a checksum.
func largeFrame(e *tcpEnd, length int) packet.IP {
	ip := packet.IP(e.segment(layers.TCP{ACK: true, PSH: true}, length))
	ip.SetLength()
	binary.BigEndian.PutUint16(ip[packet.IPv4HeaderLen+packet.TCPChecksumAt:], ip.PseudoHeaderSum(packet.TCP, packet.IPv4HeaderLen))
	return ip
}

func TestAFrameThatCrossesAsDatagramsIsJoinedAgain(t *testing.T) {
	r, a, b := pair(t, inDatagramMode, inDatagramMode)
	a.offload(cutInto1000)
	host, end := b.offload(tuntap.Virtio{}), scripted(a, b)
	end.other.next = 1
	sent := []packet.IP{largeFrame(end, 65000), largeFrame(end, 2500), largeFrame(end, 40000)}
	r.run(ms)
	if !slices.EqualFunc(b.inbox, sent, func(x, y packet.IP) bool { return bytes.Equal(x, y) }) || host.left[len(host.left)-1] != cutInto1000 {
		t.Errorf("%d frames came, with %+v", len(b.inbox), host.left)
	}
	if got := b.status().Traffic[UD].Received.Packets; got < 65+3+40 {
		t.Errorf("they crossed in %d datagrams", got)
	}
}

func TestNoSegmentIsHeldPastItsTurn(t *testing.T) {
	r, a, b := pair(t, inDatagramMode, inDatagramMode)
	r.deliver(a, b, b.ip, 4000, ms) // so that the path has been probed
	b.inbox = nil
	a.offload(cutInto1000)
	end, passed := scripted(a, b), 0
	end.other.next = 1
	r.Filter = func(underlay.Packet) bool { passed++; return passed <= 3 } // so none has PSH
	largeFrame(end, 9000)
	r.run(r.Delay)
	if len(b.inbox) != 1 || len(b.inbox[0]) != tcpHeadersLen+3000 {
		t.Errorf("%d frames came", len(b.inbox))
	}
}

// Each frame stands for more datagrams than the QP has room for.
func TestSegmentsWaitForRoomInTheDatagramQP(t *testing.T) {
	const frames, size, segments = 40, 16, 2*ud.SendDepth + 1
	r, a, b := pair(t, slowDatagrams, func(s *settings) { s.Mode, s.NoOffload = Datagram, true })
	a.send(b, 0, 1, 100) // for the address handle
	r.run(time.Second)
	b.take()
	tiny := cutInto1000
	tiny.GSOSize = size
	a.offload(tiny)
	end, most := scripted(a, b), 0
	for range frames {
		largeFrame(end, segments*size)
	}
	r.Filter = func(underlay.Packet) bool {
		most = max(most, a.port.first.Stats().SendBuffers)
		return true
	}
	r.run(100 * ms)
	for n, ip := range b.inbox {
		if seq := binary.BigEndian.Uint32(ip[24:]); seq != uint32(n*size) {
			t.Fatalf("segment %d has the sequence number %d", n, seq)
		}
	}
	if len(b.inbox) != frames*segments || most > 4 || a.slotsOut() != 0 {
		t.Errorf("%d segments came; they took up to %d slots, and %d are out", len(b.inbox), most, a.slotsOut())
	}
}

func TestABurstOfLargeMulticastArrivesWhole(t *testing.T) {
	r, a, b := pair(t, slowDatagrams, inDatagramMode)
	const count, size = 64, 64000
	group := netip.MustParseAddr("239.1.2.3")
	for n := range uint32(count) {
		a.sendIP(packet.MulticastMAC(group), a.datagram(group, n, size, 0))
	}
	r.run(100 * ms)
	data := 0
	for _, ip := range b.inbox {
		data += len(ip) - packet.IPv4HeaderLen
	}
	if data != count*(size-packet.IPv4HeaderLen) || a.dropped(drop.QueueFull) != 0 || a.slotsOut() != 0 {
		t.Errorf("%d bytes came; %v were dropped, and %d slots are out", data, a.status().Drops, a.slotsOut())
	}
}
