package packet

// Offload is the work that a TCP packet's sender has left to its network card.
// From MinGSOSize up, it is the data in each of the segments that the packet
// stands for, all of which lack their checksums. It travels in this form too.
type Offload uint16

const (
	// NoOffload is any ordinary packet.
	NoOffload Offload = 0
	// ChecksumPartial means that the checksum field holds the sum of the pseudo-header alone.
	ChecksumPartial Offload = 1
	// MinGSOSize is the smallest that Linux makes.
	MinGSOSize Offload = 8
)

// TCPChecksumAt is where the checksum is in a TCP header.
const TCPChecksumAt = 16

const (
	tcpHeaderLen = 20 // without options
	tcpFlagsAt   = 13

	tcpFIN = 0x01
	tcpPSH = 0x08
	tcpCWR = 0x80
)

// Offloaded is a whole TCP packet with work left on it.
type Offloaded struct {
	IP
	Offload      Offload
	Header, Data int // the offsets of its TCP header, and of what follows that
}

// Offloaded checks that o is work that can be done on p.
func (p IP) Offloaded(o Offload) (u Offloaded, ok bool) {
	t, ok := p.Transport()
	if !ok || t.Protocol != TCP || t.Fragment || len(p)-t.Offset < tcpHeaderLen || o != ChecksumPartial && o < MinGSOSize {
		return u, false
	}
	u = Offloaded{p, o, t.Offset, t.Offset + 4*int(p[t.Offset+12]>>4)}
	if len(p)-u.Data <= int(o) {
		u.Offload = ChecksumPartial
	}
	return u, u.Data >= u.Header+tcpHeaderLen && u.Data <= len(p)
}

// Largest returns the size of the largest packet that u stands for.
func (u *Offloaded) Largest() int {
	if u.Offload == ChecksumPartial {
		return len(u.IP)
	}
	return u.Data + int(u.Offload)
}

// Segments returns how many packets u stands for.
func (u *Offloaded) Segments() int {
	if u.Offload == ChecksumPartial {
		return 1
	}
	return (len(u.IP)-u.Data-1)/int(u.Offload) + 1
}

// ReducesWindow reports whether u has ECN's CWR flag, which only its first segment may bear.
func (u *Offloaded) ReducesWindow() bool { return u.IP[u.Header+tcpFlagsAt]&tcpCWR != 0 }

// Segment writes to buf the nth of u's two or more segments, from 0, as Linux would have made it.
func (u *Offloaded) Segment(buf []byte, n int) IP {
	from := u.Data + n*int(u.Offload)
	to := min(from+int(u.Offload), len(u.IP))
	s := IP(buf[:u.Data+to-from])
	copy(s, u.IP[:u.Data])
	copy(s[u.Data:], u.IP[from:to])

	if s.Is4() {
		be.PutUint16(s[4:], be.Uint16(s[4:])+uint16(n))
	}
	s.SetLength()
	tcp := s[u.Header:]
	be.PutUint32(tcp[4:], be.Uint32(tcp[4:])+uint32(from-u.Data))
	if n > 0 {
		tcp[tcpFlagsAt] &^= tcpCWR
	}
	if to < len(u.IP) {
		tcp[tcpFlagsAt] &^= tcpFIN | tcpPSH
	}
	// Only the length in the pseudo-header changes. Its addresses may be those of a routing header.
	shorter := uint16(len(u.IP) - len(s))
	be.PutUint16(tcp[TCPChecksumAt:], fold(uint64(be.Uint16(tcp[TCPChecksumAt:]))+uint64(^shorter)))
	FinishChecksum(tcp, TCPChecksumAt)
	return s
}

// FinishChecksum completes the checksum of a message, whose field at the given
// offset holds the sum of the pseudo-header.
func FinishChecksum(message []byte, at int) {
	c := Checksum(message)
	if c == 0 && at != TCPChecksumAt {
		c = 0xffff // to UDP, zero means that there is none
	}
	be.PutUint16(message[at:], c)
}
