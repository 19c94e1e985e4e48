package bridge

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	paceSlots        = 64
	minPace, maxPace = 500 * time.Millisecond, 8 * time.Second
)

// Pacer spaces the questions that packets give rise to. The waits of one question
// double from minPace to maxPace, and all together get paceSlots every minPace.
type Pacer [paceSlots]struct {
	question uint64
	at       time.Time
	wait     time.Duration
}

// Allow reports whether a question may be asked now, and takes it that it will.
func (p *Pacer) Allow(now time.Time, question uint64) bool {
	s := &p[question%paceSlots]
	switch since := now.Sub(s.at); {
	case since < minPace, s.question == question && since < s.wait:
		return false
	case s.question == question && since < 2*s.wait:
		s.wait = min(2*s.wait, maxPace)
	default:
		s.wait = minPace
	}
	s.question, s.at = question, now
	return true
}

// Digest spreads pairs of addresses over the slots of a small table.
func Digest(ip netip.Addr, mac packet.MAC) (h uint64) {
	var b [24]byte
	*(*[16]byte)(b[:]), *(*packet.MAC)(b[16:]) = ip.As16(), mac
	for at := 0; at < len(b); at += 8 {
		h = (h ^ binary.BigEndian.Uint64(b[at:])) * 0x9e3779b97f4a7c15
		h ^= h >> 32
	}
	return h
}
