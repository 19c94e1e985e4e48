// Package pathmad encodes and decodes the messages of the path service: the SA's
// header and records, behind the OUI of a vendor's class. docs/internals/subnet.md has the layout.
package pathmad

import (
	"errors"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

// What marks a MAD as the service's.
const (
	Class   = mad.Class(0x4f)
	Version = 1
	// OUI is of the locally administered kind, which the IEEE gives to nobody.
	OUI = 0x024942
)

// Places in a message.
const (
	ouiAt    = 37
	headerAt = 40
	// DataAt is where the records start.
	DataAt = headerAt + samad.HeaderLen
)

var oui = [3]byte{OUI >> 16, OUI >> 8 & 0xff, OUI & 0xff}

// ErrMalformed means a message that is not the service's, or is cut short.
var ErrMalformed = errors.New("malformed MAD")

// Message is a request or a response.
type Message struct {
	samad.Message
	// Token, in a response, names the asker's subscription. 0 means none.
	Token uint32
}

// Bytes encodes m in the form that RMPP takes.
func (m Message) Bytes() []byte {
	b := mad.New(mad.Header{
		Class: Class, ClassVersion: Version,
		Method: m.Method, Status: uint16(m.Status), TID: m.TID, Attribute: m.Attribute, Modifier: m.Token,
	})
	copy(b[ouiAt:], oui[:])
	return append(m.Append(b[:headerAt]), m.Data...)
}

// MAD encodes m, of whose data 196 bytes fit.
func (m Message) MAD() (out mad.MAD) {
	copy(out[:], m.Bytes())
	return out
}

// Is reports whether b has the service's class, version and OUI.
func Is(b []byte) bool {
	return len(b) >= headerAt && b[0] == 1 && mad.Class(b[1]) == Class && b[2] == Version && [3]byte(b[ouiAt:]) == oui
}

// Header decodes the common header of a MAD or message of any length.
func Header(b []byte) mad.Header {
	var m mad.MAD
	copy(m[:mad.HeaderLen], b)
	return m.Header()
}

// Parse decodes a lone MAD, or what RMPP has assembled. The message shares its memory.
func Parse(b []byte) (Message, error) {
	if !Is(b) || len(b) < DataAt {
		return Message{}, ErrMalformed
	}
	h := Header(b)
	header, err := samad.ParseHeader(b[headerAt:])
	return Message{samad.Message{
		Method: h.Method, Status: samad.Status(h.Status), TID: h.TID, Attribute: h.Attribute, Header: header, Data: b[DataAt:],
	}, h.Modifier}, err
}

// Paths decodes the records of a table, be it the service's or the SA's.
func Paths(table samad.Message) ([]samad.PathRecord, error) {
	if len(table.Data) == 0 {
		return nil, nil
	}
	if table.Stride < samad.PathLen || len(table.Data)%table.Stride != 0 {
		return nil, ErrMalformed
	}
	records := make([]samad.PathRecord, len(table.Data)/table.Stride)
	for i := range records {
		records[i], _ = samad.ParsePath(table.Data[i*table.Stride:]) // the stride is long enough
	}
	return records, nil
}
