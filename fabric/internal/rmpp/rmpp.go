// Package rmpp is the reliable multi-packet protocol, which carries a message of
// the SA's class or of a vendor's in many MADs.
//
// A message has the form that Linux's umad gives it: the common, RMPP and class
// headers once, and then all the data.
//
// An [Endpoint] does no I/O. Its one owner feeds it with Receive and Tick, and
// after any call drains NextMAD.
package rmpp

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/timer"
)

// Errors for the caller to count.
var (
	// ErrMalformed means a MAD that breaks the protocol. Its transfer has ended.
	ErrMalformed = errors.New("malformed RMPP segment")
	// ErrUnsegmented means data that is marked for RMPP, but has no segment number.
	// ibsim delivers the SA's tables so, cut to one MAD.
	ErrUnsegmented = errors.New("RMPP message was never segmented")
	// ErrStray means a MAD of no transfer, or beyond the window.
	ErrStray = errors.New("RMPP segment of no transfer")
	// ErrLimit means that a message met one of the [Limits].
	ErrLimit = errors.New("RMPP transfer is past a limit")
)

const (
	window = 64 // segments; a receiver has a bit for each

	ackWait    = 250 * time.Millisecond
	maxRetries = 8
	// silence outlasts three repeats by Linux, which waits 2 s for an ACK.
	silence  = 7 * time.Second
	lifetime = 40 * time.Second
	// linger is how long a finished transfer is acknowledged again.
	linger = 10 * time.Second

	maxFinished = 1024
	maxControls = 1024
)

// Limits bound an endpoint's memory.
type Limits struct {
	Message   int // bytes in a message that is received
	Transfers int // unfinished, both ways together
	Bytes     int // of data in those
}

// Stats describe an endpoint.
type Stats struct {
	Transfers, Bytes int // what [Limits] bounds

	Sent, Received, Failed uint64 // messages
	Timeouts               uint64 // waits for an ACK that ended in a repeat
}

// Endpoint sends and receives messages. P is the way to a peer, and must be equal
// for all MADs from that peer.
type Endpoint[P comparable] struct {
	limits Limits
	stats  Stats

	transfers map[key[P]]*transfer[P]
	timers    timer.Heap[*transfer[P]]
	finished  []*transfer[P] // oldest first
	ready     []*transfer[P] // with segments to send
	controls  ring.Ring[control[P]]
}

type control[P comparable] struct {
	to  P
	mad mad.MAD
}

type key[P comparable] struct {
	peer     P
	outgoing bool
	tid      uint64
	// The method is that of the data.
	class, classVersion, method uint8
}

// keyOf names the transfer whose data has the headers b.
func keyOf[P comparable](peer P, b []byte, outgoing bool) key[P] {
	k := key[P]{peer, outgoing, binary.BigEndian.Uint64(b[8:]), b[1], b[2], b[3]}
	if isRequest := k.method&responseBit == 0; isRequest == outgoing {
		k.tid &= 1<<32 - 1 // the transaction is ours, and the kernel replaces the top half of its ID
	}
	return k
}

// transfer is one message on its way, in either direction.
type transfer[P comparable] struct {
	key     key[P]
	message []byte // only the headers, once it is finished
	dataAt  int
	timer   timer.Timer[*transfer[P]]
	expires time.Time

	last  uint32 // the final segment; a receiver has 0 until that comes
	acked uint32
	limit uint32 // the last segment that the window allows

	sender
	receiver
}

func (t *transfer[P]) segmentLen() int { return mad.Len - t.dataAt }

// New returns an endpoint with no transfers.
func New[P comparable](limits Limits) *Endpoint[P] {
	return &Endpoint[P]{limits: limits, transfers: map[key[P]]*transfer[P]{}}
}

// Stats returns the counts so far.
func (e *Endpoint[P]) Stats() Stats { return e.stats }

