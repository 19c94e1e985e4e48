package srq

import "encoding/binary"

// seq is a TCP sequence number, which compares modulo 2^32 (RFC 9293, 3.4).
type seq uint32

func (s seq) after(t seq) bool { return int32(s-t) > 0 }

// within reports whether s is in the range from first to last, both included.
func (s seq) within(first, last seq) bool { return s-first <= last-first }

type tcpFlags uint8

const (
	flagFIN tcpFlags = 0x01
	flagSYN tcpFlags = 0x02
	flagRST tcpFlags = 0x04
	flagACK tcpFlags = 0x10
)

const (
	noScale  = -1
	maxScale = 14 // RFC 7323, 2.3

	// The MSS of a SYN that names none (RFC 9293, 3.7.1).
	defaultMSS4 = 536
	defaultMSS6 = 1220
	// minMSS is the least that Linux honours.
	minMSS = 48
)

// endpoint is an address, with IPv4 in its mapped form, and a port.
type endpoint struct {
	addr [16]byte
	port uint16
}

// segment is what the ledger needs of a TCP header.
type segment struct {
	src, dst endpoint
	seq, ack seq
	flags    tcpFlags
	window   uint16
	length   int  // bytes of data in this packet
	partial  bool // a first fragment: the segment has more data than length
	underAH  bool
	// unfinished, unless 0, says that it has no checksum yet, and how many segments it will become.
	unfinished int32
	header     []byte // the TCP header, in the packet

	// From a SYN's options.
	mss   uint16
	scale int8
}

func (s *segment) has(f tcpFlags) bool { return s.flags&f != 0 }

// IP protocol numbers.
const (
	protoHopByHop    = 0
	protoTCP         = 6
	protoRouting     = 43
	protoFragment    = 44
	protoAH          = 51
	protoDestination = 60
)

// maxExtensions bounds the work for one packet. RFC 8200, 4.1 has use for six.
const maxExtensions = 8

// parse reads an IP packet into the zero segment s, and reports whether it
// holds a whole TCP header. Checksums are left to the host.
func (s *segment) parse(packet []byte) bool {
	switch {
	case len(packet) >= 20 && packet[0]>>4 == 4:
		return s.parseTCP(s.parseIPv4(packet), defaultMSS4)
	case len(packet) >= 40 && packet[0]>>4 == 6:
		return s.parseTCP(s.parseIPv6(packet), defaultMSS6)
	}
	return false
}

// parseIPv4 returns the TCP part of p, or nil.
func (s *segment) parseIPv4(p []byte) []byte {
	const moreFragments, offsetMask = 0x2000, 0x1fff
	header, total := int(p[0]&15)*4, int(binary.BigEndian.Uint16(p[2:]))
	fragment := binary.BigEndian.Uint16(p[6:])
	if p[9] != protoTCP || header < 20 || total < header || total > len(p) || fragment&offsetMask != 0 {
		return nil
	}
	s.partial = fragment&moreFragments != 0
	s.src.addr = [16]byte{10: 0xff, 0xff, p[12], p[13], p[14], p[15]}
	s.dst.addr = [16]byte{10: 0xff, 0xff, p[16], p[17], p[18], p[19]}
	return p[header:total]
}

// parseIPv6 returns the TCP part of p, or nil.
func (s *segment) parseIPv6(p []byte) []byte {
	const moreFragments, offsetMask = 0x0001, 0xfff8
	total := 40 + int(binary.BigEndian.Uint16(p[4:]))
	if total > len(p) {
		return nil
	}
	s.src.addr, s.dst.addr = [16]byte(p[8:]), [16]byte(p[24:])
	next, rest := p[6], p[40:total]
	for i := 0; next != protoTCP; i++ {
		if i == maxExtensions || len(rest) < 8 {
			return nil
		}
		size := 8
		switch next {
		case protoHopByHop, protoRouting, protoDestination:
			size += int(rest[1]) * 8
		case protoAH:
			size += int(rest[1]) * 4
			s.underAH = true
		case protoFragment:
			fragment := binary.BigEndian.Uint16(rest[2:])
			if fragment&offsetMask != 0 {
				return nil
			}
			s.partial = s.partial || fragment&moreFragments != 0
		default:
			return nil
		}
		if size > len(rest) {
			return nil
		}
		next, rest = rest[0], rest[size:]
	}
	return rest
}

func (s *segment) parseTCP(p []byte, defaultMSS uint16) bool {
	if len(p) < 20 {
		return false
	}
	header := int(p[12]>>4) * 4
	if header < 20 || header > len(p) {
		return false
	}
	s.src.port, s.dst.port = binary.BigEndian.Uint16(p), binary.BigEndian.Uint16(p[2:])
	s.seq, s.ack = seq(binary.BigEndian.Uint32(p[4:])), seq(binary.BigEndian.Uint32(p[8:]))
	s.flags, s.window = tcpFlags(p[13]), binary.BigEndian.Uint16(p[14:])
	s.header, s.length = p[:header], len(p)-header
	if s.has(flagSYN) {
		s.mss, s.scale = defaultMSS, noScale
		s.parseOffers()
	}
	return true
}

func (s *segment) parseOffers() {
	const mss, windowScale = 2, 3
	for kind, data := range s.options {
		switch {
		case kind == mss && len(data) == 2:
			if v := binary.BigEndian.Uint16(data); v != 0 {
				s.mss = max(v, minMSS)
			}
		case kind == windowScale && len(data) == 1:
			s.scale = int8(min(data[0], maxScale))
		}
	}
}

// options yields the TCP options. It stops at the first malformed one, as Linux does.
func (s *segment) options(yield func(kind byte, data []byte) bool) {
	const end, nop = 0, 1
	for p := s.header[20:]; len(p) >= 2 && p[0] != end; {
		size := 1
		if p[0] != nop {
			if size = int(p[1]); size < 2 || size > len(p) || !yield(p[0], p[2:size]) {
				return
			}
		}
		p = p[size:]
	}
}
