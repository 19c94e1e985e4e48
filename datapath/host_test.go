package datapath

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

// simTAP steers the outbox of a stack to its queues, as tuntap's program does.
type simTAP struct {
	*stack
	queues []*tapQueue
	pins   map[packet.MAC]bool
	// misroute, if set, picks the queues in the program's place.
	misroute func(frame) int

	// write takes the daemon's frames, and written sees those of each queue first.
	write   func(*tuntap.Header, []byte) error
	written func(queue int, h *tuntap.Header, payload []byte)
	leaves  tuntap.Virtio // the work that the host leaves on each IP packet
}

type tapQueue struct {
	tap       *simTAP
	index, fd int
	frames    ring.Ring[frame]
}

// newTAP gives the queues descriptors that are negative, so that a real poll passes over them.
func (r *rig) newTAP(s *stack, count int) (*simTAP, []Queue) {
	tap := &simTAP{stack: s, pins: map[packet.MAC]bool{}, write: s.Write}
	var queues []Queue
	for index := range count {
		q := &tapQueue{tap: tap, index: index, fd: -2 - len(r.tapQueues)}
		r.tapQueues, tap.queues, queues = append(r.tapQueues, q), append(tap.queues, q), append(queues, q)
	}
	return tap, queues
}

func (r *rig) readable(fd int32) bool {
	if fd == -1 {
		return false
	}
	q := r.tapQueues[-2-fd]
	q.tap.steer()
	return q.frames.Len() > 0
}

func (t *simTAP) steer() {
	for _, f := range t.outbox {
		t.queues[t.queueOf(f)].frames.Push(f)
	}
	t.outbox = t.outbox[:0]
}

func (t *simTAP) queueOf(f frame) int {
	if t.misroute != nil {
		return t.misroute(f)
	}
	if f.Type != packet.IPv4 && f.Type != packet.IPv6 || f.Dst.IsMulticast() || t.pins[f.Dst] {
		return 0
	}
	ip, err := packet.ParseIP(f.Type, f.payload)
	if err != nil {
		return 0
	}
	return int(ip.FlowHash()) % len(t.queues)
}

func (t *simTAP) Pin(mac packet.MAC, pinned bool) error {
	t.steer()
	t.pins[mac] = true
	if !pinned {
		delete(t.pins, mac)
	}
	return nil
}

func (t *simTAP) Write(h *tuntap.Header, payload []byte) error { return t.write(h, payload) }

func (q *tapQueue) FD() int { return q.fd }

func (q *tapQueue) Read(h *tuntap.Header, payload []byte) (int, error) {
	q.tap.steer()
	if q.frames.Len() == 0 {
		return 0, tuntap.ErrEmpty
	}
	f := q.frames.Pop()
	*h = tuntap.Header{Ethernet: f.Ethernet}
	if f.Type != packet.ARP {
		h.Virtio = q.tap.leaves
	}
	return copy(payload, f.payload), nil
}

func (q *tapQueue) Write(h *tuntap.Header, payload []byte) error {
	if q.tap.written != nil {
		q.tap.written(q.index, h, payload)
	}
	return q.tap.write(h, payload)
}

// stack is as much of a host as the datapath can tell: it speaks ARP, and keeps what it is given.
type stack struct {
	ip            netip.Addr
	mac           packet.MAC
	neighbors     map[netip.Addr]packet.MAC
	outbox        []frame
	inbox         []packet.IP
	arpsHeard     int
	groups        []netip.Addr
	noCarrier     bool
	carrierLosses int
	mtus          []int // that it has been given
	forgettings   int   // of its path MTUs
	lastSource    packet.MAC
}

type frame struct {
	packet.Ethernet
	payload []byte
}

func (s *stack) Write(h *tuntap.Header, payload []byte) error {
	if s.lastSource = h.Src; h.Type != packet.ARP {
		s.inbox = append(s.inbox, bytes.Clone(payload))
		return nil
	}
	s.arpsHeard++
	sender, target := netip.AddrFrom4([4]byte(payload[14:])), netip.AddrFrom4([4]byte(payload[24:]))
	if target == s.ip {
		s.neighbors[sender] = packet.MAC(payload[8:])
		if payload[7] == arpRequest {
			s.sendARP(arpReply, s.neighbors[sender], sender)
		}
	}
	return nil
}

