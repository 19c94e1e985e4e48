package ibv

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

// inlineSizes are tried in turn, since a card tells its limit only by refusing.
// The first holds a TCP ACK over IPv6 with all its options.
var inlineSizes = [...]uint32{128, 64, 0}

// controlledQKey marks the Q_Keys that Linux lets only a privileged process give to a QP.
const controlledQKey verbs.QKey = 1 << 31

// queuePair is what RC and UD QPs have in common.
type queuePair struct {
	sendQueue
	entries int // of the completion queue, set aside for its receives and its marker
}

func (q *queuePair) QPN() verbs.QPN { return q.qpn }

// createQP makes a QP in the Init state, whose own sends may be depth of the
// maxSendWR in init. A UD QP gets qkey.
func (d *device) createQP(init cQPInitAttr, depth int, pkey verbs.PKey, qkey verbs.QKey) (queuePair, error) {
	if depth < 1 || depth > d.port.MaxSendDepth {
		return queuePair{}, fmt.Errorf("a send queue on %s holds 1 to %d messages, not %d", d.port.Name, d.port.MaxSendDepth, depth)
	}
	pkeyIndex, err := d.sysfs.pkeyIndex(pkey)
	if err != nil {
		return queuePair{}, fmt.Errorf("%s: %w", d.port.Name, err)
	}
	q, err := d.reserveQP(init, depth)
	if err != nil {
		return queuePair{}, err
	}
	mask := uintptr(attrAccessFlags)
	if init.qpType == qpTypeUD {
		mask = attrQKey
	}
	if err := q.toInit(pkeyIndex, qkey, mask); err != nil {
		q.discard()
		return queuePair{}, err
	}
	return q, nil
}

// reserveQP is createQP as far as the Reset state.
func (d *device) reserveQP(init cQPInitAttr, depth int) (queuePair, error) {
	q := queuePair{sendQueue{dev: d, ring: make([]send, depth)}, int(init.maxSendWR+init.maxRecvWR) - depth}
	if err := d.room.take(1, q.entries); err != nil {
		return queuePair{}, fmt.Errorf("%s: %w", d.port.Name, err)
	}
	if err := q.create(init); err != nil {
		q.discard()
		return queuePair{}, err
	}
	return q, nil
}

// toInit moves the QP from Reset to Init. mask is attrQKey for UD, and attrAccessFlags for RC.
func (q *queuePair) toInit(pkeyIndex uint16, qkey verbs.QKey, mask uintptr) error {
	return q.modify(cQPAttr{state: stateInit, pkeyIndex: pkeyIndex, port: uint8(q.dev.info.Number), qkey: qkey}, attrPKeyIndex|attrPort|mask)
}

func (q *queuePair) create(init cQPInitAttr) (err error) {
	d := q.dev
	init.sendCQ, init.recvCQ, init.maxSendSGE = d.cq, d.cq, 1
	for _, inline := range inlineSizes {
		attempt := init
		attempt.maxInline, q.inline = inline, int(inline)
		q.qp, err = object(lib.createQP.Call(d.pd, uintptr(unsafe.Pointer(&attempt))))
		if !errors.Is(err, unix.EINVAL) {
			break
		}
	}
	if err != nil {
		return pinError("creating a queue pair", ringBytes(init), err)
	}
	if err := checkMemlock(0); err != nil {
		return fmt.Errorf("creating a queue pair: %w", err)
	}
	q.qpn = dl.Pointer[cQP](q.qp).qpn

	// A card may reuse a number at once, while the owner has yet to see the Closed
	// event of its last holder. Keeping this QP for a moment gets us another.
	if d.rcs.get(q.qpn) != nil || d.uds.get(q.qpn) != nil {
		early := q.qp
		return errors.Join(q.create(init), destroy(lib.destroyQP, "a queue pair", early))
	}
	return nil
}

// modify moves the QP to attr.state, and sets the fields in mask.
func (q *queuePair) modify(attr cQPAttr, mask uintptr) error {
	if err := status(lib.modifyQP.Call(q.qp, uintptr(unsafe.Pointer(&attr)), attrState|mask)); err != nil {
		name := map[uint32]string{stateReset: "RESET", stateInit: "INIT", stateRTR: "RTR", stateRTS: "RTS", stateError: "ERR"}[attr.state]
		if mask&attrQKey != 0 && attr.qkey&controlledQKey != 0 && errors.Is(err, unix.EPERM) {
			return fmt.Errorf("the Q_Key %#x has its high bit set, which needs CAP_NET_RAW: grant that outside any user namespace, "+
				"or have the subnet manager give the partition a Q_Key below %#x", attr.qkey, controlledQKey)
		}
		return fmt.Errorf("moving QP %v to %s: %w", q.qpn, name, err)
	}
	return nil
}

// release destroys the QP, once.
func (q *queuePair) release() error {
	err := destroy(lib.destroyQP, "a queue pair", q.qp)
	if err == nil {
		q.qp = 0
	}
	return err
}

// discard undoes the making of a QP that nobody has seen.
func (q *queuePair) discard() {
	_ = q.release()
	q.dev.room.give(1, q.entries)
}
