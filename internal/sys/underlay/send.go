package underlay

import (
	"encoding/binary"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

const (
	// One segmented send: older kernels take 64 segments, and the whole must be under 64 KiB with
	// its UDP, IP, VLAN and Ethernet headers. Over IPv4 that just holds what TCP hands over at MTU 1500.
	maxRunPackets = 64
	maxRunBytes4  = 1<<16 - 1 - 8 - 20 - 18
	maxRunBytes6  = maxRunBytes4 - 20

	sendMessages = 64  // runs in one system call
	sendVectors  = 512 // pieces in one system call
	copyBelow    = 256 // a payload this short is cheaper to copy than to point at

	maxFraming = roce.MaxHeaderLen + copyBelow + 3 + roce.ICRCLen
)

// outbox gathers packets for one sendmmsg. Payloads stay where they are; what
// goes between them (padding, ICRC, the next header) is written to the arena.
type outbox struct {
	segment bool // UDP GSO is on
	icrc    roce.ICRC

	messages  [sendMessages]message
	envelopes [sendMessages]envelope
	runs      [sendMessages]run
	count     int
	bundled   bool // the last packet has joined a run

	vectors [sendVectors]unix.Iovec
	used    int
	inArena bool // the last vector ends where the arena's free room begins

	arena  [32 << 10]byte
	filled int
}

// run is packets to one queue of a host that the kernel takes as one. All but the last have the same size.
type run struct {
	usual, source  *socket // the one for its kind of packet, and the one with that port by which it leaves
	dst            netip.Addr
	class          roce.Class
	size           int
	packets, bytes int
	payload        int // of the first
	firstVector    int
	alone, stamped bool
}

func (r *run) takes(usual *socket, dst netip.Addr, class roce.Class, size int) bool {
	return r.usual == usual && r.dst == dst && r.class == class && !r.alone && size <= r.size && r.bytes == r.packets*r.size &&
		r.packets < maxRunPackets && (r.bytes+size <= maxRunBytes6 || dst.Is4() && r.bytes+size <= maxRunBytes4)
}

// Send implements [Link].
func (u *UDP) Send(dst netip.Addr, h *roce.Header, payload []byte) {
	u.queue(dst, h, payload, !u.out.segment)
}

// SendAlone implements [Link].
func (u *UDP) SendAlone(dst netip.Addr, h *roce.Header, payload []byte) {
	u.queue(dst, h, payload, true)
}

// Bundled implements [Link].
func (u *UDP) Bundled() bool { return u.out.bundled }

func (u *UDP) queue(dst netip.Addr, h *roce.Header, payload []byte, alone bool) {
	o := &u.out
	o.bundled = false
	switch {
	case dst.Is4() != u.endpoint.Addr.Is4():
		u.drops[drop.SendFailed]++
		return
	case u.endpoint.Routed && dst.IsMulticast(): // nobody else is on the interface
		return
	}
	if o.count == sendMessages || o.used+3 > sendVectors || o.filled+maxFraming > len(o.arena) {
		u.transmit()
	}
	headers := h.Append(o.free(), len(payload))
	pad := roce.Pad(len(payload))
	size := len(headers) + len(payload) + pad + roce.ICRCLen
	usual := u.socketFor(dst, h)

	cost, how := size, plainly
	o.bundled = !alone && o.count > 0 && o.runs[o.count-1].takes(usual, dst, h.Class, size)
	if !o.bundled {
		var source *socket
		if source, how = u.admit(usual, dst); how == notAtAll {
			u.drops[drop.HostUnreachable]++
			return
		}
		o.runs[o.count] = run{usual: usual, source: source, dst: dst, class: h.Class, size: size, payload: len(payload), firstVector: o.used, alone: alone, stamped: how != plainly}
		o.count++
		o.inArena = false
		cost += runOverhead
	}
	r := &o.runs[o.count-1]
	u.neighbors.charge(r.source, cost)
	r.source.unsent += cost
	o.icrc.SetFlow(usual.name(), netip.AddrPortFrom(dst, roce.UDPPort))
	icrc := o.icrc.Sum(uint16(r.packets), headers, payload)
	r.packets++
	r.bytes += size

	o.commit(headers)
	trailer := o.free()
	if len(payload) < copyBelow {
		trailer = append(trailer, payload...)
	} else {
		o.point(payload)
	}
	trailer = append(trailer, "\x00\x00\x00"[:pad]...)
	o.commit(binary.LittleEndian.AppendUint32(trailer, icrc))

	if usual == u.datagrams {
		u.unchecked += cost
	}
	// A check for congestion takes a transmission, before which the last run may grow to its full size.
	if how == asProbe || usual == u.datagrams && u.unchecked >= checkEvery && (!r.takes(usual, dst, h.Class, size) || u.unchecked-r.bytes >= checkEvery) {
		u.transmit()
	}
}

// admit says by which socket a new run leaves, and how. RC's sockets have room to spare, so hosts are asked
// about only while one is filling. That of the datagrams has none, so it takes no host that is in doubt.
func (u *UDP) admit(usual *socket, dst netip.Addr) (*socket, verdict) {
	n, datagram := &u.neighbors, usual == u.datagrams
	if dst.IsMulticast() || !datagram && !usual.mayHold(waitingShare) {
		return usual, plainly
	}
	switch now := time.Now(); {
	case !datagram && !usual.holds(now, waitingShare), n.resolved(now, dst):
		return usual, plainly
	case !datagram:
		return usual, n.judge(now, dst, usual)
	case u.stuck || !n.known(dst) || n.waiting(dst):
		return u.unresolved, n.judge(now, dst, u.unresolved)
	default:
		n.ask(now, dst, usual)
		if u.unresolved.mayHold(absentShare) { // or its next run would be judged as that of an absent host
			return usual, asProbe
		}
		return usual, stamped
	}
}

// free returns the arena's free room, to append to and then commit.
func (o *outbox) free() []byte { return o.arena[o.filled:o.filled] }

func (o *outbox) commit(b []byte) {
	if o.inArena {
		last := &o.vectors[o.used-1]
		last.SetLen(int(last.Len) + len(b))
	} else {
		o.point(b)
	}
	o.filled += len(b)
	o.inArena = true
}

func (o *outbox) point(b []byte) {
	o.vectors[o.used].Base = &b[0]
	o.vectors[o.used].SetLen(len(b))
	o.used++
	o.inArena = false
}

// Flush implements [Link].
func (u *UDP) Flush(now time.Time) {
	u.transmit()
	u.retryOffload(now)
}

func (u *UDP) transmit() {
	o := &u.out
	end := o.used
	for i := o.count - 1; i >= 0; i-- {
		m, v, r := &o.messages[i], &o.envelopes[i], &o.runs[i]
		v.address(m, &u.endpoint, netip.AddrPortFrom(r.dst, roce.UDPPort))
		if r.packets > 1 {
			appendControl(v, m, unix.IPPROTO_UDP, unix.UDP_SEGMENT, uint16(r.size))
		}
		if r.stamped {
			v.askForStamp(m)
		}
		r.source.unsent = 0
		m.Iov = &o.vectors[r.firstVector]
		m.SetIovlen(end - r.firstVector)
		end = r.firstVector
	}
	for sent := 0; sent < o.count; {
		source, class, end := o.runs[sent].source, o.runs[sent].class, sent+1
		for end < o.count && o.runs[end].source == source && o.runs[end].class == class {
			end++
		}
		source.setClass(class)
		n, errno := source.move(unix.SYS_SENDMMSG, o.messages[sent:end], 0)
		if errno == 0 {
			sent += n
			continue
		}
		if errno == unix.EAGAIN && u.overflow(&o.runs[sent]) {
			continue
		}
		u.refused(&o.runs[sent], &o.messages[sent], errno)
		sent++
	}
	u.collectStamps(o.runs[:o.count])
	o.count, o.used, o.filled = 0, 0, 0
	if u.unchecked >= checkEvery {
		u.check(time.Now())
	}
}

// overflow moves datagrams whose socket is full to the first, which has the same port and a large buffer. A host that was never resolved stays out.
func (u *UDP) overflow(r *run) bool {
	first := u.sockets[0]
	if r.usual != u.datagrams || r.source == first || r.stamped && !u.neighbors.known(r.dst) {
		return false
	}
	r.source = first
	first.charged += r.bytes + runOverhead
	if r.stamped {
		u.neighbors.expect(r.dst, first)
	}
	return true
}

// collectStamps finds which of the runs just sent have reached the device.
func (u *UDP) collectStamps(runs []run) {
	var read *socket
	for i := range runs {
		r := &runs[i]
		if !r.stamped || !u.neighbors.waiting(r.dst) {
			continue
		}
		if r.source != read {
			read = r.source
			u.neighbors.readStamps(read)
		}
		u.stuck = u.stuck || read == u.datagrams && u.neighbors.waiting(r.dst)
	}
}
