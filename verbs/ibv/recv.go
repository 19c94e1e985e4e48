package ibv

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

// recvQueue is the owner's record of the buffers in an SRQ or a UD QP. They are
// consumed in any order, so each has a slot that its work ID names.
type recvQueue struct {
	dev     *device
	handle  uintptr
	postTo  dl.Func
	qpn     verbs.QPN // 0 for an SRQ
	depth   int
	closing bool

	base    workID // 0 until the first post
	slots   []recv
	free    []uint32
	pending []uint32 // for the next Flush
}

type recv struct {
	id     uint64
	buffer verbs.Buffer
	posted bool
}

func (q *recvQueue) PostRecv(id uint64, b verbs.Buffer) error {
	d := q.dev
	if d.lost || q.closing {
		return verbs.ErrNotReady
	}
	if q.base == 0 {
		at := slices.Index(d.receivers, nil)
		if at < 0 {
			at, d.receivers = len(d.receivers), append(d.receivers, nil)
		}
		q.base, d.receivers[at] = recvWork|workID(at)<<32, q
	}
	var slot uint32
	switch last := len(q.free) - 1; {
	case last >= 0:
		slot, q.free = q.free[last], q.free[:last]
	case len(q.slots) < q.depth:
		slot, q.slots = uint32(len(q.slots)), append(q.slots, recv{})
	default:
		return verbs.ErrQueueFull
	}
	q.slots[slot] = recv{id: id, buffer: b, posted: true}
	if len(q.pending) == 0 {
		d.dueRecvs = append(d.dueRecvs, q)
	}
	q.pending = append(q.pending, slot)
	return nil
}

func (q *recvQueue) flush() {
	d, s := q.dev, q.dev.scratch
	for rest := q.pending; len(rest) > 0 && !d.lost; {
		n := min(len(rest), batch)
		for i, slot := range rest[:n] {
			s.sges[i] = sgeOf(q.slots[slot].buffer)
			s.recvs[i] = cRecvWR{
				id:     q.base | workID(slot),
				next:   addressOf(&s.recvs[i]) + unsafe.Sizeof(cRecvWR{}),
				sge:    addressOf(&s.sges[i]),
				numSGE: s.sges[i].count(),
			}
		}
		s.recvs[n-1].next = 0
		if d.call.Int(q.postTo, q.handle, addressOf(&s.recvs), addressOf(&s.out)) != 0 {
			d.lose()
		}
		rest = rest[n:]
	}
	q.pending = q.pending[:0]
}

func (q *recvQueue) complete(wc *cWC) {
	slot := uint32(wc.id)
	r := &q.slots[slot]
	if !r.posted {
		return
	}
	c := verbs.Completion{Kind: verbs.Received, Status: verbs.Status(wc.status), QPN: wc.qpn, ID: r.id}
	if c.Status == verbs.Success {
		c.Len = int(wc.length)
		if q.qpn != 0 {
			c.Len -= verbs.GRHLen
			c.From = source(q.dev.port.LinkLayer, wc, (*[verbs.GRHLen]byte)(r.buffer.Data))
		}
	}
	if q.dev.rxe && q.qpn == 0 {
		q.dev.noteArrival(&c)
	}
	*r = recv{}
	q.free = append(q.free, slot)
	q.dev.report(c)
}

// abandon returns every buffer, once the card can say no more about them.
func (q *recvQueue) abandon() {
	for slot := range q.slots {
		q.complete(&cWC{id: workID(slot), status: uint32(verbs.Flushed), qpn: q.qpn})
	}
}

// stop has the queue hand nothing more to the card.
func (q *recvQueue) stop() { q.closing, q.pending = true, nil }

// forget frees the queue's place among the receivers. No completion of it may be left.
func (q *recvQueue) forget() {
	if at := slices.Index(q.dev.receivers, q); at >= 0 {
		q.dev.receivers[at] = nil
	}
}

type srq struct {
	recvQueue
	id uint64
}

func (d *device) CreateSRQ(depth int, id uint64) (verbs.SRQ, error) {
	if d.port.MaxSRQDepth == 0 {
		return nil, fmt.Errorf("%s has no shared receive queues: use another device", d.port.Name)
	}
	if depth < 1 || depth > d.port.MaxSRQDepth {
		return nil, fmt.Errorf("an SRQ on %s holds 1 to %d buffers, not %d", d.port.Name, d.port.MaxSRQDepth, depth)
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	if err := d.room.take(0, depth); err != nil {
		return nil, err
	}
	init := cSRQInitAttr{attr: cSRQAttr{maxWR: uint32(depth), maxSGE: 1}}
	handle, err := object(lib.createSRQ.Call(d.pd, uintptr(unsafe.Pointer(&init))))
	if err != nil {
		d.room.give(0, depth)
		return nil, pinError("creating an SRQ", depth*entryBytes, err)
	}
	s := &srq{recvQueue{dev: d, handle: handle, postTo: d.ops.postSRQRecv, depth: depth}, id}
	d.srqs.put(handle, s)
	return s, nil
}

func (s *srq) Arm(limit int) error {
	if limit < 0 || limit >= s.depth {
		return fmt.Errorf("SRQ limit %d is not below the depth, %d", limit, s.depth)
	}
	s.flush() // or the card would count too few
	if s.dev.lost || s.closing {
		return verbs.ErrNotReady
	}
	attr := cSRQAttr{limit: uint32(limit)}
	if err := status(lib.modifySRQ.Call(s.handle, uintptr(unsafe.Pointer(&attr)), srqAttrLimit)); err != nil {
		return fmt.Errorf("ibv_modify_srq: %w", err)
	}
	return nil
}

func (s *srq) Destroy() {
	d := s.dev
	if s.closing || d.enter() != nil {
		return
	}
	defer d.leave()
	s.stop()
	s.forget()
	d.srqs.remove(s.handle, s)
	d.room.give(0, s.depth)
	d.background.Go(func() { _ = d.inKernel(s.release) }) // only a dead card refuses
}

func (s *srq) release() error { return destroy(lib.destroySRQ, "an SRQ", s.handle) }
