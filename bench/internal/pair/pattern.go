package pair

import (
	"bytes"
	"math/rand/v2"
)

// Messages are overlapping stretches of one pattern that both ends know, and a
// message's sequence number says where it starts. So the sender writes nothing
// and needs little memory, and the receiver still sees a message that is lost,
// repeated, out of order or another QP's. A QP counts from its first PSN.
const (
	patternStarts = 4093 // a prime, so that no queue's depth is a multiple
	patternLen    = patternStarts*cacheLine + maxMessage
	// checkedLen is how much of each end of a message is compared.
	checkedLen = 16
)

type pattern []byte

// newPattern fills patternLen bytes of b.
func newPattern(b []byte) pattern {
	_, _ = rand.NewChaCha8([32]byte{}).Read(b[:patternLen]) // it cannot fail
	return b
}

// message returns the first size bytes of message number seq.
func (p pattern) message(seq uint64, size int) []byte {
	return p[seq%patternStarts*cacheLine:][:size]
}

// matches reports whether got is message number seq.
func (p pattern) matches(got []byte, seq uint64, size int) bool {
	want, n := p.message(seq, size), min(size, checkedLen)
	return len(got) == size && bytes.Equal(got[:n], want[:n]) && bytes.Equal(got[size-n:], want[size-n:])
}