func (s *stack) Neighbors(mac packet.MAC) (all []tuntap.Neighbor, _ error) {
	for ip, at := range s.neighbors {
		if at == mac {
			all = append(all, tuntap.Neighbor{IP: ip, Source: s.ip})
		}
	}
	return all, nil
}

func (s *stack) Groups() ([]netip.Addr, error) { return s.groups, nil }

func (s *stack) SetCarrier(on bool) error {
	if s.noCarrier = !on; !on {
		s.carrierLosses++
	}
	return nil
}

func (s *stack) ForgetPathMTUs() error {
	s.forgettings++
	return nil
}

func (s *stack) SetMTU(mtu int) error {
	s.mtus = append(s.mtus, mtu)
	return nil
}

const arpRequest, arpReply = 1, 2

func (s *stack) sendARP(op byte, to packet.MAC, target netip.Addr) {
	body := slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, op}, s.mac[:], s.ip.AsSlice(), to[:], target.AsSlice())
	s.outbox = append(s.outbox, frame{packet.Ethernet{Dst: to, Src: s.mac, Type: packet.ARP}, body})
}

// meet has the hosts learn each other's MAC.
func (r *rig) meet(a, b *node) {
	a.sendARP(arpRequest, packet.Broadcast, b.ip)
	r.run(time.Millisecond)
}

const dontFragment = 0x4000

// datagram returns an IPv4 packet of size bytes, at least 24, whose contents follow from its serial number.
func (s *stack) datagram(to netip.Addr, serial uint32, size int, flags uint16) packet.IP {
	const experimental = 253
	p := make([]byte, size)
	p[0], p[8], p[9] = 0x45, 64, experimental
	binary.BigEndian.PutUint16(p[2:], uint16(size))
	binary.BigEndian.PutUint16(p[6:], flags)
	copy(p[12:], s.ip.AsSlice())
	copy(p[16:], to.AsSlice())
	binary.BigEndian.PutUint16(p[10:], packet.Checksum(p[:20]))
	for at := 20; at+4 <= size; at += 512 {
		binary.BigEndian.PutUint32(p[at:], serial+uint32(at-20))
	}
	return p
}

// manyFlows is enough for every class to have some.
const manyFlows = 16

// flowPacket is datagram for one of many UDP flows, whose ports come before the serial number.
func (s *stack) flowPacket(to netip.Addr, flow, serial, size int) packet.IP {
	p := s.datagram(to, uint32(serial), size, dontFragment)
	p[9], p[10], p[11] = byte(packet.UDP), 0, 0
	binary.BigEndian.PutUint16(p[10:], packet.Checksum(p[:20]))
	binary.BigEndian.PutUint64(p[20:], uint64(5000+flow)<<48|5000<<32|uint64(serial))
	return p
}

func flowOf(p packet.IP) int { return int(binary.BigEndian.Uint16(p[20:])) - 5000 }

func serialOf(p packet.IP) uint32 {
	if packet.Protocol(p[9]) == packet.UDP {
		return binary.BigEndian.Uint32(p[24:])
	}
	return binary.BigEndian.Uint32(p[20:])
}

func (s *stack) sendIP(to packet.MAC, p packet.IP) {
	s.outbox = append(s.outbox, frame{packet.Ethernet{Dst: to, Src: s.mac, Type: packet.IPv4}, p})
}

// send queues count packets that may not be fragmented, numbered from first.
func (s *stack) send(to *node, first, count, size int) {
	for n := range count {
		s.sendIP(s.neighbors[to.ip], s.datagram(to.ip, uint32(first+n), size, dontFragment))
	}
}

// take empties the inbox, and returns the serial numbers that were in it.
func (s *stack) take() (serials []int) {
	for _, p := range s.inbox {
		serials = append(serials, int(serialOf(p)))
	}
	s.inbox = nil
	return serials
}

func series(first, count int) (all []int) {
	for n := range count {
		all = append(all, first+n)
	}
	return all
}
