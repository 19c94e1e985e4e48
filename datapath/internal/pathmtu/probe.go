package pathmtu

import "github.com/ipoibd/ipoibd/verbs"

// Probes travel in-band, like MADs. The first byte tells them apart: a MAD has its base version there, which is 1.
const (
	probeCode = 0x80
	replyCode = 0x81
)

// message is a probe, which is padded to fill a path MTU, or the reply that says that it has arrived.
type message struct {
	code byte
	mtu  verbs.MTU
	// passesMarks, in a reply, says that its sender gives the congestion marks of datagrams to their packets.
	passesMarks bool
}

// passesMarksBit is in the third byte, which may be missing.
const passesMarksBit = 0x01

func (m message) encode() []byte {
	if m.passesMarks {
		return []byte{m.code, byte(m.mtu), passesMarksBit}
	}
	return []byte{m.code, byte(m.mtu)}
}

func parse(payload []byte) (m message, ok bool) {
	if len(payload) < 2 {
		return m, false
	}
	m = message{payload[0], verbs.MTU(payload[1]), len(payload) > 2 && payload[2]&passesMarksBit != 0}
	return m, (m.code == probeCode || m.code == replyCode) && m.mtu.Valid()
}
