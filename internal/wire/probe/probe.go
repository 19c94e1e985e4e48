// Package probe is the question that `ipoibd doctor --peer` asks an embedded engine, and its answer.
//
// Both are RoCEv2 datagrams for QP 0. That QP belongs to InfiniBand's subnet management and
// no RoCE port has it, so whoever does not know probes drops them.
package probe

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	qkey verbs.QKey = 0x69706264 // "ipbd"

	// HeaderLen is the BTH and the DETH.
	HeaderLen = roce.BTHLen + 8
	// MinSize is the least payload of a question, and that of an answer that is not padded.
	MinSize = 128
	// MaxPKeys is how many partitions an answer has room for.
	MaxPKeys = (MinSize - pkeysAt) / 2

	refusalSize = 32
	tokenAt     = 8
	addrAt      = 16
	selfAt      = 32
	pkeysAt     = 48
)

// What the first byte of the payload says.
const (
	kindQuestion = 1 + iota
	kindAnswer
	kindRefusal
)

const (
	flagPadded = 1 // of a question
	flagIntact = 1 // of an answer, as is the next
	flagListed = 2
)

// ErrMalformed is for a packet that is not the message that was asked for.
var ErrMalformed = errors.New("malformed probe")

var be = binary.BigEndian

// Way says where an answer is to go.
type Way uint8

// The ways. All but the first are those of the link's own packets, which a firewall takes for new flows.
const (
	ToSourcePort Way = iota
	ToRoCEPort
	ToGroup
)

// Question asks whether the sender would be heard in a partition.
type Question struct {
	PKey  verbs.PKey
	Token uint64
	Way   Way
	// Target is the one host that is to answer a question to a group. Without it all do.
	Target netip.Addr
	// Size is that of the payload, from MinSize to 4096. With Padded, the answer is as large.
	Size   int
	Padded bool
}

// Answer is what an engine says. With Refused, only Token and Seen are set.
type Answer struct {
	Token   uint64
	Refused bool
	// Seen is the question's source as it arrived, and Self the engine's own address.
	Seen netip.AddrPort
	Self netip.Addr
	// Intact says that the question's ICRC was right.
	Intact bool
	// Listed says that the asker gets unicast copies of the partition's multicast.
	Listed bool
	MTU    verbs.MTU
	// PKeys are the engine's in the partitions that let the asker in. That of the question comes first.
	PKeys []verbs.PKey
}

// Is reports whether a UDP payload claims to be a probe.
func Is(packet []byte) bool {
	return len(packet) >= HeaderLen+refusalSize+roce.ICRCLen && packet[0] == byte(roce.UDSend) &&
		be.Uint32(packet[4:])&uint32(verbs.MulticastQPN) == 0 && verbs.QKey(be.Uint32(packet[roce.BTHLen:])) == qkey
}

// Seal returns the UDP payload of a datagram between two endpoints. Its payload is a multiple of four bytes.
func Seal(from, to netip.AddrPort, h roce.Header, payload []byte) []byte {
	var icrc roce.ICRC
	icrc.SetFlow(from, to)
	h.Opcode, h.MigReq = roce.UDSend, true
	headers := h.Append(nil, len(payload))
	sum := icrc.Sum(0, headers, payload)
	return binary.LittleEndian.AppendUint32(append(headers, payload...), sum)
}

func seal(from, to netip.AddrPort, pkey verbs.PKey, payload []byte) []byte {
	return Seal(from, to, roce.Header{PKey: pkey, QKey: qkey}, payload)
}

// open returns the P_Key and the payload of a probe. It leaves the ICRC unchecked, as NAT is to be found.
func open(packet []byte) (verbs.PKey, []byte, error) {
	if !Is(packet) {
		return 0, nil, ErrMalformed
	}
	var h roce.Header
	payload, err := h.Parse(packet[:len(packet)-roce.ICRCLen])
	if err != nil || len(payload) < refusalSize || len(payload)%4 != 0 {
		return 0, nil, ErrMalformed
	}
	return h.PKey, payload, nil
}

// Packet returns the question as a UDP payload.
func (q Question) Packet(from, to netip.AddrPort) []byte {
	b := make([]byte, max(q.Size, MinSize))
	b[0], b[2] = kindQuestion, byte(q.Way)
	if q.Padded {
		b[1] = flagPadded
	}
	be.PutUint64(b[tokenAt:], q.Token)
	putAddr(b[addrAt:], q.Target)
	return seal(from, to, q.PKey, b)
}

// ParseQuestion reads a UDP payload.
func ParseQuestion(packet []byte) (Question, error) {
	pkey, b, err := open(packet)
	if err != nil || b[0] != kindQuestion || len(b) < MinSize || len(b) > verbs.MTU4096.Bytes() || Way(b[2]) > ToGroup {
		return Question{}, ErrMalformed
	}
	return Question{PKey: pkey, Token: be.Uint64(b[tokenAt:]), Way: Way(b[2]), Target: addrIn(b[addrAt:]), Size: len(b), Padded: b[1]&flagPadded != 0}, nil
}

// payload returns the answer, padded to size unless it is a refusal.
func (a *Answer) payload(size int) []byte {
	b := make([]byte, size)
	b[0] = kindRefusal
	be.PutUint16(b[4:], a.Seen.Port())
	be.PutUint64(b[tokenAt:], a.Token)
	putAddr(b[addrAt:], a.Seen.Addr())
	if a.Refused {
		return b[:refusalSize]
	}
	pkeys := a.PKeys[:min(len(a.PKeys), MaxPKeys)]
	b[0], b[2], b[3] = kindAnswer, byte(a.MTU), byte(len(pkeys))
	if a.Intact {
		b[1] |= flagIntact
	}
	if a.Listed {
		b[1] |= flagListed
	}
	putAddr(b[selfAt:], a.Self)
	for i, key := range pkeys {
		be.PutUint16(b[pkeysAt+2*i:], uint16(key))
	}
	return b
}

// ParseAnswer reads a UDP payload.
func ParseAnswer(packet []byte) (Answer, error) {
	_, b, err := open(packet)
	if err != nil {
		return Answer{}, err
	}
	a := Answer{Token: be.Uint64(b[tokenAt:]), Refused: b[0] == kindRefusal, Seen: netip.AddrPortFrom(addrIn(b[addrAt:]), be.Uint16(b[4:]))}
	if a.Refused {
		return a, nil
	}
	if b[0] != kindAnswer || len(b) < MinSize || !verbs.MTU(b[2]).Valid() || b[3] == 0 || b[3] > MaxPKeys {
		return Answer{}, ErrMalformed
	}
	a.Self, a.MTU, a.Intact, a.Listed = addrIn(b[selfAt:]), verbs.MTU(b[2]), b[1]&flagIntact != 0, b[1]&flagListed != 0
	for i := range int(b[3]) {
		a.PKeys = append(a.PKeys, verbs.PKey(be.Uint16(b[pkeysAt+2*i:])))
	}
	return a, nil
}

// putAddr writes an address as a GID, and none as zeros.
func putAddr(b []byte, a netip.Addr) {
	if a.IsValid() {
		*(*[16]byte)(b) = a.As16()
	}
}

func addrIn(b []byte) netip.Addr {
	if a := netip.AddrFrom16([16]byte(b)); !a.IsUnspecified() {
		return a.Unmap()
	}
	return netip.Addr{}
}
