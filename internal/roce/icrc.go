package roce

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
)

// MaxPacketLen is the longest UDP payload of a packet: 4096 bytes with its headers and ICRC.
const MaxPacketLen = MaxHeaderLen + 4096 + ICRCLen

const (
	lrhLen  = 8 // the ICRC starts with ones in place of InfiniBand's local route header
	ipv4Len = 20
	ipv6Len = 40
	udpLen  = 8
	ipv4ID  = lrhLen + 4 // offset in the prefix
)

// ICRC computes the invariant CRC of the packets between two UDP endpoints. It
// covers the IP and UDP headers, less the fields that routers may change, so it
// keeps a model of those headers. The IPv4 one has DF set and no options.
type ICRC struct {
	src, dst netip.AddrPort
	prefix   [lrhLen + ipv6Len + udpLen + BTHLen]byte
	udp      int // offset in the prefix
}

// SetFlow says which endpoints the next packets run between. Both addresses are of one family.
func (c *ICRC) SetFlow(src, dst netip.AddrPort) {
	if src == c.src && dst == c.dst {
		return
	}
	c.src, c.dst = src, dst
	for i := range c.prefix {
		c.prefix[i] = 0xff
	}
	const protoUDP, dontFragment = 17, 0x40
	ip := c.prefix[lrhLen:]
	s, d := src.Addr().As16(), dst.Addr().As16()
	if src.Addr().Is4() {
		ip[0], ip[6], ip[7], ip[9] = 0x45, dontFragment, 0, protoUDP
		copy(ip[12:], s[12:])
		copy(ip[16:], d[12:])
		c.udp = lrhLen + ipv4Len
	} else {
		ip[0], ip[6] = 0x6f, protoUDP
		copy(ip[8:], s[:])
		copy(ip[24:], d[:])
		c.udp = lrhLen + ipv6Len
	}
	binary.BigEndian.PutUint16(c.prefix[c.udp:], src.Port())
	binary.BigEndian.PutUint16(c.prefix[c.udp+2:], dst.Port())
}

// Sum returns the ICRC of the packet that is headers, payload and zero padding,
// in an IPv4 datagram with the given ID. IPv6 has no ID.
func (c *ICRC) Sum(id uint16, headers, payload []byte) uint32 {
	pad := Pad(len(payload))
	crc := c.throughBTH(id, headers, len(headers)+len(payload)+pad+ICRCLen)
	if len(headers) > BTHLen {
		crc = crc32.Update(crc, crc32.IEEETable, headers[BTHLen:])
	}
	crc = crc32.Update(crc, crc32.IEEETable, payload)
	if pad > 0 {
		crc = crc32.Update(crc, crc32.IEEETable, zeros[:pad])
	}
	return crc
}

var zeros [3]byte

// Check reports whether a packet, from BTH to ICRC, is intact, and the IPv4 ID
// that it then had. Its length is from BTHLen+ICRCLen to MaxPacketLen.
//
// A UDP socket does not reveal the ID, so Check solves for it. A CRC is linear:
// the difference from the sum for ID 0 is the ID times x^(8n), with n the bytes
// from the ID on. Dividing must leave 16 bits of ID and 16 of zero. So the check
// is 16 bits strong over IPv4, and 32 over IPv6.
func (c *ICRC) Check(packet []byte) (id uint16, ok bool) {
	end := len(packet) - ICRCLen
	crc := crc32.Update(c.throughBTH(0, packet, len(packet)), crc32.IEEETable, packet[BTHLen:end])
	diff := crc ^ binary.LittleEndian.Uint32(packet[end:])
	if diff == 0 || !c.src.Addr().Is4() {
		return 0, diff == 0
	}
	field := multiply(diff, rewind[c.udp+udpLen-ipv4ID+end])
	return uint16(field<<8) | uint16(field>>8&0xff), field>>16 == 0
}

func (c *ICRC) throughBTH(id uint16, bth []byte, packetLen int) uint32 {
	be := binary.BigEndian
	length := uint16(udpLen + packetLen)
	if c.src.Addr().Is4() {
		be.PutUint16(c.prefix[lrhLen+2:], ipv4Len+length)
		be.PutUint16(c.prefix[ipv4ID:], id)
	} else {
		be.PutUint16(c.prefix[lrhLen+4:], length)
	}
	be.PutUint16(c.prefix[c.udp+4:], length)
	masked := c.prefix[c.udp+udpLen:][:BTHLen]
	copy(masked, bth)
	masked[4] = 0xff // FECN and BECN
	return crc32.ChecksumIEEE(c.prefix[:c.udp+udpLen+BTHLen])
}

// Polynomials modulo the CRC's are held as its register holds them: x^0 in the top bit.
const one = 1 << 31

// rewind[n] is x^(-8n), which undoes n bytes of shifting.
var rewind = func() (table [ipv4Len + udpLen + MaxPacketLen]uint32) {
	p := uint32(one)
	for n := range table {
		table[n] = p
		for range 8 {
			p = (p^-(p>>31)&crc32.IEEE)<<1 | p>>31
		}
	}
	return table
}()

func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= -(a >> 31) & b
		b = b>>1 ^ -(b&1)&crc32.IEEE
	}
	return product
}
