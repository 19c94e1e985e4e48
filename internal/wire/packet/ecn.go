package packet

import "github.com/ipoibd/ipoibd/verbs"

// v6ECNShift places the ECN field in the second byte of an IPv6 header. IPv4 has it at the end of that byte.
const v6ECNShift = 4

// ECN returns that field of p.
func (p IP) ECN() verbs.ECN {
	if p.Is4() {
		return verbs.ECNOf(p[1])
	}
	return verbs.ECNOf(p[1] >> v6ECNShift)
}

// MarkCongested passes on to p a mark from the header that it came in (RFC 6040 §4.2). A packet that is not
// ECN-capable stays as it is, where the RFC would drop it: cards send all their datagrams as capable.
func (p IP) MarkCongested() {
	switch {
	case p.ECN() == verbs.NotECT:
	case p.Is4():
		// The checksum is adjusted and not made anew, so a wrong one stays wrong (RFC 1624).
		before := be.Uint16(p)
		p[1] |= byte(verbs.CE)
		be.PutUint16(p[10:], ^fold(uint64(^be.Uint16(p[10:]))+uint64(^before)+uint64(be.Uint16(p))))
	default:
		p[1] |= byte(verbs.CE) << v6ECNShift
	}
}