// Receive handles a MAD that is [Active], and keeps no reference to it. It returns
// the message that the MAD completes, if any.
func (e *Endpoint[P]) Receive(now time.Time, from P, b []byte) ([]byte, error) {
	if !Active(b) {
		return nil, ErrMalformed
	}
	h, back := readHeader(b), answer(b)
	if h.segment == 0 && h.kind <= kindData {
		return nil, ErrUnsegmented
	}
	if len(b) != mad.Len {
		return nil, ErrMalformed
	}
	in, out := e.transfers[keyOf(from, b, false)], e.transfers[keyOf(from, back[:], true)]

	var fault status
	switch {
	case h.kind == kindStop || h.kind == kindAbort: // never answered, so two ends cannot trade them for ever
		if in == nil && out == nil {
			return nil, ErrStray
		}
		e.fail(in)
		e.fail(out)
		return nil, nil
	case h.version != version:
		fault = statusBadVersion
	case h.kind != kindData && h.kind != kindAck:
		fault = statusBadKind
	case h.status != 0:
		fault = statusBadStatus
	case h.kind == kindAck:
		return nil, e.receiveAck(now, out, h)
	case (h.segment == 1) != (h.flags&flagFirst != 0):
		fault = statusBadFirst
	default:
		return e.receiveData(now, in, from, h, b)
	}
	e.fail(in)
	e.fail(out)
	e.emit(from, back, header{kind: kindAbort, status: fault})
	return nil, ErrMalformed
}

// Tick runs the timers that are due.
func (e *Endpoint[P]) Tick(now time.Time) {
	for t, ok := e.timers.Expired(now); ok; t, ok = e.timers.Expired(now) {
		switch {
		case t.done:
			e.forget(t)
		case !t.key.outgoing || !now.Before(t.expires):
			e.abort(t, statusTooSlow)
		default:
			e.repeat(now, t)
		}
	}
}

// Deadline returns when Tick next has work, or the zero time for never.
func (e *Endpoint[P]) Deadline() time.Time { return e.timers.Deadline() }

// NextMAD takes a MAD that waits to be sent. Transfers take turns.
func (e *Endpoint[P]) NextMAD() (to P, m mad.MAD, ok bool) {
	if c, ok := e.controls.TryPop(); ok {
		return c.to, c.mad, true
	}
	return e.nextSegment()
}

// emit queues an ACK, STOP or ABORT. Timers make up for one that finds no room.
func (e *Endpoint[P]) emit(to P, m mad.MAD, h header) {
	if e.controls.Len() < maxControls {
		h.put(&m)
		e.controls.Push(control[P]{to, m})
	}
}

// tell sends the other end of t a header with no data.
func (e *Endpoint[P]) tell(t *transfer[P], h header) {
	m := answer(t.message)
	if t.key.outgoing {
		m[3] = t.key.method
	}
	e.emit(t.key.peer, m, h)
}

func (e *Endpoint[P]) hasRoom(transfers, bytes int) bool {
	return e.stats.Transfers+transfers <= e.limits.Transfers && e.stats.Bytes+bytes <= e.limits.Bytes
}

func (e *Endpoint[P]) open(now time.Time, k key[P], message []byte) *transfer[P] {
	t := &transfer[P]{key: k, message: message, dataAt: dataAt(message), expires: now.Add(lifetime), limit: 1}
	t.timer.Owner = t
	e.transfers[k] = t
	e.stats.Transfers++
	e.stats.Bytes += len(message) - t.dataAt
	return t
}

// wait sets t's timer, within its lifetime.
func (e *Endpoint[P]) wait(now time.Time, t *transfer[P], d time.Duration) {
	e.timers.Set(&t.timer, timer.Earliest(now.Add(d), t.expires))
}

// release stops counting t against the limits.
func (e *Endpoint[P]) release(t *transfer[P]) {
	e.stats.Transfers--
	e.stats.Bytes -= len(t.message) - t.dataAt
}

func (e *Endpoint[P]) close(t *transfer[P]) {
	e.release(t)
	e.timers.Stop(&t.timer)
	e.unready(t)
	delete(e.transfers, t.key)
}

// fail ends t, if there is one and it is unfinished.
func (e *Endpoint[P]) fail(t *transfer[P]) {
	if t != nil && !t.done {
		e.close(t)
		e.stats.Failed++
	}
}

func (e *Endpoint[P]) abort(t *transfer[P], why status) {
	h := header{kind: kindAbort, status: why}
	if why == statusNoResources {
		h.kind = kindStop
	}
	e.tell(t, h)
	e.fail(t)
}
