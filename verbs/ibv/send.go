package ibv

import (
	"unsafe"

	"github.com/ipoibd/ipoibd/verbs"
)

// signalEvery is the longest run of sends that one completion stands for. The
// last send of a chain is always signalled too, so none waits for a later one.
const signalEvery = 16

// sendQueue is the owner's record of one QP's sends. They are numbered from 0:
// those before done have completed, those before handed are with the card, and
// those before posted wait for Flush, and for room in the completion queue.
type sendQueue struct {
	dev    *device
	qp     uintptr
	qpn    verbs.QPN
	inline int

	ring                 []send
	done, handed, posted uint64
	due                  bool
}

type send struct {
	id   uint64
	sge  cSGE
	ah   uintptr
	qpn  verbs.QPN
	qkey verbs.QKey
}

func sgeOf(b verbs.Buffer) cSGE {
	return cSGE{addr: addressOf(unsafe.SliceData(b.Data)), length: uint32(len(b.Data)), lkey: b.Key}
}

// count returns how many entries describe the buffer. An empty one has none,
// because to some cards a length of 0 means 2 GiB.
func (s cSGE) count() int32 { return int32(min(s.length, 1)) }

func (q *sendQueue) at(number uint64) *send { return &q.ring[number%uint64(len(q.ring))] }

func (q *sendQueue) post(s send) error {
	d := q.dev
	switch {
	case d.lost:
		return verbs.ErrNotReady
	case q.posted-q.done == uint64(len(q.ring)):
		return verbs.ErrQueueFull
	case q.posted == 0:
		d.senders[q.qpn] = q
	}
	*q.at(q.posted) = s
	q.posted++
	if !q.due {
		q.due = true
		d.dueSends = append(d.dueSends, q)
	}
	return nil
}

func (q *sendQueue) flush() {
	d, s := q.dev, q.dev.scratch
	for q.due && q.handed < q.posted {
		n := min(int(q.posted-q.handed), batch, d.sendRoom)
		if n == 0 {
			return
		}
		d.sendRoom -= n
		for i := range n {
			post, wr := q.at(q.handed), &s.sends[i]
			s.sges[i] = post.sge
			wr.id, wr.opcode, wr.flags = workID(q.handed), opcodeSend, 0
			wr.sge, wr.numSGE = addressOf(&s.sges[i]), post.sge.count()
			wr.ah, wr.remoteQPN, wr.remoteQKey = post.ah, post.qpn, post.qkey
			wr.next = addressOf(wr) + unsafe.Sizeof(*wr)
			if length := int(post.sge.length); length > 0 && length <= q.inline {
				wr.flags |= sendInline
			}
			if (i+1)%signalEvery == 0 {
				wr.flags |= sendSignaled
			}
			q.handed++
		}
		s.sends[n-1].next = 0
		s.sends[n-1].flags |= sendSignaled
		if d.call.Int(d.ops.postSend, q.qp, addressOf(&s.sends), addressOf(&s.out)) != 0 {
			d.lose()
		}
	}
	q.due = false
}

// complete ends one send, and those before it. A QP works in order and reports
// a failure whether it was signalled or not, so they have succeeded. Before a
// flushed send that is not certain, since a driver may skip them as it flushes.
func (q *sendQueue) complete(number uint64, status verbs.Status) {
	before := verbs.Success
	if status == verbs.Flushed {
		before = verbs.Flushed
	}
	q.finish(number, before)
	q.finish(number+1, status)
}

// abandon ends every send, once the card can say no more about them.
func (q *sendQueue) abandon() {
	q.dev.sendRoom -= int(q.posted - q.handed)
	q.handed = q.posted
	q.finish(q.posted, verbs.Flushed)
}

func (q *sendQueue) finish(end uint64, status verbs.Status) {
	for ; q.done < end; q.done++ {
		q.dev.sendRoom++
		q.dev.report(verbs.Completion{Kind: verbs.Sent, Status: status, QPN: q.qpn, ID: q.at(q.done).id})
	}
}
