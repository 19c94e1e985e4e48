package packet

// Offloads is a set of the kinds of work that a packet's sender may leave to its network card.
type Offloads uint8

const (
	// OffloadTCP is TCP's checksum and segmentation.
	OffloadTCP Offloads = 1 << iota
	// OffloadUDP is the cutting of one send into several datagrams.
	OffloadUDP
	// OffloadTunnel is the segmentation of either inside a UDP tunnel.
	OffloadTunnel
)

// Has reports whether s has all of these kinds.
func (s Offloads) Has(kinds Offloads) bool { return s&kinds == kinds }

// Offload is the work that is left on one packet. Its low half is the data in each of the segments that the
// packet stands for, all of which lack their checksums. In a UDP tunnel, its high half is the offset of the inner IP header.
type Offload uint32

const (
	// NoOffload is any ordinary packet.
	NoOffload Offload = 0
	// ChecksumPartial means, of TCP, that the checksum field holds the sum of the pseudo-header alone.
	ChecksumPartial Offload = 1
	// MinGSOSize is the smallest that Linux makes of TCP. UDP's may be any.
	MinGSOSize Offload = 8
)

// GSO returns the work of cutting a packet into segments. inner is 0 unless they are in a tunnel.
func GSO(size, inner uint16) Offload { return Offload(inner)<<16 | Offload(size) }

// Size returns the data in each segment.
func (o Offload) Size() uint16 { return uint16(o) }

// Inner returns the offset of a tunnel's inner IP header, or 0.
func (o Offload) Inner() uint16 { return uint16(o >> 16) }

// Where the checksum is in a TCP and in a UDP header.
const (
	TCPChecksumAt = 16
	UDPChecksumAt = 6
)

const (
	tcpHeaderLen = 20 // without options
	tcpFlagsAt   = 13

	tcpFIN = 0x01
	tcpPSH = 0x08
	tcpCWR = 0x80

	udpHeaderLen = 8
	udpLengthAt  = 4
)

// Offloaded is a whole TCP or UDP packet with work left on it. All offsets are from its start.
type Offloaded struct {
	IP
	Offload Offload
	Kinds   Offloads // of the work
	// Header is the offset of the TCP or UDP header that is to be segmented, and Data of what follows that.
	Header, Data int
	// Tunnel is the offset of the outer UDP header, or 0. What lies between that and the inner IP header is the same in every segment.
	Tunnel int
	size   int // of the data in each segment
}

// Offloaded checks that o is work that can be done on p.
func (p IP) Offloaded(o Offload) (u Offloaded, ok bool) {
	u = Offloaded{IP: p, Offload: o, size: int(o.Size())}
	t, ok := p.wholeTransport()
	if ok && o.Inner() != 0 {
		u.Kinds, u.Tunnel = OffloadTunnel, t.Offset
		t, ok = p.innerTransport(t, int(o.Inner()))
	}
	switch {
	case !ok:
		return u, false
	case t.Protocol == UDP:
		u.Kinds, u.Header, u.Data = u.Kinds|OffloadUDP, t.Offset, t.Offset+udpHeaderLen
		return u, u.size > 0
	}
	u.Kinds, u.Header, u.Data = u.Kinds|OffloadTCP, t.Offset, t.Offset+4*int(p[t.Offset+12]>>4)
	ok = u.Data >= u.Header+tcpHeaderLen && u.Data <= len(p) && (o == ChecksumPartial || u.size >= int(MinGSOSize))
	if o == ChecksumPartial || u.Tunnel == 0 && len(p)-u.Data <= u.size {
		u.Offload, u.size = ChecksumPartial, len(p)
	}
	return u, ok
}

// wholeTransport is Transport for a packet that has all of one TCP segment or UDP datagram, and nothing more.
func (p IP) wholeTransport() (t Transport, ok bool) {
	t, ok = p.Transport()
	switch message := p[t.Offset:]; {
	case !ok || t.Fragment:
		return t, false
	case t.Protocol == UDP:
		return t, len(message) >= udpHeaderLen && int(be.Uint16(message[udpLengthAt:])) == len(message)
	default:
		return t, t.Protocol == TCP && len(message) >= tcpHeaderLen
	}
}

// innerTransport is wholeTransport for the packet that fills p from the offset inner.
// That must be even, as it is in every tunnel, for the inner checksum to stand in for its bytes in the outer.
func (p IP) innerTransport(outer Transport, inner int) (t Transport, ok bool) {
	if outer.Protocol != UDP || inner < outer.Offset+udpHeaderLen || inner >= len(p) || inner%2 != 0 {
		return t, false
	}
	carried, err := ParseIP(p[inner:].Type(), p[inner:])
	if err != nil || inner+len(carried) != len(p) {
		return t, false
	}
	t, ok = carried.wholeTransport()
	t.Offset += inner
	return t, ok
}

// Carried returns the packet that has u's Header: the one in the tunnel, or else u itself.
func (u *Offloaded) Carried() IP { return u.IP[u.Offload.Inner():] }

// ChecksumAt returns where the checksum is in u's Header.
func (u *Offloaded) ChecksumAt() int {
	if u.Kinds.Has(OffloadUDP) {
		return UDPChecksumAt
	}
	return TCPChecksumAt
}

// TunnelChecksum reports whether u is in a tunnel that has checksums. The outer one's field then holds the sum of its pseudo-header, which is never 0.
func (u *Offloaded) TunnelChecksum() bool {
	return u.Tunnel != 0 && be.Uint16(u.IP[u.Tunnel+UDPChecksumAt:]) != 0
}

// Largest returns the size of the largest packet that u stands for.
func (u *Offloaded) Largest() int { return min(u.Data+u.size, len(u.IP)) }

// Segments returns how many packets u stands for.
func (u *Offloaded) Segments() int { return max(len(u.IP)-u.Data-1, 0)/u.size + 1 }

// ReducesWindow reports whether u is TCP with ECN's CWR flag, which only its first segment may bear.
func (u *Offloaded) ReducesWindow() bool {
	return u.Kinds.Has(OffloadTCP) && u.IP[u.Header+tcpFlagsAt]&tcpCWR != 0
}
