package rmpp

import (
	"bytes"
	"slices"
	"time"
)

type receiver struct {
	have     uint32 // segments received in order
	ahead    uint64 // bit n is segment have+1+n
	declared uint32 // the payload length in the first segment; 0 if the sender did not know
	done     bool
}

func (e *Endpoint[P]) receiveData(now time.Time, t *transfer[P], from P, h header, b []byte) ([]byte, error) {
	switch {
	case t == nil && h.segment != 1:
		return nil, ErrStray
	case t == nil:
		at := dataAt(b)
		segments := (int64(h.length) + payloadLen - 1) / payloadLen
		if !e.hasRoom(1, 0) || int64(at)+int64(h.length)-segments*int64(at-payloadAt) > int64(e.limits.Message) {
			e.emit(from, answer(b), header{kind: kindStop, status: statusNoResources})
			return nil, ErrLimit
		}
		t = e.open(now, keyOf(from, b, false), bytes.Clone(b[:at]))
		t.declared = h.length
	case t.done || h.segment <= t.acked:
		e.ack(t)
		return nil, nil
	case h.segment > t.limit:
		return nil, ErrStray
	}

	if h.segment > t.have && t.ahead&(1<<(h.segment-t.have-1)) == 0 {
		if err := e.store(t, h, b); err != nil {
			return nil, err
		}
		e.wait(now, t, silence)
	}
	if t.have == t.last {
		return e.finish(now, t)
	}
	// An ACK after a gap spares the sender from repeating what came before it.
	if t.have == t.limit || h.segment == t.limit || h.segment == t.last {
		e.ack(t)
	}
	return nil, nil
}

// store puts a new segment in its place.
func (e *Endpoint[P]) store(t *transfer[P], h header, b []byte) error {
	start, size := t.dataAt+int(h.segment-1)*t.segmentLen(), t.segmentLen()
	sound := t.last == 0 || h.segment < t.last
	if h.flags&flagLast != 0 {
		size = int(min(h.length, payloadLen+1)) - (t.dataAt - payloadAt)
		sound = t.last == 0 && size >= 0 && size <= t.segmentLen() && len(t.message) <= start
		t.last = h.segment
	}
	if !sound {
		e.abort(t, statusBadLength)
		return ErrMalformed
	}
	if more := start + size - len(t.message); more > 0 {
		if start+size > e.limits.Message || !e.hasRoom(0, more) {
			e.abort(t, statusNoResources)
			return ErrLimit
		}
		t.message = append(t.message, make([]byte, more)...)
		e.stats.Bytes += more
	}
	copy(t.message[start:start+size], b[t.dataAt:])
	t.ahead |= 1 << (h.segment - t.have - 1)
	for ; t.ahead&1 != 0; t.ahead >>= 1 {
		t.have++
	}
	return nil
}

func (e *Endpoint[P]) ack(t *transfer[P]) {
	t.acked, t.limit = t.have, t.have+window
	e.tell(t, header{kind: kindAck, segment: t.acked, length: t.limit})
}

// finish hands over the message, and keeps enough to answer a repeat.
func (e *Endpoint[P]) finish(now time.Time, t *transfer[P]) ([]byte, error) {
	message := t.message
	if payload := len(message) - t.dataAt + int(t.last)*(t.dataAt-payloadAt); t.declared != 0 && int64(payload) != int64(t.declared) {
		e.abort(t, statusBadLength)
		return nil, ErrMalformed
	}
	e.ack(t)
	e.release(t)
	e.stats.Received++
	t.message, t.done = bytes.Clone(message[:t.dataAt]), true
	e.timers.Set(&t.timer, now.Add(linger))
	e.finished = append(e.finished, t)
	if len(e.finished) > maxFinished {
		e.forget(e.finished[0])
	}
	return message, nil
}

// forget drops a finished transfer, which is nearly always the oldest.
func (e *Endpoint[P]) forget(t *transfer[P]) {
	i := slices.Index(e.finished, t)
	e.finished = slices.Delete(e.finished, i, i+1)
	e.timers.Stop(&t.timer)
	delete(e.transfers, t.key)
}
