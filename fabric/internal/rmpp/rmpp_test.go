package rmpp

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
)

const (
	classSA, classVendor = 0x03, 0x4f
	getTable, tableResp  = 0x12, 0x92
	vendorData           = 216
	peer                 = 7
)

var (
	start = time.Unix(1e9, 0)
	roomy = Limits{Message: 1 << 20, Transfers: 16, Bytes: 4 << 20}
)

func message(class mad.Class, method mad.Method, tid uint64, size int) []byte {
	m := mad.New(mad.Header{Class: class, ClassVersion: 1, Method: method, TID: tid, Attribute: 0x35})
	b := slices.Concat(m[:dataAt(m[:])], make([]byte, size))
	_, _ = rand.NewChaCha8([32]byte{byte(tid)}).Read(b[payloadAt:])
	return b
}

// same compares two messages but for their RMPP headers and the top of their TIDs.
func same(a, b []byte) bool {
	return bytes.Equal(a[:8], b[:8]) && bytes.Equal(a[12:24], b[12:24]) && bytes.Equal(a[payloadAt:], b[payloadAt:])
}

func drain(e *Endpoint[int]) (all []mad.MAD) {
	for _, m, ok := e.NextMAD(); ok; _, m, ok = e.NextMAD() {
		all = append(all, m)
	}
	return all
}

func craft(method mad.Method, h header) []byte {
	m := mad.New(mad.Header{Class: classVendor, ClassVersion: 1, Method: method, TID: 1})
	h.put(&m)
	return m[:]
}

func first(length uint32) header {
	return header{kind: kindData, flags: flagFirst, segment: 1, length: length}
}

func data(segment uint32) header { return header{kind: kindData, segment: segment} }

func final(segment, length uint32) header {
	return header{kind: kindData, flags: flagLast, segment: segment, length: length}
}

// wantEnd requires that e's last word was a STOP or ABORT, and that it holds nothing.
func wantEnd(t *testing.T, e *Endpoint[int], why status) {
	t.Helper()
	out := drain(e)
	if h := readHeader(out[len(out)-1][:]); h.status != why || (h.kind == kindStop) != (why == statusNoResources) || h.kind < kindStop {
		t.Errorf("sent %+v, want status %d", h, why)
	}
	if s := e.Stats(); s.Transfers != 0 || s.Bytes != 0 || !e.Deadline().IsZero() {
		t.Errorf("still holds %+v", s)
	}
}

func TestBadData(t *testing.T) {
	for name, c := range map[string]struct {
		segments []header
		want     status
	}{
		"declared too long":       {[]header{first(1 << 31)}, statusNoResources},
		"grows too long":          {[]header{first(0), data(60)}, statusNoResources},
		"first flag missing":      {[]header{data(1)}, statusBadFirst},
		"first flag twice":        {[]header{first(0), {kind: kindData, flags: flagFirst, segment: 2}}, statusBadFirst},
		"shorter than declared":   {[]header{first(660), final(2, 220)}, statusBadLength},
		"longer than declared":    {[]header{first(300), final(2, 220)}, statusBadLength},
		"last above a MAD":        {[]header{first(0), final(2, 221)}, statusBadLength},
		"last below its header":   {[]header{first(0), final(2, 3)}, statusBadLength},
		"data after the last":     {[]header{first(0), final(3, 9), data(4)}, statusBadLength},
		"last before other data":  {[]header{first(0), data(4), final(3, 9)}, statusBadLength},
		"two lasts":               {[]header{first(0), final(4, 9), final(3, 9)}, statusBadLength},
		"unknown type":            {[]header{first(0), {kind: 9, segment: 2}}, statusBadKind},
		"data that has a status":  {[]header{first(0), {kind: kindData, segment: 2, status: 1}}, statusBadStatus},
		"only segment, no length": {[]header{{kind: kindData, flags: flagFirst | flagLast, segment: 1}}, statusBadLength},
	} {
		t.Run(name, func(t *testing.T) {
			e := New[int](Limits{Message: 4096, Transfers: 1, Bytes: 1 << 20})
			var err error
			for _, h := range c.segments {
				_, err = e.Receive(start, peer, craft(getTable, h))
			}
			if !errors.Is(err, ErrMalformed) && !errors.Is(err, ErrLimit) {
				t.Errorf("got %v", err)
			}
			wantEnd(t, e, c.want)
		})
	}
}

func TestBadAck(t *testing.T) {
	for want, h := range map[status]header{
		statusBadWindow:  {kind: kindAck, segment: 1},
		statusBadSegment: {kind: kindAck, segment: 2, length: 9},
	} {
		e := New[int](roomy)
		_ = e.Send(start, peer, message(classVendor, tableResp, 1, 1000))
		drain(e)
		if _, err := e.Receive(start, peer+1, craft(getTable, h)); !errors.Is(err, ErrStray) {
			t.Errorf("from another peer: %v", err)
		}
		if _, err := e.Receive(start, peer, craft(getTable, h)); !errors.Is(err, ErrMalformed) {
			t.Errorf("got %v", err)
		}
		wantEnd(t, e, want)
	}
}

