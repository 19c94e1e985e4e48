package mad

import (
	"bytes"
	"errors"
	"testing"

	"github.com/ipoibd/ipoibd/test/capture"
)

func TestCapturedHeaders(t *testing.T) {
	frames := capture.InfiniBand(t)
	m, err := Parse(capture.Payload(frames[6].Data))
	if err != nil {
		t.Fatal(err)
	}
	want := Header{Class: ClassCM, ClassVersion: 2, Method: MethodSend, TID: 0x10278648e9, Attribute: 0x10}
	if got := m.Header(); got != want {
		t.Errorf("frame 7 has header %+v, and tshark reads %+v", got, want)
	}
	for _, n := range []int{1, 2, 7, 8, 9, 32, 33} { // SM, CM and SA
		m, err := Parse(capture.Payload(frames[n-1].Data))
		if err != nil {
			t.Fatalf("frame %d: %v", n, err)
		}
		again := New(m.Header())
		copy(again.Data(), m.Data())
		if again != *m {
			t.Errorf("frame %d: got %x, want %x", n, again[:HeaderLen], m[:HeaderLen])
		}
	}
}

func TestHeaderLayout(t *testing.T) {
	h := Header{2, 3, 4, 0x0506, 0x0708, 0x090a0b0c0d0e0f10, 0x1112, 0x15161718}
	want := []byte{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 0, 0, 21, 22, 23, 24}
	m := New(h)
	if !bytes.Equal(m[:HeaderLen], want) || m.Header() != h {
		t.Errorf("wrote %v and read %+v", m[:HeaderLen], m.Header())
	}
}

func FuzzParse(f *testing.F) {
	m := New(Header{Class: ClassCM})
	f.Add(m[:])
	f.Add(m[:Len-1])
	f.Add(append(m[:], 0))
	f.Add(make([]byte, Len))
	f.Fuzz(func(t *testing.T, b []byte) {
		var want error
		if len(b) != Len {
			want = ErrLength
		} else if b[0] != 1 {
			want = ErrVersion
		}
		m, err := Parse(b)
		if !errors.Is(err, want) {
			t.Fatalf("got %v, want %v", err, want)
		}
		if err != nil {
			return
		}
		if again := New(m.Header()); !bytes.Equal(again[:18], b[:18]) || !bytes.Equal(again[20:HeaderLen], b[20:HeaderLen]) {
			t.Fatalf("header %x became %x", b[:HeaderLen], again[:HeaderLen])
		}
	})
}
