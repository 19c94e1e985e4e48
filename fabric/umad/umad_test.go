package umad

import (
	"errors"
	"testing"
	"unsafe"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/test/abi"
)

// Traffic is tested with package ibv, against the kernel's own MAD layer.

func TestABI(t *testing.T) {
	h := &abi.Header{Name: "infiniband/umad.h"}
	abi.Struct[header](h, "ib_user_mad_t")
	abi.Struct[madAddr](h, "ib_mad_addr_t")
	abi.Struct[portInfo](h, "umad_port_t")
	h.Equal("offsetof(ib_user_mad_t, data)", uint64(unsafe.Offsetof(packet{}.data)))
	h.Check(t)
}

func TestAddressIsInNetworkOrder(t *testing.T) {
	a := Address{
		QPN: 0x010203, QKey: 0x80010000, LID: 0x0405, SL: 6, PKeyIndex: 7,
		Global: true, GID: [16]byte{15: 8}, GIDIndex: 9, HopLimit: 10, TrafficClass: 11, FlowLabel: 0x0c0d0e,
	}
	m := a.c()
	if m.qpn != [4]byte{0, 1, 2, 3} || m.qkey != [4]byte{0x80, 1} || m.lid != [2]byte{4, 5} || m.flowLabel != [4]byte{0, 12, 13, 14} {
		t.Errorf("got %+v", m)
	}
	if got := m.address(); got != a {
		t.Errorf("read back %+v", got)
	}
}

func TestOpenRefuses(t *testing.T) {
	if _, err := Open(Config{Device: "absent", Port: 1, Class: 7, Version: 2}); !errors.Is(err, ErrUnavailable) {
		t.Errorf("an absent device gives %v", err)
	}
	if _, err := Open(Config{Device: "absent", Port: 1, Methods: []uint8{0x81}}); err == nil || errors.Is(err, ErrUnavailable) {
		t.Errorf("a response method gives %v", err)
	}
}

func TestOnlyPlainRequestsAwaitAResponse(t *testing.T) {
	for method, want := range map[mad.Method]bool{
		mad.MethodGet: true, mad.MethodDelete: true, mad.MethodReport: true,
		mad.MethodSend: false, mad.MethodReport.Response(): false,
	} {
		m := mad.New(mad.Header{Class: mad.ClassSA, Method: method})
		if takesResponse(m[:]) != want {
			t.Errorf("method %#x: want %v", method, want)
		}
		if m[26] = 1; takesResponse(m[:]) {
			t.Errorf("method %#x: an RMPP segment would block the next one's TID", method)
		}
	}
}