func TestIgnoredInSilence(t *testing.T) {
	e := New[int](roomy)
	for want, inputs := range map[error][][]byte{
		ErrMalformed:   {nil, craft(getTable, first(0))[:39], craft(getTable, first(0))[:255]},
		ErrUnsegmented: {craft(tableResp, data(0)), craft(tableResp, header{})[:120]},
		ErrStray:       {craft(getTable, data(2)), craft(getTable, header{kind: kindAbort, status: 3})},
	} {
		for _, b := range inputs {
			if _, err := e.Receive(start, peer, b); !errors.Is(err, want) || len(drain(e)) != 0 {
				t.Errorf("%x: got %v, want %v and no answer", b, err, want)
			}
		}
	}
}

func TestSilentPeer(t *testing.T) {
	receiver, sender := New[int](roomy), New[int](roomy)
	_, _ = receiver.Receive(start, peer, craft(getTable, first(0)))
	receiver.Tick(start.Add(silence))
	wantEnd(t, receiver, statusTooSlow)

	_ = sender.Send(start, peer, message(classSA, tableResp, 1, 1000))
	for range maxRetries + 1 {
		if n := len(drain(sender)); n != 1 {
			t.Fatalf("sent %d segments into a window of 1", n)
		}
		sender.Tick(sender.Deadline())
	}
	wantEnd(t, sender, statusRetries)
}

func TestTricklingPeer(t *testing.T) {
	receiver, sender := New[int](roomy), New[int](roomy)
	_, _ = receiver.Receive(start, peer, craft(getTable, first(0)))
	_ = sender.Send(start, peer, message(classVendor, tableResp, 1, 1000*vendorData))
	for n := uint32(1); n <= uint32(lifetime/time.Second); n++ {
		if receiver.Stats().Transfers != 1 || sender.Stats().Transfers != 1 {
			t.Fatalf("gave up after %d s of progress", n)
		}
		now := start.Add(time.Duration(n) * time.Second)
		drain(sender)
		_, _ = receiver.Receive(now, peer, craft(getTable, data(n+1)))
		_, _ = sender.Receive(now, peer, craft(getTable, header{kind: kindAck, segment: n, length: n + 1}))
		receiver.Tick(now)
		sender.Tick(now)
	}
	wantEnd(t, receiver, statusTooSlow)
	wantEnd(t, sender, statusTooSlow)
}

func TestSendLimits(t *testing.T) {
	e := New[int](Limits{Transfers: 2, Bytes: 1000})
	for i, c := range []struct {
		tid  uint64
		size int
		want error
	}{{1, 600, nil}, {1, 600, nil}, {2, 401, ErrLimit}, {2, 400, nil}, {3, 0, ErrLimit}} {
		if err := e.Send(start, peer, message(classSA, tableResp, c.tid, c.size)); !errors.Is(err, c.want) {
			t.Errorf("message %d: got %v, want %v", i, err, c.want)
		}
	}
}

func TestFinishedTransfersAreBounded(t *testing.T) {
	e := New[int](roomy)
	only := craft(getTable, header{kind: kindData, flags: flagFirst | flagLast, segment: 1, length: 10})
	for from := range 3 * maxFinished {
		if got, err := e.Receive(start, from, only); len(got) != 46 {
			t.Fatalf("got %d bytes, %v", len(got), err)
		}
	}
	if len(e.transfers) != maxFinished || e.controls.Len() != maxControls {
		t.Errorf("holds %d transfers and %d ACKs", len(e.transfers), e.controls.Len())
	}
	if e.Tick(start.Add(linger)); len(e.transfers) != 0 {
		t.Errorf("holds %d transfers", len(e.transfers))
	}
}

// audit checks the books against what e really holds.
func audit(t interface{ Fatalf(string, ...any) }, e *Endpoint[int]) {
	var transfers, size int
	for _, x := range e.transfers {
		if !x.timer.Running() {
			t.Fatalf("a transfer has no timer")
		}
		if !x.done {
			transfers, size = transfers+1, size+len(x.message)-x.dataAt
		}
	}
	if transfers != e.stats.Transfers || size != e.stats.Bytes || !e.hasRoom(0, 0) {
		t.Fatalf("holds %d transfers of %d bytes; counted %+v, allowed %+v", transfers, size, e.stats, e.limits)
	}
}

// Each 13 bytes of input are a pause, a direction and an RMPP header.
func FuzzReceive(f *testing.F) {
	var seed []byte
	for _, h := range []header{first(450), data(2), final(3, 10)} {
		seed = append(append(seed, 0), craft(0, h)[24:payloadAt]...)
	}
	f.Add(seed)
	f.Add(append([]byte{1}, craft(0, header{kind: kindAck, segment: 1, length: 1 << 31})[24:payloadAt]...))
	f.Fuzz(func(t *testing.T, input []byte) {
		e, now := New[int](Limits{Message: 4096, Transfers: 3, Bytes: 6000}), start
		_ = e.Send(now, 0, message(classVendor, getTable, 1, 1000))
		for ; len(input) >= 13; input = input[13:] {
			now = now.Add(time.Duration(input[0]>>3) * 50 * time.Millisecond)
			b := craft(mad.Method(getTable|input[0]<<7), header{})
			copy(b[24:], input[1:13])
			if got, _ := e.Receive(now, int(input[0]>>1&3), b); len(got) > e.limits.Message {
				t.Fatalf("delivered %d bytes", len(got))
			}
			e.Tick(now)
			drain(e)
			audit(t, e)
		}
		if e.Tick(now.Add(lifetime)); len(e.transfers) != 0 {
			t.Fatalf("%d transfers outlived their time", len(e.transfers))
		}
	})
}
