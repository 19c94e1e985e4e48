package rmpp

import (
	"encoding/binary"

	"github.com/ipoibd/ipoibd/fabric/mad"
)

const (
	version = 1
	// payloadAt is where the RMPP header ends, and its lengths count from.
	payloadAt  = 36
	payloadLen = mad.Len - payloadAt

	responseBit    = 0x80
	noResponseTime = 31 << 3
)

type kind uint8

const (
	kindData kind = iota + 1
	kindAck
	kindStop
	kindAbort
)

type flags uint8

const (
	flagActive flags = 1 << iota
	flagFirst
	flagLast
)

// status is the reason for a STOP or an ABORT.
type status uint8

const (
	statusNoResources status = 1
	statusTooSlow     status = 118
	statusBadLength   status = 119
	statusBadFirst    status = 120
	statusBadKind     status = 121
	statusBadWindow   status = 122
	statusBadSegment  status = 123
	statusBadStatus   status = 124
	statusBadVersion  status = 125
	statusRetries     status = 126
)

// header is the RMPP header.
type header struct {
	version uint8
	kind    kind
	flags   flags
	status  status
	segment uint32
	// length is the payload length in DATA, and the window's last segment in an ACK.
	length uint32
}

func readHeader(b []byte) header {
	return header{
		version: b[24], kind: kind(b[25]), flags: flags(b[26] & 7), status: status(b[27]),
		segment: binary.BigEndian.Uint32(b[28:]), length: binary.BigEndian.Uint32(b[32:]),
	}
}

// put writes h as an active header of our version.
func (h header) put(m *mad.MAD) {
	m[24], m[25], m[26], m[27] = version, byte(h.kind), noResponseTime|byte(h.flags|flagActive), byte(h.status)
	binary.BigEndian.PutUint32(m[28:], h.segment)
	binary.BigEndian.PutUint32(m[32:], h.length)
}

// Active reports whether a MAD belongs to a transfer.
func Active(b []byte) bool { return dataAt(b) != 0 && readHeader(b).flags&flagActive != 0 }

// dataAt returns the length of the headers that each segment repeats. It is 0 if
// b lacks them, or its class does not use RMPP.
func dataAt(b []byte) (n int) {
	const classSA, firstVendor, lastVendor = 0x03, 0x30, 0x4f
	switch {
	case len(b) < payloadAt:
	case b[1] == classSA:
		n = payloadAt + 20
	case b[1] >= firstVendor && b[1] <= lastVendor:
		n = payloadAt + 4
	}
	if len(b) < n {
		return 0
	}
	return n
}

// answer returns the headers of b, turned round to go back to its sender.
func answer(b []byte) (m mad.MAD) {
	copy(m[:], b[:dataAt(b)])
	m[3] ^= responseBit
	return m
}
