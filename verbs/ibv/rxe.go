package ibv

import (
	"unsafe"

	"github.com/ipoibd/ipoibd/verbs"
)

// Linux's rxe does not flush the SRQ buffer that a QP has half filled, so each
// connection that broke in mid-message would cost the SRQ a buffer for good. It
// does complete that buffer when the QP refuses a request, even after a reset.

// arrivals follows the PSN at which a QP's next message starts.
type arrivals struct {
	mtu  int
	next verbs.PSN
}

// noteArrival sees each completion of an SRQ buffer. One that was recovered counts as flushed.
func (d *device) noteArrival(c *verbs.Completion) {
	switch q := d.rcs.get(c.QPN); {
	case q == nil: // the device is lost
	case c.Status == verbs.Success:
		a := &q.arrivals
		a.next = a.next.Add(max(1, (c.Len+a.mtu-1)/a.mtu))
	case q.closing:
		c.Status = verbs.Flushed
	}
}

// midMessage reports whether a drained QP has taken packets beyond its last whole message.
func (q *rc) midMessage() bool {
	var attr cQPAttr
	var init cQPInitAttr
	err := status(lib.queryQP.Call(q.qp, uintptr(unsafe.Pointer(&attr)), attrRecvPSN, uintptr(unsafe.Pointer(&init))))
	return err == nil && attr.recvPSN != q.arrivals.next
}

// recoverBuffer connects a drained QP to itself, and has it ask for an RDMA WRITE,
// which none of our QPs allows. That request is a marker, and ends after the buffer.
func (q *rc) recoverBuffer() error {
	d := q.dev
	if err := q.modify(cQPAttr{state: stateReset}, 0); err != nil {
		return err
	}
	if err := q.toInit(0, 0, attrAccessFlags); err != nil {
		return err
	}
	self := verbs.Path{DGID: d.port.GID, MTU: verbs.MTU256}
	if err := q.connect(verbs.RCParams{Path: self, RemoteQPN: q.qpn, RNRTimer: 1, AckTimeout: d.port.AckTimeout}); err != nil {
		return err
	}
	return q.postMarker(opcodeWrite)
}
