// Package roce reads and writes InfiniBand transport headers as RoCEv2 carries them.
package roce

import (
	"encoding/binary"
	"errors"
	"math"

	"github.com/ipoibd/ipoibd/verbs"
)

// UDPPort is where all RoCEv2 packets go, answers included.
const UDPPort = 4791

// Lengths on the wire.
const (
	BTHLen       = 12
	ICRCLen      = 4
	MaxHeaderLen = BTHLen + dethLen + immediateLen

	dethLen      = 8
	aethLen      = 4
	immediateLen = 4
)

// Errors of [Header.Parse].
var (
	ErrMalformed = errors.New("malformed transport header")
	ErrOpcode    = errors.New("opcode is not a SEND or an acknowledgement")
)

// Opcode is a packet's transport and operation.
type Opcode uint8

// The opcodes that are understood.
const (
	SendFirst         Opcode = 0x00
	SendMiddle        Opcode = 0x01
	SendLast          Opcode = 0x02
	SendLastImmediate Opcode = 0x03
	SendOnly          Opcode = 0x04
	SendOnlyImmediate Opcode = 0x05
	Acknowledge       Opcode = 0x11
	UDSend            Opcode = 0x64
	UDSendImmediate   Opcode = 0x65
)

type traits uint8

const (
	starts traits = 1 << iota
	ends
	hasDETH
	hasAETH
	hasImmediate
	known
)

var opcodes = [256]traits{
	SendFirst:         known | starts,
	SendMiddle:        known,
	SendLast:          known | ends,
	SendLastImmediate: known | ends | hasImmediate,
	SendOnly:          known | starts | ends,
	SendOnlyImmediate: known | starts | ends | hasImmediate,
	Acknowledge:       known | hasAETH,
	UDSend:            known | starts | ends | hasDETH,
	UDSendImmediate:   known | starts | ends | hasDETH | hasImmediate,
}

// SendOpcode returns the opcode of an RC packet by its place in its message.
func SendOpcode(first, last bool) Opcode {
	switch {
	case first && last:
		return SendOnly
	case first:
		return SendFirst
	case last:
		return SendLast
	}
	return SendMiddle
}

// Starts reports whether the packet begins a message.
func (o Opcode) Starts() bool { return opcodes[o]&starts != 0 }

// Ends reports whether the packet completes a message.
func (o Opcode) Ends() bool { return opcodes[o]&ends != 0 }

// IsDatagram reports whether the packet is for a UD QP.
func (o Opcode) IsDatagram() bool { return opcodes[o]&hasDETH != 0 }

// Syndrome is what an acknowledgement says.
type Syndrome uint8

// Syndromes, besides those of [RNRNak].
const (
	Ack                Syndrome = 0x1f // with no credit count, as a receiver on an SRQ sends it
	NakSequence        Syndrome = 0x60
	NakInvalidRequest  Syndrome = 0x61
	NakAccess          Syndrome = 0x62
	NakRemoteOperation Syndrome = 0x63

	rnrNak Syndrome = 0x20
)

// RNRNak returns the syndrome that asks a sender to wait for t.
func RNRNak(t verbs.RNRTimer) Syndrome { return rnrNak | Syndrome(t.Code()) }

// AckWithCredits returns the ACK that grants the most credits up to n.
func AckWithCredits(n int) Syndrome {
	s := Ack - 1
	for s > 0 && s.Credits() > n {
		s--
	}
	return s
}

// Credits returns what an ACK grants: 0, 1, 2, 3, 4, 6, 8, 12 and so on to 32768, or no limit.
func (s Syndrome) Credits() int {
	switch {
	case s >= Ack:
		return math.MaxInt
	case s < 2:
		return int(s)
	}
	return int(2+s&1) << (s/2 - 1)
}

// IsAck reports whether s is an ACK, with any credit count.
func (s Syndrome) IsAck() bool { return s <= Ack }

// RNRTimer returns the wait that s asks for, if it is an RNR NAK.
func (s Syndrome) RNRTimer() (verbs.RNRTimer, bool) {
	return verbs.RNRTimerFromCode(uint8(s)), s&^0x1f == rnrNak
}

// Header is a packet's base transport header (BTH), and the extended headers
// that its opcode calls for.
type Header struct {
	Opcode    Opcode
	Solicited bool
	MigReq    bool
	AckReq    bool
	BECN      bool // packets in the other direction have met congestion
	PKey      verbs.PKey
	DestQPN   verbs.QPN
	PSN       verbs.PSN

	QKey   verbs.QKey // DETH
	SrcQPN verbs.QPN  // DETH

	Syndrome Syndrome // AETH
	MSN      uint32   // AETH: messages completed, modulo 2^24

	Immediate uint32

	// Class is for the headers beneath, which a link makes. Append and Parse leave it out.
	Class Class
}

