package soft

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

type state uint8

const (
	created state = iota
	connected
	failed
	closed
)

// rc is a reliable-connected QP. Its three roles have a file each: the requester
// sends, the responder receives and acknowledges, and the completer acts on
// acknowledgements.
type rc struct {
	device *Device
	srq    *srq
	qpn    verbs.QPN
	pkey   verbs.PKey
	state  state

	params verbs.RCParams
	peer   netip.Addr
	mtu    int
	class  roce.Class
	ecn    ecn

	requester
	responder
	sharing
}

// CreateRC implements [verbs.Device].
func (d *Device) CreateRC(c verbs.RCConfig) (verbs.RC, error) {
	s, ok := c.SRQ.(*srq)
	switch {
	case !ok:
		return nil, errors.New("an RC QP needs an SRQ of its own device")
	case c.SendDepth < 1 || c.SendDepth > maxSendDepth:
		return nil, fmt.Errorf("send depth %d is not from 1 to %d", c.SendDepth, maxSendDepth)
	case len(d.rcs) == maxQPs:
		return nil, fmt.Errorf("all %d QPs are in use", maxQPs)
	}
	q := &rc{device: d, srq: s, pkey: c.PKey}
	q.depth, q.timer.Owner, q.pacer.Owner = c.SendDepth, q, q
	// Counting on from a random start keeps late packets of old connections, even
	// of an earlier process, away from new ones.
	for q.qpn == 0 || q.qpn == verbs.MulticastQPN || d.rcs[q.qpn] != nil {
		d.nextQPN++
		q.qpn = roce.FirstRCQPN | d.nextQPN*verbs.MaxQueues%roce.FirstRCQPN | verbs.QPN(d.link.index)
	}
	d.rcs[q.qpn] = q
	return q, nil
}

func (q *rc) QPN() verbs.QPN { return q.qpn }

func (q *rc) Connect(p verbs.RCParams) error {
	if err := p.Validate(); err != nil {
		return err
	}
	port := q.device.port
	switch {
	case q.state != created:
		return errors.New("the QP has been connected before")
	case p.Path.MTU > port.MTU:
		return fmt.Errorf("path MTU %v is above the port's, %v", p.Path.MTU, port.MTU)
	}
	if err := q.device.link.Connect(p.RemoteQPN); err != nil {
		return err
	}
	q.state, q.params, q.peer, q.mtu = connected, p, p.Path.DGID.Addr(), p.Path.MTU.Bytes()
	q.class, q.ecn.capable = roce.ClassOf(p.Path), p.ECN
	q.host = q.device.hosts.acquire(q.peer)

	first := p.SendPSN.Add(0)
	q.unacked, q.high, q.tail = first, first, first
	q.retries, q.rnrRetries = p.Retry, p.RNRRetry
	q.rtt.init(p.AckTimeout.Duration(), p.Handshake)
	burst := port.Burst
	if p.Burst > 0 {
		burst = min(burst, p.Burst)
	}
	q.window.init(burst, q.mtu)
	q.expected = p.RecvPSN.Add(0)
	return nil
}

// Established implements [advice.Source].
func (q *rc) Established(handshake time.Duration) {
	if q.rtt.smoothed != 0 {
		return
	}
	was := q.rtt.timeout()
	q.rtt.init(q.rtt.minTimeout, handshake)
	if q.timer.Running() && q.rnr == flowing { // it has begun to send already
		q.timeoutAt = q.timeoutAt.Add(q.rtt.timeout() - was)
		q.device.timers.Set(&q.timer, q.timeoutAt)
	}
}

// toEngine reports whether the peer is an embedded engine too, as only those state
// a burst. All others get plain RC: no bitmap, no credits and no echo.
func (q *rc) toEngine() bool { return q.params.Burst > 0 }

// header starts a packet to the peer.
func (q *rc) header(op roce.Opcode, psn verbs.PSN) *roce.Header {
	q.device.out = roce.Header{Opcode: op, MigReq: true, PKey: q.pkey, DestQPN: q.params.RemoteQPN, PSN: psn, Class: q.class}
	return &q.device.out
}

func (q *rc) report(kind verbs.Kind, id uint64, status verbs.Status) {
	q.device.completions.Push(verbs.Completion{Kind: kind, QPN: q.qpn, ID: id, Status: status})
}

// fail enters the error state. The oldest send ends with status, and all other work as flushed.
func (q *rc) fail(status verbs.Status) {
	q.state = failed
	q.device.timers.Stop(&q.timer)
	q.device.paced.Stop(&q.pacer)
	for q.outOfOrder.Len() > 0 {
		q.advance()
	}
	for ; q.sends.Len() > 0; status = verbs.Flushed {
		q.report(verbs.Sent, q.sends.Pop().id, status)
	}
	if q.receiving {
		q.receiving = false
		q.report(verbs.Received, q.buffer.id, verbs.Flushed)
	}
}

func (q *rc) Close() {
	if q.state == closed {
		return
	}
	q.fail(verbs.Flushed)
	q.state = closed
	if q.host != nil {
		q.device.hosts.release(q.peer)
	}
	delete(q.device.rcs, q.qpn)
	q.device.lastRC = nil
	q.report(verbs.Closed, 0, verbs.Success)
}
