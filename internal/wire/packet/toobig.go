package packet

// MaxTooBigLen is the size of the largest message that TooBig writes.
const MaxTooBigLen = MinIPv6MTU

const (
	icmpHeaderLen = 8
	maxICMPv4Len  = 576 // RFC 1812 §4.3.2.3

	icmpUnreachable         = 3
	icmpFragmentationNeeded = 4 // a code of icmpUnreachable
	icmpv6TooBig            = 2
	icmpv6FirstInformation  = 128
	icmpv6Redirect          = 137

	// icmpQueries has a bit for each ICMP type that is known not to be an error:
	// echo, router discovery, timestamp, information and address mask.
	icmpQueries = 1<<0 | 1<<8 | 1<<9 | 1<<10 | 1<<13 | 1<<14 | 1<<15 | 1<<16 | 1<<17 | 1<<18
	// Extended echo (RFC 8335).
	icmpExtendedEcho, icmpExtendedReply = 42, 43
)

// TooBig writes to buf the ICMP message that tells the sender of p to stay within
// mtu (RFC 1191 §4, RFC 4443 §3.2), and returns it. The message appears to come
// from p's destination, since the link has no IP address of its own. For IPv6 it
// reports at least MinIPv6MTU.
//
// It returns nil if p must not be answered or is within what would be reported.
// Only the caller can recognise a subnet's broadcast address, by the frame's MAC.
// buf holds MaxTooBigLen bytes and does not overlap p.
func (p IP) TooBig(buf []byte, mtu int) IP {
	if !p.Is4() {
		mtu = max(mtu, MinIPv6MTU)
	}
	if len(p) <= mtu || !p.mayDrawError() {
		return nil
	}
	if p.Is4() {
		return p.tooBigV4(buf, mtu)
	}
	const start = IPv6HeaderLen + icmpHeaderLen
	reply := PutIPv6Header(buf[:MinIPv6MTU], p.Dst(), p.Src(), ICMPv6)
	reply[IPv6HeaderLen], reply[IPv6HeaderLen+1] = icmpv6TooBig, 0
	be.PutUint32(reply[IPv6HeaderLen+4:], uint32(mtu))
	copy(reply[start:], p)
	reply.SetICMPv6Checksum(IPv6HeaderLen)
	return reply
}

func (p IP) tooBigV4(buf []byte, mtu int) IP {
	const start = IPv4HeaderLen + icmpHeaderLen
	const internetworkControl, ttl = 0xc0, 64
	reply := buf[:min(start+len(p), maxICMPv4Len)]
	clear(reply[:start])
	header, icmp := reply[:IPv4HeaderLen], reply[IPv4HeaderLen:]

	header[0], header[1] = 4<<4|IPv4HeaderLen/4, internetworkControl
	be.PutUint16(header[2:], uint16(len(reply)))
	be.PutUint16(header[6:], v4DontFragment) // so it needs no ID
	header[8], header[9] = ttl, byte(ICMP)
	copy(header[12:], p[16:20])
	copy(header[16:], p[12:16])
	setV4HeaderChecksum(header)

	icmp[0], icmp[1] = icmpUnreachable, icmpFragmentationNeeded
	be.PutUint16(icmp[6:], uint16(mtu))
	copy(icmp[icmpHeaderLen:], p)
	be.PutUint16(icmp[2:], Checksum(icmp))
	return reply
}

// mayDrawError applies RFC 1122 §3.2.2 and RFC 4443 §2.4 (e). The latter would
// allow too-big for multicast, but a group cannot be the source of the answer.
func (p IP) mayDrawError() bool {
	src, dst := p.Src(), p.Dst()
	oneToOne := (src.IsGlobalUnicast() || src.IsLinkLocalUnicast()) && (dst.IsGlobalUnicast() || dst.IsLinkLocalUnicast())
	t, ok := p.Transport()
	if !oneToOne || !ok {
		return false
	}
	message := p[t.Offset:]
	switch {
	case p.Is4() && t.Protocol == ICMP:
		return len(message) > 0 && (uint32(icmpQueries)>>message[0]&1 != 0 || message[0] == icmpExtendedEcho || message[0] == icmpExtendedReply)
	case !p.Is4() && t.Protocol == ICMPv6:
		return len(message) > 0 && message[0] >= icmpv6FirstInformation && message[0] != icmpv6Redirect
	}
	return true
}
