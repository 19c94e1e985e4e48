package packet

// Segment writes to buf the nth of u's segments, from 0, as Linux would have made it.
func (u *Offloaded) Segment(buf []byte, n int) IP {
	from := u.Data + n*u.size
	to := min(from+u.size, len(u.IP))
	s := IP(buf[:u.Data+to-from])
	copy(s, u.IP[:u.Data])
	copy(s[u.Data:], u.IP[from:to])

	s.renumber(n)
	shorter, transport := len(u.IP)-len(s), s[u.Header:]
	if u.Kinds.Has(OffloadUDP) {
		be.PutUint16(transport[udpLengthAt:], uint16(len(transport)))
	} else {
		be.PutUint32(transport[4:], be.Uint32(transport[4:])+uint32(from-u.Data))
		if n > 0 {
			transport[tcpFlagsAt] &^= tcpCWR
		}
		if to < len(u.IP) {
			transport[tcpFlagsAt] &^= tcpFIN | tcpPSH
		}
	}
	shortenPseudoHeader(transport[u.ChecksumAt():], shorter)
	if u.Tunnel != 0 {
		s[u.Offload.Inner():].renumber(n)
		be.PutUint16(s[u.Tunnel+udpLengthAt:], uint16(len(s)-u.Tunnel))
	}
	if u.TunnelChecksum() {
		shortenPseudoHeader(s[u.Tunnel+UDPChecksumAt:], shorter)
	}
	u.finish(s)
	return s
}

// Finish makes an ordinary packet, in place, of one that stands for a single segment.
func (u *Offloaded) Finish() { u.finish(u.IP) }

// finish completes the checksums of a segment of u.
func (u *Offloaded) finish(s IP) {
	if u.TunnelChecksum() {
		// Once finished, the inner message will sum to the complement of its pseudo-header. So the data is read only once.
		inner := ^be.Uint16(s[u.Header+u.ChecksumAt():])
		putChecksum(s[u.Tunnel:], UDPChecksumAt, ^fold(sum(uint64(inner), s[u.Tunnel:u.Header])))
	}
	FinishChecksum(s[u.Header:], u.ChecksumAt())
}

// renumber gives the IP header of the nth segment its ID and length.
func (p IP) renumber(n int) {
	if p.Is4() {
		be.PutUint16(p[4:], be.Uint16(p[4:])+uint16(n))
	}
	p.SetLength()
}

// shortenPseudoHeader changes only the length in the sum that a checksum field holds. The addresses may be those of a routing header.
func shortenPseudoHeader(field []byte, by int) {
	be.PutUint16(field, fold(uint64(be.Uint16(field))+uint64(^uint16(by))))
}

// FinishChecksum completes the checksum of a message, whose field at the given
// offset holds the sum of the pseudo-header.
func FinishChecksum(message []byte, at int) { putChecksum(message, at, Checksum(message)) }

func putChecksum(message []byte, at int, c uint16) {
	if c == 0 && at != TCPChecksumAt {
		c = 0xffff // to UDP, zero means that there is none
	}
	be.PutUint16(message[at:], c)
}
