package rmpp

import (
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
)

type sender struct {
	sent    uint32 // the segment that left last
	retries int    // since the last progress
	queued  bool   // in Endpoint.ready
}

// Send starts to send a message, which the endpoint keeps. It does nothing if one
// with the same headers is on its way, as when a request has come twice.
func (e *Endpoint[P]) Send(now time.Time, to P, message []byte) error {
	at := dataAt(message)
	if at == 0 {
		return ErrMalformed
	}
	k := keyOf(to, message, true)
	if e.transfers[k] != nil {
		return nil
	}
	if !e.hasRoom(1, len(message)-at) {
		return ErrLimit
	}
	t := e.open(now, k, message)
	t.last = uint32(max(1, (len(message)-at+t.segmentLen()-1)/t.segmentLen()))
	e.resume(now, t)
	return nil
}

func (t *transfer[P]) maySend() bool { return t.sent < min(t.limit, t.last) }

// resume sends what the window allows, and waits for its ACK.
func (e *Endpoint[P]) resume(now time.Time, t *transfer[P]) {
	e.wait(now, t, ackWait)
	if !t.maySend() {
		e.unready(t)
	} else if !t.queued {
		e.ready, t.queued = append(e.ready, t), true
	}
}

func (e *Endpoint[P]) unready(t *transfer[P]) {
	if t.queued {
		e.ready, t.queued = slices.DeleteFunc(e.ready, func(u *transfer[P]) bool { return u == t }), false
	}
}

func (e *Endpoint[P]) nextSegment() (to P, m mad.MAD, ok bool) {
	if len(e.ready) == 0 {
		return to, m, false
	}
	t := e.ready[0]
	e.ready[0], e.ready = nil, e.ready[1:]
	t.sent++
	t.queued = t.maySend()
	if t.queued {
		e.ready = append(e.ready, t)
	}

	data, classHeader := t.message[t.dataAt:], t.dataAt-payloadAt
	copy(m[:], t.message[:t.dataAt])
	n := copy(m[t.dataAt:], data[int(t.sent-1)*t.segmentLen():])
	h := header{kind: kindData, segment: t.sent}
	if t.sent == 1 {
		h.flags, h.length = flagFirst, uint32(len(data)+int(t.last)*classHeader)
	}
	if t.sent == t.last {
		h.flags, h.length = h.flags|flagLast, uint32(n+classHeader)
	}
	h.put(&m)
	return t.key.peer, m, true
}

func (e *Endpoint[P]) receiveAck(now time.Time, t *transfer[P], h header) error {
	switch {
	case t == nil && h.segment == 0: // the peer is ready for a response that we have yet to send
	case t == nil:
		return ErrStray
	case h.length < h.segment:
		e.abort(t, statusBadWindow)
		return ErrMalformed
	case h.segment > min(t.limit, t.last):
		e.abort(t, statusBadSegment)
		return ErrMalformed
	case h.segment == t.last:
		if t.key.method&responseBit == 0 && mad.Method(t.key.method) != mad.MethodSend {
			e.tell(t, header{kind: kindAck, length: 1}) // opens the response's window
		}
		e.close(t)
		e.stats.Sent++
	case h.segment > t.acked || h.segment == t.acked && h.length > t.limit:
		t.acked, t.limit, t.sent, t.retries = h.segment, max(t.limit, h.length), max(t.sent, h.segment), 0
		e.resume(now, t)
	}
	return nil
}

// repeat goes back to the first segment that is not acknowledged.
func (e *Endpoint[P]) repeat(now time.Time, t *transfer[P]) {
	t.retries++
	if t.retries > maxRetries {
		e.abort(t, statusRetries)
		return
	}
	e.stats.Timeouts++
	// If the window is shut, an old segment draws the ACK that may open it.
	t.sent = min(t.acked, t.limit-1)
	e.resume(now, t)
}
