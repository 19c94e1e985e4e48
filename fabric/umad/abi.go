package umad

import (
	"encoding/binary"
	"sync"
	"syscall"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

var lib struct {
	openPort, closePort, getFD, register, registerOUI, send, recv, getPort, releasePort dl.Func
}

var load = sync.OnceValue(func() error {
	return dl.Load("libibumad.so.3", map[string]*dl.Func{
		"umad_open_port":    &lib.openPort,
		"umad_close_port":   &lib.closePort,
		"umad_get_fd":       &lib.getFD,
		"umad_register":     &lib.register,
		"umad_register_oui": &lib.registerOUI,
		"umad_get_port":     &lib.getPort,
		"umad_release_port": &lib.releasePort,
		"umad_send":         &lib.send,
		"umad_recv":         &lib.recv,
	})
})

// result reads the outcome of a call. A failure is a negated error number, but
// often a stock one, while errno holds what the kernel said.
func result(r uintptr, errno syscall.Errno) (uintptr, error) {
	switch n := dl.Int(r); {
	case n >= 0:
		return uintptr(n), nil
	case errno != 0:
		return 0, errno
	default:
		return 0, syscall.Errno(-n)
	}
}

const (
	minMAD = 36 // the common and RMPP headers, which the kernel always reads
	maxMAD = 256
	// jumboMAD is the most that can arrive, on Omni-Path. A MAD that did not fit
	// would stay at the head of the queue for ever.
	jumboMAD = 2048
)

type packet struct {
	header
	data [jumboMAD]byte
}

// header is ib_user_mad_t. The library fills in all but the address.
type header struct {
	_      uint32
	status uint32 `c:"status"` // not 0 if this is a MAD of ours that went unanswered
	_      [3]uint32
	addr   madAddr `c:"addr"`
}

// madAddr is ib_mad_addr_t. Its byte arrays are in network order.
type madAddr struct {
	qpn          [4]byte   `c:"qpn"`
	qkey         [4]byte   `c:"qkey"`
	lid          [2]byte   `c:"lid"`
	sl           uint8     `c:"sl"`
	_            uint8     // path bits
	global       bool      `c:"grh_present"`
	gidIndex     uint8     `c:"gid_index"`
	hopLimit     uint8     `c:"hop_limit"`
	trafficClass uint8     `c:"traffic_class"`
	gid          verbs.GID `c:"gid"`
	flowLabel    [4]byte   `c:"flow_label"`
	pkeyIndex    uint16    `c:"pkey_index"`
	_            [6]byte
}

// portInfo is umad_port_t. Its byte arrays are in network order.
type portInfo struct {
	device    [20]byte `c:"ca_name"`
	number    int32    `c:"portnum"`
	lid       uint32   `c:"base_lid"`
	_         uint32
	smLID     uint32 `c:"sm_lid"`
	smSL      uint32 `c:"sm_sl"`
	state     uint32 `c:"state"`
	_         [3]uint32
	prefix    [8]byte  `c:"gid_prefix"`
	guid      [8]byte  `c:"port_guid"`
	pkeyCount uint32   `c:"pkeys_size"`
	pkeys     uintptr  `c:"pkeys"`
	linkLayer [20]byte `c:"link_layer"`
}

func (a Address) c() madAddr {
	m := madAddr{
		sl:           a.SL,
		global:       a.Global,
		gidIndex:     a.GIDIndex,
		hopLimit:     a.HopLimit,
		trafficClass: a.TrafficClass,
		gid:          a.GID,
		pkeyIndex:    a.PKeyIndex,
	}
	binary.BigEndian.PutUint32(m.qpn[:], uint32(a.QPN))
	binary.BigEndian.PutUint32(m.qkey[:], uint32(a.QKey))
	binary.BigEndian.PutUint16(m.lid[:], uint16(a.LID))
	binary.BigEndian.PutUint32(m.flowLabel[:], a.FlowLabel)
	return m
}

func (m *madAddr) address() Address {
	return Address{
		QPN:          verbs.QPN(binary.BigEndian.Uint32(m.qpn[:])),
		QKey:         verbs.QKey(binary.BigEndian.Uint32(m.qkey[:])),
		LID:          verbs.LID(binary.BigEndian.Uint16(m.lid[:])),
		SL:           m.sl,
		PKeyIndex:    m.pkeyIndex,
		Global:       m.global,
		GID:          m.gid,
		GIDIndex:     m.gidIndex,
		HopLimit:     m.hopLimit,
		TrafficClass: m.trafficClass,
		FlowLabel:    binary.BigEndian.Uint32(m.flowLabel[:]),
	}
}
