package ibv

import (
	"errors"
	"fmt"
	"slices"
	"time"
	"unsafe"

	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// markerSlots is the room that a send queue keeps for draining.
	markerSlots = 1
	// drainLimit is how long a closing QP waits for each of the card's answers.
	drainLimit = 2 * time.Second
)

type rc struct {
	queuePair
	receiving bool // it has reached RTR, so it may have taken buffers from the SRQ
	connected bool
	failed    bool
	closing   bool
	arrivals  arrivals // on rxe only

	lastWQE, drained signal
}

// signal is fired by the owner, any number of times, for a draining goroutine.
type signal chan struct{}

func (s signal) fire() {
	select {
	case s <- struct{}{}:
	default:
	}
}

func (d *device) CreateRC(c verbs.RCConfig) (verbs.RC, error) {
	shared, ok := c.SRQ.(*srq)
	if !ok || shared.dev != d {
		return nil, errors.New("an RC QP needs an SRQ of its own device")
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	init := cQPInitAttr{qpType: qpTypeRC, srq: shared.handle, maxSendWR: uint32(c.SendDepth + markerSlots)}
	qp, err := d.createQP(init, c.SendDepth, c.PKey, 0)
	if err != nil {
		return nil, err
	}
	q := &rc{queuePair: qp, lastWQE: make(signal, 1), drained: make(signal, 1)}
	d.rcs.put(q.qpn, q)
	return q, nil
}

func (q *rc) Connect(p verbs.RCParams) error {
	d := q.dev
	if err := p.Validate(); err != nil {
		return err
	}
	switch {
	case q.closing:
		return verbs.ErrNotReady
	case q.receiving:
		return fmt.Errorf("QP %v is connected already", q.qpn)
	case p.Path.MTU > d.port.MTU:
		return fmt.Errorf("path MTU %v is above the %v of %s", p.Path.MTU, d.port.MTU, d.port.Name)
	}
	if err := d.enter(); err != nil {
		return err
	}
	defer d.leave()
	q.arrivals = arrivals{mtu: p.Path.MTU.Bytes(), next: p.RecvPSN}
	err := q.connect(p)
	q.connected = err == nil
	return err
}

// connect moves the QP from Init to RTS.
func (q *rc) connect(p verbs.RCParams) error {
	path, err := q.dev.addressVector(p.Path)
	if err != nil {
		return err
	}
	attr := cQPAttr{
		state:     stateRTR,
		ah:        path,
		pathMTU:   uint32(p.Path.MTU),
		remoteQPN: p.RemoteQPN,
		recvPSN:   p.RecvPSN,
		rnrTimer:  p.RNRTimer.Code(),
	}
	if err := q.modify(attr, attrAV|attrPathMTU|attrRemoteQPN|attrRecvPSN|attrRNRTimer|attrMaxDestRdAtomic); err != nil {
		return err
	}
	q.receiving = true
	attr = cQPAttr{state: stateRTS, sendPSN: p.SendPSN, timeout: p.AckTimeout, retry: p.Retry, rnrRetry: p.RNRRetry}
	return q.modify(attr, attrSendPSN|attrTimeout|attrRetry|attrRNRRetry|attrMaxRdAtomic)
}

func (q *rc) PostSend(id uint64, b verbs.Buffer) error {
	if !q.connected || q.closing {
		return verbs.ErrNotReady
	}
	return q.post(send{id: id, sge: sgeOf(b)})
}

// stopped hears that the QP is in the error state, and whether it has taken its
// last buffer from the SRQ. A card may say either more than once.
func (q *rc) stopped(lastWQE bool) {
	if lastWQE {
		q.lastWQE.fire()
	}
	if !q.failed && !q.closing {
		q.failed = true
		q.dev.report(verbs.Completion{Kind: verbs.Failed, QPN: q.qpn})
	}
}

// Close hands the card's QP to a goroutine. The owner posts nothing more to it,
// and only passes on the events and completions that the goroutine waits for.
func (q *rc) Close() {
	d := q.dev
	if q.closing || d.enter() != nil {
		return
	}
	defer d.leave()
	q.closing, q.due = true, false
	drain := q.receiving && !d.lost
	d.background.Go(func() {
		if drain {
			q.drain()
		}
		// Only a dead card refuses this. Closing the context releases the QP then.
		_ = d.inKernel(q.release)
		d.mailbox.send(q.closed)
	})
}

// drain waits until the owner has polled all that the QP will ever complete:
// destroying it sooner would drop those completions, and their SRQ buffers with
// them. This is the procedure of the InfiniBand specification's section 10.3.1.
// After the last WQE event nothing more enters the completion queue, so a marker
// that is posted then, and flushed, comes out behind everything else.
func (q *rc) drain() {
	d := q.dev
	if d.inKernel(func() error { return q.modify(cQPAttr{state: stateError}, 0) }) != nil {
		return
	}
	d.await(q.lastWQE)
	if d.inKernel(func() error { return q.postMarker(opcodeSend) }) != nil || !d.await(q.drained) {
		return
	}
	if d.rxe && q.midMessage() && d.inKernel(q.recoverBuffer) == nil {
		d.await(q.drained)
	}
}

// postMarker posts an empty request, whose completion fires drained.
func (q *rc) postMarker(opcode uint32) error {
	marker, bad := cSendWR{id: markerWork, opcode: opcode, flags: sendSignaled}, uintptr(0)
	return status(q.dev.ops.postSend.Call(q.qp, uintptr(unsafe.Pointer(&marker)), uintptr(unsafe.Pointer(&bad))))
}

func (d *device) inKernel(call func() error) error {
	d.blocking <- struct{}{}
	defer func() { <-d.blocking }()
	return call()
}

// await reports whether s was fired in time.
func (d *device) await(s signal) bool {
	select {
	case <-s:
		return true
	case <-d.closed:
	case <-time.After(drainLimit):
	}
	return false
}

// closed is the owner's part of Close, once the card's QP is gone.
func (q *queuePair) closed() {
	d := q.dev
	d.reapAll()
	q.abandon()
	delete(d.senders, q.qpn)
	d.room.give(1, q.entries)
	d.report(verbs.Completion{Kind: verbs.Closed, QPN: q.qpn})
	d.retired = append(d.retired, q.qpn)
}

// forgetRetired frees the numbers of closed QPs, whose last word has been heard.
func (d *device) forgetRetired() {
	for _, qpn := range d.retired[:d.heard] {
		d.rcs.remove(qpn, d.rcs.get(qpn))
		d.uds.remove(qpn, d.uds.get(qpn))
	}
	d.retired, d.heard = slices.Delete(d.retired, 0, d.heard), 0
}
