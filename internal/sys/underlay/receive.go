package underlay

import (
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/probe"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	receiveMessages = 16
	receiveBytes    = 1 << 16 // a merged run is at most one IP packet
)

// inbox holds the result of one recvmmsg, and walks it packet by packet.
type inbox struct {
	checker
	messages  [receiveMessages]message
	envelopes [receiveMessages]envelope
	vectors   [receiveMessages]unix.Iovec
	buffers   []byte // mapped, so that a link that is idle costs no memory

	next, count int // messages walked, and read
	from, to    netip.Addr
	rest        []byte // of the message being walked
	segment     int
	ecn         verbs.ECN
}

func (in *inbox) init() (err error) {
	in.buffers, err = unix.Mmap(-1, 0, receiveMessages*receiveBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(in.buffers, unix.MADV_NOHUGEPAGE) // kernels without huge pages refuse this
	for i := range in.messages {
		in.vectors[i].Base = &in.buffers[i*receiveBytes]
		in.vectors[i].SetLen(receiveBytes)
		in.messages[i].Iov = &in.vectors[i]
		in.messages[i].SetIovlen(1)
		in.envelopes[i].enclose(&in.messages[i])
	}
	return nil
}

func (in *inbox) pending() bool { return len(in.rest) > 0 || in.next < in.count }

// Receive implements [Link]. It reads each socket once for each Wait, so that a
// flood cannot keep the caller from its other work.
func (u *UDP) Receive(now time.Time, p *Packet) bool {
	in := &u.in
	for in.pending() || u.read() {
		if len(in.rest) == 0 {
			in.openMessage()
			u.neighbors.hear(in.from)
		}
		n := min(in.segment, len(in.rest))
		packet := in.rest[:n]
		in.rest = in.rest[n:]
		if n < roce.BTHLen+roce.ICRCLen || n > roce.MaxPacketLen {
			u.drops[drop.Malformed]++
			continue
		}
		id, ok := in.check(packet)
		if probe.Is(packet) && u.takeProbe(now, in.to, packet, ok) {
			continue
		}
		if !ok {
			u.drops[drop.BadICRC]++
			continue
		}
		*p = Packet{Src: in.from, Dst: in.to, Data: packet[:n-roce.ICRCLen], ECN: in.ecn, Foreign: id >= maxRunPackets}
		return true
	}
	return false
}

func (in *inbox) openMessage() {
	m, v := &in.messages[in.next], &in.envelopes[in.next]
	src := v.source()
	in.from, in.rest = src.Addr(), in.buffers[in.next*receiveBytes:][:m.n]
	in.segment, in.ecn = v.received(m)
	in.setFlow(src, netip.AddrPortFrom(in.to, roce.UDPPort))
	v.enclose(m) // the kernel shortened its lengths
	in.next++
}

// read refills the inbox from the first socket that has something.
func (u *UDP) read() bool {
	for _, s := range u.sockets {
		if !s.ready {
			continue
		}
		s.ready = false
		if n, errno := s.move(unix.SYS_RECVMMSG, u.in.messages[:], 0); errno == 0 {
			u.in.next, u.in.count, u.in.to = 0, n, s.addr
			return n > 0
		}
	}
	return false
}
