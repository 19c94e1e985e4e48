// Package mad frames InfiniBand management datagrams.
package mad

import (
	"encoding/binary"
	"errors"
)

// Sizes in bytes.
const (
	Len       = 256
	HeaderLen = 24
)

const baseVersion = 1

// Errors of [Parse].
var (
	ErrLength  = errors.New("MAD is not 256 bytes long")
	ErrVersion = errors.New("MAD has an unknown base version")
)

// MAD is a management datagram: the common header, then its class's data.
type MAD [Len]byte

// Class is a management class.
type Class uint8

// The classes in use.
const (
	ClassSA Class = 0x03 // subnet administration
	ClassCM Class = 0x07 // connection management
)

// Method is what a MAD asks of its receiver.
type Method uint8

// The requests. Send alone takes no response.
const (
	MethodGet      Method = 0x01
	MethodSet      Method = 0x02
	MethodSend     Method = 0x03
	MethodReport   Method = 0x06
	MethodGetTable Method = 0x12
	MethodDelete   Method = 0x15
)

const responseBit Method = 0x80

// IsResponse reports whether m answers a request.
func (m Method) IsResponse() bool { return m&responseBit != 0 }

// Response returns the method that answers m.
func (m Method) Response() Method {
	if m == MethodSet {
		m = MethodGet
	}
	return m | responseBit
}

// Attribute says, within a class, what the data is.
type Attribute uint16

// Header is the header that all classes share.
type Header struct {
	Class         Class
	ClassVersion  uint8
	Method        Method
	Status        uint16
	ClassSpecific uint16
	TID           uint64
	Attribute     Attribute
	Modifier      uint32
}

// New returns a MAD with header h and zero data.
func New(h Header) MAD {
	m := MAD{baseVersion, byte(h.Class), h.ClassVersion, byte(h.Method)}
	binary.BigEndian.PutUint16(m[4:], h.Status)
	binary.BigEndian.PutUint16(m[6:], h.ClassSpecific)
	binary.BigEndian.PutUint64(m[8:], h.TID)
	binary.BigEndian.PutUint16(m[16:], uint16(h.Attribute))
	binary.BigEndian.PutUint32(m[20:], h.Modifier)
	return m
}

// Parse returns a datagram's payload as a MAD, which shares its memory.
func Parse(payload []byte) (*MAD, error) {
	if len(payload) != Len {
		return nil, ErrLength
	}
	if payload[0] != baseVersion {
		return nil, ErrVersion
	}
	return (*MAD)(payload), nil
}

// Header decodes the common header.
func (m *MAD) Header() Header {
	return Header{
		Class:         Class(m[1]),
		ClassVersion:  m[2],
		Method:        Method(m[3]),
		Status:        binary.BigEndian.Uint16(m[4:]),
		ClassSpecific: binary.BigEndian.Uint16(m[6:]),
		TID:           binary.BigEndian.Uint64(m[8:]),
		Attribute:     Attribute(binary.BigEndian.Uint16(m[16:])),
		Modifier:      binary.BigEndian.Uint32(m[20:]),
	}
}

// Data returns the part of m that follows the common header.
func (m *MAD) Data() []byte { return m[HeaderLen:] }
