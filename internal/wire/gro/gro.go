// Package gro joins TCP segments that follow each other into one large packet, by the rules of
// Linux's generic receive offload. The host's stack then runs once for them all.
//
// Only what segmentation would make again is joined, byte for byte, so a host that forwards or
// bridges the large packet sends on the segments that came. Each has had its checksums verified.
package gro

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	// maxFlows are held at once, as in one of Linux's buckets. The oldest makes room.
	maxFlows = 8
	maxSize  = 0xffff
)

// Offsets in a TCP header, and its flags.
const (
	tcpSeq, tcpAck, tcpOffset, tcpFlags, tcpWindow, tcpUrgent = 4, 8, 12, 13, 14, 18

	tcpHeaderLen = 20

	fin, psh, ack, ece = 0x01, 0x08, 0x10, 0x40
)

var be = binary.BigEndian

// Coalescer stands before a host's interface. It holds packets only until Flush.
type Coalescer struct {
	deliver func(packet.Ethernet, packet.IP, packet.Offload)
	flows   []*flow // the oldest first
	spare   []*flow
}

// segment is a TCP packet that is no fragment, and has no IP options or extension headers.
type segment struct {
	packet.IP
	tcp, data int // offsets
}

// flow is the segments that are held of one connection, behind the headers of the first.
type flow struct {
	segment
	eth   packet.Ethernet
	size  int // of the data in each
	count int
}

// New returns a coalescer that passes packets to deliver, each flow's in order. One that stands for several
// comes with the size of their data, and has the sum of its pseudo-header for a checksum. Others are as they came.
func New(deliver func(packet.Ethernet, packet.IP, packet.Offload)) *Coalescer {
	return &Coalescer{deliver: deliver}
}

// Add takes a packet that [packet.ParseIP] has passed. It keeps no reference to it.
func (c *Coalescer) Add(eth packet.Ethernet, ip packet.IP) {
	s, ok := parse(ip)
	if !ok {
		c.FlushBefore(ip)
		c.deliver(eth, ip, packet.NoOffload)
		return
	}
	if at := c.find(s); at >= 0 {
		f := c.flows[at]
		joins := f.eth == eth && f.continuesWith(s) && s.intact() && (f.count > 1 || f.intact())
		if joins {
			f.append(s)
		}
		if !joins || f.complete() {
			c.flush(at)
		}
		if joins {
			return
		}
	}
	if s.mayBegin() {
		c.hold(eth, s)
	} else {
		c.deliver(eth, ip, packet.NoOffload)
	}
}

// FlushBefore delivers what a packet that goes past the coalescer must not overtake: all between its two addresses.
func (c *Coalescer) FlushBefore(ip packet.IP) {
	for at := 0; at < len(c.flows); {
		if bytes.Equal(addresses(c.flows[at].IP), addresses(ip)) {
			c.flush(at)
		} else {
			at++
		}
	}
}

// Flush delivers all that is held.
func (c *Coalescer) Flush() {
	for len(c.flows) > 0 {
		c.flush(0)
	}
}

func (c *Coalescer) find(s segment) int {
	for at, f := range c.flows {
		if f.ports() == s.ports() && bytes.Equal(addresses(f.IP), addresses(s.IP)) {
			return at
		}
	}
	return -1
}

func (c *Coalescer) hold(eth packet.Ethernet, s segment) {
	if len(c.flows) == maxFlows {
		c.flush(0)
	}
	if len(c.spare) == 0 {
		c.spare = append(c.spare, &flow{segment: segment{IP: make([]byte, 0, maxSize)}})
	}
	last := len(c.spare) - 1
	f := c.spare[last]
	*f = flow{segment{append(f.IP[:0], s.IP...), s.tcp, s.data}, eth, s.dataLen(), 1}
	c.flows, c.spare = append(c.flows, f), c.spare[:last]
}

