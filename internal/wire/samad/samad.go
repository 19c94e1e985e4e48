// Package samad encodes and decodes the MADs and records of subnet administration.
package samad

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/ipoibd/ipoibd/fabric/mad"
)

var be = binary.BigEndian

// Version is the class version.
const Version = 2

// Sizes and places in bytes.
const (
	// HeaderLen is the size of a [Header].
	HeaderLen    = 20
	headerOffset = 36 // past the common and RMPP headers
	dataOffset   = headerOffset + HeaderLen
)

// The attributes in use.
const (
	AttrNotice     mad.Attribute = 0x02
	AttrInformInfo mad.Attribute = 0x03
	AttrPath       mad.Attribute = 0x35
	AttrMember     mad.Attribute = 0x38
)

// Errors of the parsers.
var (
	ErrLength = errors.New("SA MAD or record has the wrong length")
	ErrClass  = errors.New("not a MAD of the SA's class and version")
)

// Mask has a bit for each component of a record that a request fills in.
type Mask uint64

// Header is what the SA's class puts before its records.
type Header struct {
	SMKey uint64
	// Stride is the distance between a table's records in bytes, a multiple of 8.
	Stride int
	Mask   Mask
}

// Append adds h to b.
func (h Header) Append(b []byte) []byte {
	b = be.AppendUint64(b, h.SMKey)
	b = be.AppendUint16(b, uint16(h.Stride/8))
	return be.AppendUint64(append(b, 0, 0), uint64(h.Mask))
}

// ParseHeader reads the header at the start of b.
func ParseHeader(b []byte) (Header, error) {
	if len(b) < HeaderLen {
		return Header{}, ErrLength
	}
	return Header{SMKey: be.Uint64(b), Stride: 8 * int(be.Uint16(b[8:])), Mask: Mask(be.Uint64(b[12:]))}, nil
}

// Record is the data of an attribute.
type Record interface {
	Attribute() mad.Attribute
	// Append adds the record to b, without padding.
	Append(b []byte) []byte
}

// Message is an SA MAD that is not part of an RMPP transfer.
type Message struct {
	Method    mad.Method
	Status    Status
	TID       uint64
	Attribute mad.Attribute
	Header
	// Data holds the record, and whatever follows it.
	Data []byte
}

// Request returns a message that carries r, and still lacks its TID.
func Request(method mad.Method, mask Mask, r Record) Message {
	return Message{Method: method, Attribute: r.Attribute(), Header: Header{Mask: mask}, Data: r.Append(nil)}
}

// MAD encodes m, of whose data 200 bytes fit.
func (m Message) MAD() mad.MAD {
	out := mad.New(mad.Header{
		Class: mad.ClassSA, ClassVersion: Version,
		Method: m.Method, Status: uint16(m.Status), TID: m.TID, Attribute: m.Attribute,
	})
	m.Append(out[:headerOffset])
	copy(out[dataOffset:], m.Data)
	return out
}

// Parse decodes a MAD, whose memory the message shares. The MAD may end with its
// record: only a real link pads what OpenSM sends to 256 bytes.
func Parse(payload []byte) (Message, error) {
	if len(payload) < dataOffset || len(payload) > mad.Len {
		return Message{}, ErrLength
	}
	var padded mad.MAD
	copy(padded[:], payload)
	if _, err := mad.Parse(padded[:]); err != nil {
		return Message{}, err
	}
	h := padded.Header()
	if h.Class != mad.ClassSA || h.ClassVersion != Version {
		return Message{}, ErrClass
	}
	header, err := ParseHeader(payload[headerOffset:])
	return Message{h.Method, Status(h.Status), h.TID, h.Attribute, header, payload[dataOffset:]}, err
}

// Status is the outcome of a request.
type Status uint16

// The outcomes.
const (
	OK               Status = 0
	Busy             Status = 0x0001
	Redirect         Status = 0x0002
	BadVersion       Status = 0x0004
	BadMethod        Status = 0x0008
	BadAttribute     Status = 0x000c
	BadValue         Status = 0x001c
	NoResources      Status = 0x0100
	InvalidRequest   Status = 0x0200
	NoRecords        Status = 0x0300
	TooManyRecords   Status = 0x0400
	InvalidGID       Status = 0x0500
	TooFewComponents Status = 0x0600
	Denied           Status = 0x0700
)

var statusNames = map[Status]string{
	OK:               "success",
	Busy:             "busy",
	Redirect:         "redirected",
	BadVersion:       "unsupported version",
	BadMethod:        "unsupported method",
	BadAttribute:     "unsupported attribute",
	BadValue:         "invalid value",
	NoResources:      "no resources",
	InvalidRequest:   "invalid request",
	NoRecords:        "no records",
	TooManyRecords:   "too many records",
	InvalidGID:       "invalid GID",
	TooFewComponents: "too few components",
	Denied:           "denied",
}

func (s Status) String() string {
	if name, ok := statusNames[s]; ok {
		return fmt.Sprintf("status 0x%04x, %s", uint16(s), name)
	}
	return fmt.Sprintf("status 0x%04x", uint16(s))
}

// Selector says how a request's MTU, rate or packet life is meant.
type Selector uint8

// The selectors. Answers have Exactly.
const (
	GreaterThan Selector = iota
	LessThan
	Exactly
	Best
)

func selected[T ~uint8](s Selector, value T) byte { return byte(s)<<6 | byte(value)&0x3f }

func selection[T ~uint8](b byte) (Selector, T) { return Selector(b >> 6), T(b & 0x3f) }

func bit(set bool) byte {
	if set {
		return 1
	}
	return 0
}

const (
	low20 = 1<<20 - 1
	low24 = 1<<24 - 1
)
