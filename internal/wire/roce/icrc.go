package roce

import (
	"encoding/binary"
	"hash/crc32"
	"math/bits"
	"net/netip"
)

// MaxPacketLen is the longest UDP payload of a packet: 4096 bytes with its headers and ICRC.
const MaxPacketLen = MaxHeaderLen + 4096 + ICRCLen

const (
	ipv4Len = 20
	ipv6Len = 40
	udpLen  = 8
	ipv4ID  = 4 // offset in its header

	// The head ends in the IP and UDP headers and the BTH.
	headLen = 128
	bthAt   = headLen - BTHLen
	udpAt   = bthAt - udpLen

	// The ICRC starts with eight bytes of ones in place of InfiniBand's local route header. The
	// first four clear the CRC's register, after which zeros change nothing and can pad the head.
	onesLen        = 4
	cleared uint32 = 0xffffffff // as hash/crc32 writes a register of zeros
)

// ICRC computes the invariant CRC of the packets between two UDP endpoints. It
// covers the IP and UDP headers, less the fields that routers may change, so it
// keeps a model of those headers. The IPv4 one has DF set and no options.
type ICRC struct {
	src, dst netip.AddrPort
	head     [headLen + MaxHeaderLen - BTHLen]byte
	ip       int      // offset in the head
	nextID   uint16   // a guess
	rest     [32]byte // scratch, which would escape to the heap
}

// SetFlow says which endpoints the next run of packets is between. Both addresses are of one family.
func (c *ICRC) SetFlow(src, dst netip.AddrPort) {
	c.nextID = 0
	if src == c.src && dst == c.dst {
		return
	}
	c.src, c.dst, c.ip, c.head = src, dst, udpAt-ipv6Len, [len(c.head)]byte{}
	if src.Addr().Is4() {
		c.ip = udpAt - ipv4Len
	}
	for i := c.ip - onesLen; i < bthAt; i++ {
		c.head[i] = 0xff
	}
	const protoUDP, dontFragment = 17, 0x40
	ip := c.head[c.ip:]
	s, d := src.Addr().As16(), dst.Addr().As16()
	if src.Addr().Is4() {
		ip[0], ip[6], ip[7], ip[9] = 0x45, dontFragment, 0, protoUDP
		copy(ip[12:], s[12:])
		copy(ip[16:], d[12:])
	} else {
		ip[0], ip[6] = 0x6f, protoUDP
		copy(ip[8:], s[:])
		copy(ip[24:], d[:])
	}
	binary.BigEndian.PutUint16(c.head[udpAt:], src.Port())
	binary.BigEndian.PutUint16(c.head[udpAt+2:], dst.Port())
}

// StartRun is SetFlow for the same endpoints as before.
func (c *ICRC) StartRun() { c.nextID = 0 }

// Sum returns the ICRC of the packet that is headers, payload and zero padding,
// in an IPv4 datagram with the given ID. IPv6 has no ID.
func (c *ICRC) Sum(id uint16, headers, payload []byte) (crc uint32) {
	pad := Pad(len(payload))
	c.setHead(id, headers, len(headers)+len(payload)+pad+ICRCLen)
	if len(headers) > MaxHeaderLen { // they have data behind them
		crc = update(c.sum(nil, headers[BTHLen:]), payload)
	} else {
		crc = c.sum(headers[BTHLen:], payload)
	}
	if pad > 0 {
		crc = update(crc, zeros[:pad])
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
	// IDs count up within a run of packets, and a right guess saves the division.
	guess := c.nextID
	c.setHead(guess, packet, len(packet))
	diff := c.sum(nil, packet[BTHLen:end]) ^ binary.LittleEndian.Uint32(packet[end:])
	if !c.src.Addr().Is4() {
		return 0, diff == 0
	}
	var field uint32
	if diff != 0 {
		field = multiply(diff, rewind[ipv4Len-ipv4ID+udpLen+end])
	}
	id = guess ^ bits.ReverseBytes16(uint16(field))
	c.nextID = id + 1
	return id, field>>16 == 0
}

// SourcePort solves for the UDP source port, as Check does for the ID, which it takes to be 0.
func (c *ICRC) SourcePort(packet []byte) (port uint16, ok bool) {
	end := len(packet) - ICRCLen
	c.setHead(0, packet, len(packet))
	field := multiply(c.sum(nil, packet[BTHLen:end])^binary.LittleEndian.Uint32(packet[end:]), rewind[udpLen+end])
	return c.src.Port() ^ bits.ReverseBytes16(uint16(field)), field>>16 == 0
}

func (c *ICRC) setHead(id uint16, bth []byte, packetLen int) {
	be := binary.BigEndian
	length := uint16(udpLen + packetLen)
	if c.src.Addr().Is4() {
		be.PutUint16(c.head[c.ip+2:], ipv4Len+length)
		be.PutUint16(c.head[c.ip+ipv4ID:], id)
	} else {
		be.PutUint16(c.head[c.ip+4:], length)
	}
	be.PutUint16(c.head[udpAt+4:], length)
	copy(c.head[bthAt:headLen], bth)
	c.head[bthAt+4] = 0xff // FECN and BECN
}

func update(crc uint32, data []byte) uint32 { return crc32.Update(crc, crc32.IEEETable, data) }

func (c *ICRC) sumPlainly(extended, data []byte) uint32 {
	end := headLen + copy(c.head[headLen:], extended)
	return update(update(cleared, c.head[c.ip-onesLen:end]), data)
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