func (c *Coalescer) flush(at int) {
	f, work := c.flows[at], packet.NoOffload
	c.flows, c.spare = slices.Delete(c.flows, at, at+1), append(c.spare, f)
	if f.count > 1 {
		work = packet.Offload(f.size)
		f.SetLength()
		be.PutUint16(f.IP[f.tcp+packet.TCPChecksumAt:], f.PseudoHeaderSum(packet.TCP, f.tcp))
	}
	c.deliver(f.eth, f.IP, work)
}

func addresses(ip packet.IP) []byte {
	if ip.Is4() {
		return ip[12:20]
	}
	return ip[8:40]
}

func parse(ip packet.IP) (s segment, ok bool) {
	const plainV4, dontFragment = 0x45, 0x4000
	s = segment{IP: ip, tcp: packet.IPv6HeaderLen}
	if ip.Is4() {
		s.tcp = packet.IPv4HeaderLen
	}
	if ip.Protocol() != packet.TCP || len(ip) < s.tcp+tcpHeaderLen || ip.Is4() && (ip[0] != plainV4 || be.Uint16(ip[6:])&^dontFragment != 0) {
		return s, false
	}
	s.data = s.tcp + 4*int(ip[s.tcp+tcpOffset]>>4)
	return s, s.data >= s.tcp+tcpHeaderLen && s.data <= len(ip)
}

func (s *segment) ports() uint32 { return be.Uint32(s.IP[s.tcp:]) }
func (s *segment) flags() byte   { return s.IP[s.tcp+tcpFlags] }
func (s *segment) dataLen() int  { return len(s.IP) - s.data }

// mayBegin reports whether s is plain data that asks for no haste, and leaves room for as much again.
func (s *segment) mayBegin() bool {
	return s.flags()&^ece == ack && s.dataLen() >= int(packet.MinGSOSize) && len(s.IP)+s.dataLen() <= maxSize
}

// intact verifies the checksums, which the host will not. A damaged segment reaches it alone, to be counted there.
func (s *segment) intact() bool {
	return (!s.Is4() || packet.Checksum(s.IP[:s.tcp]) == 0) && s.TransportChecksum(packet.TCP, s.tcp) == 0
}

// continuesWith reports whether s has the flow's next data, under the headers that segmentation would give it.
func (f *flow) continuesWith(s segment) bool {
	if s.data != f.data || s.dataLen() == 0 || s.dataLen() > f.size || !f.sameIPHeader(s.IP) {
		return false
	}
	first, next := f.IP[f.tcp:f.data], s.IP[s.tcp:s.data]
	return be.Uint32(next[tcpSeq:]) == be.Uint32(first[tcpSeq:])+uint32(f.dataLen()) &&
		bytes.Equal(next[tcpAck:tcpFlags], first[tcpAck:tcpFlags]) &&
		s.flags()&^(fin|psh) == f.flags() &&
		be.Uint16(next[tcpWindow:]) == be.Uint16(first[tcpWindow:]) &&
		bytes.Equal(next[tcpUrgent:], first[tcpUrgent:]) // and the options
}

// sameIPHeader compares the traffic class with its ECN mark, the hop limit, and the flow label or DF. IPv4's ID must count up.
func (f *flow) sameIPHeader(ip packet.IP) bool {
	if !ip.Is4() {
		return be.Uint32(ip) == be.Uint32(f.IP) && ip[7] == f.IP[7]
	}
	return ip[1] == f.IP[1] && be.Uint32(ip[6:]) == be.Uint32(f.IP[6:]) && be.Uint16(ip[4:]) == be.Uint16(f.IP[4:])+uint16(f.count)
}

func (f *flow) append(s segment) {
	f.IP = append(f.IP, s.IP[s.data:]...)
	f.IP[f.tcp+tcpFlags] = s.flags()
	f.count++
}

// complete reports whether no segment can follow the last: it was short or pushed, or there is no room.
func (f *flow) complete() bool {
	return f.dataLen() < f.count*f.size || f.flags()&(fin|psh) != 0 || len(f.IP)+f.size > maxSize
}
