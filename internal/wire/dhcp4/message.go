package dhcp4

import (
	"encoding/binary"
	"iter"
	"math"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

var be = binary.BigEndian

const (
	serverPort   = 67
	clientPort   = 68
	udpHeaderLen = 8
)

// Where a message's fields start (RFC 2131 §2).
const (
	atOp      = 0
	atHtype   = 1
	atHlen    = 2
	atXID     = 4
	atFlags   = 10
	atCiaddr  = 12
	atGiaddr  = 24
	atChaddr  = 28
	atSname   = 44
	atFile    = 108
	atCookie  = 236
	atOptions = 240
)

// Their values.
const (
	opRequest = 1
	opReply   = 2

	htypeEthernet   = 1
	htypeInfiniBand = 32

	flagBroadcast = 0x80 // in the first byte
	magicCookie   = 0x63825363
)

// Options (RFC 2132), and their values.
const (
	optionPad      = 0
	optionOverload = 52
	optionType     = 53
	optionClientID = 61
	optionEnd      = 255

	overloadFile  = 1
	overloadSname = 2

	typeDecline = 4
	typeRelease = 7
)

// message is a BOOTP or DHCP message, at least up to its cookie.
type message []byte

// find returns the message in ip, which is IPv4 and UDP, if it is a request to a
// server's port or a reply to a client's. Of a first fragment it returns the start.
func find(ip packet.IP) (m message, whole bool) {
	t, ok := ip.Transport()
	udp := ip[t.Offset:]
	if !ok || len(udp) < udpHeaderLen+atCookie {
		return nil, false
	}
	m = message(udp[udpHeaderLen:])
	if port := be.Uint16(udp[2:]); port == serverPort && m[atOp] == opRequest || port == clientPort && m[atOp] == opReply {
		return m, !t.Fragment
	}
	return nil, false
}

func (m message) xid() uint32        { return be.Uint32(m[atXID:]) }
func (m message) chaddr() packet.MAC { return packet.MAC(m[atChaddr:]) }
func (m message) relayed() bool      { return be.Uint32(m[atGiaddr:]) != 0 }
func (m message) hasAddress() bool   { return be.Uint32(m[atCiaddr:]) != 0 }
func (m message) broadcast() bool    { return m[atFlags]&flagBroadcast != 0 }

func (m message) isEthernet() bool {
	return m[atHtype] == htypeEthernet && int(m[atHlen]) == len(packet.MAC{})
}

func (m message) setBroadcast(on bool) {
	m[atFlags] &^= flagBroadcast
	if on {
		m[atFlags] |= flagBroadcast
	}
}

func (m message) setClient(xid uint32, htype byte, chaddr []byte) {
	be.PutUint32(m[atXID:], xid)
	m[atHtype], m[atHlen] = htype, byte(len(chaddr))
	clear(m[atChaddr:atSname])
	copy(m[atChaddr:], chaddr)
}

// option is a code, a length and a value.
type option []byte

// optionsIn yields the options of one field, up to its end mark if it has one.
// One that runs past the field is yielded as nil, and is the last.
func optionsIn(field []byte) iter.Seq[option] {
	return func(yield func(option) bool) {
		for len(field) > 0 && field[0] != optionEnd {
			if field[0] == optionPad {
				field = field[1:]
				continue
			}
			if len(field) < 2 || len(field) < 2+int(field[1]) {
				yield(nil)
				return
			}
			size := 2 + int(field[1])
			if !yield(field[:size]) {
				return
			}
			field = field[size:]
		}
	}
}

// fields returns those that hold options, in the order in which they are read
// (RFC 2131 §4.1). The others are nil.
func (m message) fields() (fields [3][]byte) {
	if len(m) < atOptions || be.Uint32(m[atCookie:]) != magicCookie {
		return fields
	}
	fields[0] = m[atOptions:]
	for o := range optionsIn(fields[0]) {
		if len(o) != 3 || o[0] != optionOverload {
			continue
		}
		if o[2]&overloadFile != 0 {
			fields[1] = m[atFile:atCookie]
		}
		if o[2]&overloadSname != 0 {
			fields[2] = m[atSname:atFile]
		}
	}
	return fields
}

// read returns the message's type, which is 0 for BOOTP, and its client identifier,
// whose parts (RFC 3396) it joins in buf. It fails if an option is cut short.
func (m message) read(buf []byte) (kind byte, id []byte, ok bool) {
	id = buf[:0]
	for _, field := range m.fields() {
		for o := range optionsIn(field) {
			switch {
			case o == nil:
				return 0, id, false
			case o[0] == optionClientID:
				id = append(id, o[2:]...)
			case o[0] == optionType && len(o) > 2:
				kind = o[2]
			}
		}
	}
	return kind, id, true
}

// appendWithID appends m, which has a type, with id in place of its client identifier.
// That fits one option, or is empty for none. The message uses up its padding before
// it grows, and never shrinks.
func (m message) appendWithID(out, id []byte) []byte {
	start := len(out)
	out = append(out, m...)
	fields := message(out[start:]).fields()
	for _, field := range fields[1:] {
		for o := range optionsIn(field) {
			if o[0] == optionClientID {
				clear(o)
			}
		}
	}
	out = out[:start+atOptions]
	// Some want the type first, and a relay's option must stay last (RFC 3046 §2.1).
	for o := range optionsIn(m[atOptions:]) {
		if o[0] != optionClientID {
			out = append(out, o...)
		}
		if len(id) > 0 {
			out = append(append(out, optionClientID, byte(len(id))), id...)
			id = nil
		}
	}
	out = append(out, optionEnd)
	for len(out)-start < len(m) {
		out = append(out, optionPad)
	}
	return out
}

// intact reports whether the lengths and checksums of ip, which holds m, are right.
// New checksums must not bless a damaged packet.
func intact(ip packet.IP, m message) bool {
	at := len(ip) - len(m) - udpHeaderLen
	udp := ip[at:]
	return packet.Checksum(ip[:at]) == 0 && int(be.Uint16(udp[4:])) == len(udp) &&
		(be.Uint16(udp[6:]) == 0 || ip.TransportChecksum(packet.UDP, at) == 0)
}

// seal sets the lengths and checksums of ip, which holds m.
func seal(ip packet.IP, m message) {
	at := len(ip) - len(m) - udpHeaderLen
	udp := ip[at:]
	be.PutUint16(udp[4:], uint16(len(udp)))
	be.PutUint16(udp[6:], 0)
	sum := ip.TransportChecksum(packet.UDP, at)
	if sum == 0 {
		sum = math.MaxUint16 // since 0 says that there is none
	}
	be.PutUint16(udp[6:], sum)
	ip.SetLength()
}
