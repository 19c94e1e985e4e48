package soft

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// ud is a datagram QP, or QP 1.
type ud struct {
	device  *Device
	config  verbs.UDConfig
	qpn     verbs.QPN
	psn     verbs.PSN
	sends   ring.Ring[datagram]
	buffers ring.Ring[posted]
	groups  []netip.Addr
	peers   []netip.Addr
	gate    verbs.Gate
	class   roce.Class // of the answers to the doctor
	closed  bool
}

type datagram struct {
	id   uint64
	data []byte
	to   verbs.Destination
}

type handle struct {
	addr  netip.Addr
	pkey  verbs.PKey
	class roce.Class
}

func (*handle) Close() error { return nil }

// CreateAH implements [verbs.Device].
func (*Device) CreateAH(p verbs.Path) (verbs.AH, error) {
	return &handle{p.DGID.Addr(), p.PKey, roce.ClassOf(p)}, nil
}

// CreateUD implements [verbs.Device]. The first QP of each partition gets a QPN
// that follows from the GID and the partition, and so survives a restart.
func (d *Device) CreateUD(c verbs.UDConfig) (verbs.UD, error) {
	const reserved = 0x100
	sum := sha256.Sum256(binary.BigEndian.AppendUint16(d.port.GID[:], uint16(c.PKey&0x7fff)))
	for n := binary.BigEndian.Uint32(sum[:]); ; n++ {
		if qpn := verbs.QPN(reserved + n%(roce.FirstRCQPN-reserved)); d.findUD(qpn) == nil {
			return d.addUD(qpn, c)
		}
	}
}

// OpenGSI implements [verbs.Device].
func (d *Device) OpenGSI(sendDepth, recvDepth int) (verbs.UD, error) {
	if d.findUD(verbs.GSIQPN) != nil {
		return nil, verbs.ErrGSIBusy
	}
	return d.addUD(verbs.GSIQPN, verbs.UDConfig{PKey: verbs.DefaultPKey, QKey: verbs.GSIQKey, SendDepth: sendDepth, RecvDepth: recvDepth})
}

func (d *Device) addUD(qpn verbs.QPN, c verbs.UDConfig) (verbs.UD, error) {
	if c.SendDepth < 1 || c.RecvDepth < 1 {
		return nil, errors.New("a UD QP needs room to send and to receive")
	}
	q := &ud{device: d, config: c, qpn: qpn, peers: d.groups.peers, psn: verbs.PSN(d.random.Uint32()).Add(0)}
	d.uds = append(d.uds, q)
	return q, nil
}

func (d *Device) findUD(qpn verbs.QPN) *ud {
	for _, q := range d.uds {
		if q.qpn == qpn {
			return q
		}
	}
	return nil
}

func (q *ud) QPN() verbs.QPN { return q.qpn }

func (q *ud) PostRecv(id uint64, b verbs.Buffer) error {
	switch {
	case q.closed:
		return verbs.ErrNotReady
	case q.buffers.Len() == q.config.RecvDepth:
		return verbs.ErrQueueFull
	}
	q.buffers.Push(posted{id: id, data: b.Data})
	return nil
}

func (q *ud) PostSend(id uint64, b verbs.Buffer, to verbs.Destination) error {
	switch {
	case q.closed:
		return verbs.ErrNotReady
	case len(b.Data) > q.device.port.MTU.Bytes():
		return verbs.ErrTooLong
	case q.sends.Len() == q.config.SendDepth:
		return verbs.ErrQueueFull
	}
	q.sends.Push(datagram{id, b.Data, to})
	return nil
}

func (q *ud) Close() {
	d := q.device
	if q.closed || q.qpn == verbs.GSIQPN {
		return
	}
	q.closed = true
	q.flush()
	d.uds = slices.DeleteFunc(d.uds, func(other *ud) bool { return other == q })
	for _, group := range q.groups {
		if !d.joined(group) {
			d.link.Leave(group)
		}
	}
	d.completions.Push(verbs.Completion{Kind: verbs.Closed, QPN: q.qpn})
}

