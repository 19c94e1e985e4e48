package packet

import "net/netip"

// FlowMultiplier is part of the wire format. It is chosen so that ports which
// are 1, 2 or 4 apart fall evenly on 2, 4, 8 or 16 workers.
const FlowMultiplier uint64 = 0xe364b39940bc5543

// FlowHash returns the hash of docs/internals/wire.md, which is the same in both directions.
// Fragments, and IPv6 packets with extension headers, hash by their addresses alone.
func (p IP) FlowHash() uint32 {
	var sum uint64
	protocol, ports := Protocol(p[6]), IPv6HeaderLen
	if p.Is4() {
		sum, protocol, ports = sumWords(p[12:20]), Protocol(p[9]), p.v4HeaderLen()
		if be.Uint16(p[6:])&(v4More|v4Offset) != 0 {
			protocol = fragment
		}
	} else {
		sum = sumWords(p[8:40])
	}
	if (protocol == TCP || protocol == UDP) && ports+4 <= len(p) {
		sum += uint64(be.Uint16(p[ports:])) + uint64(be.Uint16(p[ports+2:]))
	}
	return uint32(sum * FlowMultiplier >> 32)
}

// FlowHash returns the hash of the packets between a socket's two ends.
func FlowHash(a, b netip.AddrPort) uint32 {
	sum := sumWords(a.Addr().Unmap().AsSlice()) + sumWords(b.Addr().Unmap().AsSlice()) + uint64(a.Port()) + uint64(b.Port())
	return uint32(sum * FlowMultiplier >> 32)
}

func sumWords(b []byte) (sum uint64) {
	for ; len(b) >= 4; b = b[4:] {
		sum += uint64(be.Uint32(b))
	}
	return sum
}