// Class is what decides a packet's queue at each hop. The ICRC covers none of it.
type Class struct {
	TrafficClass uint8 // IPv4's TOS
	Priority     uint8
}

// ClassOf returns the class of a path's packets, which are not ECN-capable. As on a card, the SL's low bits are the priority.
func ClassOf(p verbs.Path) Class {
	return Class{p.TrafficClass, p.SL & verbs.MaxPriority}.With(verbs.NotECT)
}

// With returns c with another ECN field.
func (c Class) With(ecn verbs.ECN) Class {
	c.TrafficClass = verbs.TrafficClassOf(verbs.DSCPOf(c.TrafficClass), ecn)
	return c
}

const (
	low24        = 1<<24 - 1
	solicitedBit = 0x80
	migReqBit    = 0x40
	versionBits  = 0x0f
	ackReqBit    = 1 << 31
	becnBit      = 1 << 30 // in the word of the destination QPN
)

// Pad returns how many bytes follow a payload of n to make it a multiple of four.
func Pad(n int) int { return -n & 3 }

// Append appends the headers of a packet with payloadLen bytes of payload.
func (h *Header) Append(b []byte, payloadLen int) []byte {
	be := binary.BigEndian
	flags, qpn, psn := byte(Pad(payloadLen))<<4, uint32(h.DestQPN)&low24, uint32(h.PSN)&low24
	if h.Solicited {
		flags |= solicitedBit
	}
	if h.MigReq {
		flags |= migReqBit
	}
	if h.AckReq {
		psn |= ackReqBit
	}
	if h.BECN {
		qpn |= becnBit
	}
	b = be.AppendUint16(append(b, byte(h.Opcode), flags), uint16(h.PKey))
	b = be.AppendUint32(be.AppendUint32(b, qpn), psn)

	t := opcodes[h.Opcode]
	if t&hasDETH != 0 {
		b = be.AppendUint32(be.AppendUint32(b, uint32(h.QKey)), uint32(h.SrcQPN)&low24)
	}
	if t&hasAETH != 0 {
		b = be.AppendUint32(b, uint32(h.Syndrome)<<24|h.MSN&low24)
	}
	if t&hasImmediate != 0 {
		b = be.AppendUint32(b, h.Immediate)
	}
	return b
}

// Parse fills h from a packet that runs from the BTH to the end of the padding,
// and returns the payload.
func (h *Header) Parse(b []byte) ([]byte, error) {
	be := binary.BigEndian
	if len(b) < BTHLen || len(b)%4 != 0 || b[1]&versionBits != 0 {
		return nil, ErrMalformed
	}
	t := opcodes[b[0]]
	if t&known == 0 {
		return nil, ErrOpcode
	}
	pad, psn := int(b[1]>>4&3), be.Uint32(b[8:])
	if len(b) < t.headerLen()+pad {
		return nil, ErrMalformed
	}
	*h = Header{
		Opcode:    Opcode(b[0]),
		Solicited: b[1]&solicitedBit != 0,
		MigReq:    b[1]&migReqBit != 0,
		AckReq:    psn&ackReqBit != 0,
		BECN:      be.Uint32(b[4:])&becnBit != 0,
		PKey:      verbs.PKey(be.Uint16(b[2:])),
		DestQPN:   verbs.QPN(be.Uint32(b[4:]) & low24),
		PSN:       verbs.PSN(psn & low24),
	}
	b = b[BTHLen:]
	if t&hasDETH != 0 {
		h.QKey, h.SrcQPN, b = verbs.QKey(be.Uint32(b)), verbs.QPN(be.Uint32(b[4:])&low24), b[dethLen:]
	}
	if t&hasAETH != 0 {
		h.Syndrome, h.MSN, b = Syndrome(b[0]), be.Uint32(b)&low24, b[aethLen:]
	}
	if t&hasImmediate != 0 {
		h.Immediate, b = be.Uint32(b), b[immediateLen:]
	}
	return b[:len(b)-pad], nil
}

func (t traits) headerLen() int {
	n := BTHLen
	if t&hasDETH != 0 {
		n += dethLen
	}
	if t&hasAETH != 0 {
		n += aethLen
	}
	if t&hasImmediate != 0 {
		n += immediateLen
	}
	return n
}