// flush gives back all that the QP holds.
func (q *ud) flush() {
	for q.sends.Len() > 0 {
		q.device.completions.Push(verbs.Completion{Kind: verbs.Sent, QPN: q.qpn, ID: q.sends.Pop().id, Status: verbs.Flushed})
	}
	for q.buffers.Len() > 0 {
		q.device.completions.Push(verbs.Completion{Kind: verbs.Received, QPN: q.qpn, ID: q.buffers.Pop().id, Status: verbs.Flushed})
	}
}

// mayTransmit reports whether there is a datagram to send, and room for it in the host's queues.
func (q *ud) mayTransmit() bool { return q.sends.Len() > 0 && !q.device.link.Congested() }

// transmitDatagrams goes round the QPs. One that congests the link is the last when that has passed.
func (d *Device) transmitDatagrams() {
	for range d.uds {
		if d.link.Congested() {
			return
		}
		at := d.nextUD % len(d.uds)
		d.nextUD = at + 1
		d.uds[at].transmit()
	}
}

func (q *ud) transmit() {
	d := q.device
	for q.mayTransmit() {
		s := q.sends.Pop()
		ah := s.to.AH.(*handle)
		d.out = roce.Header{Opcode: roce.UDSend, MigReq: true, PKey: q.config.PKey, DestQPN: s.to.QPN, PSN: q.psn, QKey: s.to.QKey, SrcQPN: q.qpn}
		d.out.Class = ah.class.With(s.to.ECN)
		if q.qpn == verbs.GSIQPN {
			d.out.PKey = ah.pkey
		}
		if s.to.Alone {
			d.link.SendAlone(ah.addr, &d.out, s.data)
		} else {
			d.link.Send(ah.addr, &d.out, s.data)
		}
		if ah.addr.IsMulticast() {
			for _, peer := range q.peers {
				d.link.Send(peer, &d.out, s.data)
			}
		}
		q.psn = q.psn.Add(1)
		d.completions.Push(verbs.Completion{Kind: verbs.Sent, QPN: q.qpn, ID: s.id})
	}
}

func (d *Device) receiveDatagram(now time.Time, p *underlay.Packet, h *roce.Header, payload []byte) {
	if d.refuses(now, p.Src, h.PKey) {
		return
	}
	if h.DestQPN == verbs.MulticastQPN {
		d.receiveMulticast(now, p, h, payload)
		return
	}
	switch q := d.findUD(h.DestQPN); {
	case q == nil || p.Dst.IsMulticast():
		d.drops[drop.UnknownQP]++
	case !q.admits(h.PKey):
		d.drops[drop.BadPKey]++
	default:
		q.deliver(p, h, payload)
	}
}

// admits checks a packet's P_Key. QP 1 serves every partition that has a QP, with that QP's membership.
func (q *ud) admits(key verbs.PKey) bool {
	if q.qpn == verbs.GSIQPN {
		for _, other := range q.device.uds {
			if other != q && other.config.PKey.Full() == key.Full() {
				return other.config.PKey.Admits(key)
			}
		}
	}
	return q.config.PKey.Admits(key)
}

func (q *ud) deliver(p *underlay.Packet, h *roce.Header, payload []byte) {
	d := q.device
	switch {
	case h.QKey != q.config.QKey:
		d.drops[drop.BadQKey]++
		return
	case q.buffers.Len() == 0:
		d.drops[drop.NoUDBuffer]++
		return
	}
	b := q.buffers.PopBack() // the warmest
	c := verbs.Completion{Kind: verbs.Received, QPN: q.qpn, ID: b.id, Status: verbs.LocalLengthError}
	if verbs.GRHLen+len(payload) <= len(b.data) {
		c.Status, c.Len = verbs.Success, copy(b.data[verbs.GRHLen:], payload)
		c.From = verbs.Source{GID: verbs.GIDFromAddr(p.Src), QPN: h.SrcQPN, PKey: h.PKey, Multicast: h.DestQPN == verbs.MulticastQPN}
		c.From.Congested = p.ECN == verbs.CE && !c.From.Multicast
	}
	d.completions.Push(c)
	d.yield = d.yield || q.buffers.Len() == 0
}
