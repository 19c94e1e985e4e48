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

	vectors [sendVectors]unix.Iovec
	used    int
	inArena bool // the last vector ends where the arena's free room begins

	arena  [32 << 10]byte
	filled int
}

// run is packets to one queue of a host that the kernel takes as one. All but the last have the same size.
type run struct {
	source         *socket
	dst            netip.Addr
	size           int
	packets, bytes int
	payload        int // of the first
	firstVector    int
	alone          bool
}

func (r *run) takes(source *socket, dst netip.Addr, size int) bool {
	return r.source == source && r.dst == dst && !r.alone && size <= r.size && r.bytes == r.packets*r.size &&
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
func (u *UDP) Bundled() bool { return u.out.count > 0 && u.out.runs[u.out.count-1].packets > 1 }

func (u *UDP) queue(dst netip.Addr, h *roce.Header, payload []byte, alone bool) {
	o := &u.out
	if dst.Is4() != u.endpoint.Addr.Is4() {
		u.drops[drop.SendFailed]++
		return
	}
	if o.count == sendMessages || o.used+3 > sendVectors || o.filled+maxFraming > len(o.arena) {
		u.transmit()
	}
	headers := h.Append(o.free(), len(payload))
	pad := roce.Pad(len(payload))
	size := len(headers) + len(payload) + pad + roce.ICRCLen
	source := u.sources[roce.QueueOf(h.DestQPN)]
	if h.Opcode.IsDatagram() {
		source = u.datagrams
	}

	if alone || o.count == 0 || !o.runs[o.count-1].takes(source, dst, size) {
		o.runs[o.count] = run{source: source, dst: dst, size: size, payload: len(payload), firstVector: o.used, alone: alone}
		o.count++
		o.inArena = false
	}
	r := &o.runs[o.count-1]
	o.icrc.SetFlow(source.name(), netip.AddrPortFrom(dst, roce.UDPPort))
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

	if source == u.datagrams {
		u.noteDatagram(r, size)
	}
}

// noteDatagram transmits the outbox when a check for congestion is due. The last run may first grow to its full size.
func (u *UDP) noteDatagram(r *run, size int) {
	u.unchecked += size
	if r.packets == 1 {
		u.unchecked += runOverhead
	}
	if u.unchecked >= checkEvery && (!r.takes(r.source, r.dst, size) || u.unchecked-r.bytes >= checkEvery) {
		u.transmit()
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
		v.enclose(m)
		v.setDestination(r.dst, u.endpoint.Index)
		if r.packets > 1 {
			v.setSegmentSize(r.size)
		} else {
			m.SetControllen(0)
		}
		m.Iov = &o.vectors[r.firstVector]
		m.SetIovlen(end - r.firstVector)
		end = r.firstVector
	}
	for sent := 0; sent < o.count; {
		source, end := o.runs[sent].source, sent+1
		for end < o.count && o.runs[end].source == source {
			end++
		}
		n, errno := source.move(unix.SYS_SENDMMSG, o.messages[sent:end])
		if errno == 0 {
			sent += n
			continue
		}
		if errno == unix.EAGAIN && source == u.datagrams {
			o.runs[sent].source = u.sockets[0] // which has the same port, and a large buffer
			continue
		}
		u.refused(&o.runs[sent], &o.messages[sent], errno)
		sent++
	}
	o.count, o.used, o.filled = 0, 0, 0
	if u.unchecked >= checkEvery {
		u.check(time.Now())
	}
}
