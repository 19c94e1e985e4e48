package arp

import (
	"net/netip"
	"slices"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// ICMPv6 types of neighbour discovery (RFC 4861 §4).
const (
	routerSolicitation = 133 + iota
	routerAdvertisement
	neighborSolicitation
	neighborAdvertisement
	redirect
)

const solicitationLen = 24

// fixedLen is the size of each message before its options.
var fixedLen = [...]uint8{
	routerSolicitation:    8,
	routerAdvertisement:   16,
	neighborSolicitation:  solicitationLen,
	neighborAdvertisement: 24,
	redirect:              40,
}

// The options that hold a link address, which fills their end (RFC 4861 §4.6.1,
// RFC 4391 §9.3).
const (
	optionSource = 1
	optionTarget = 2

	optionUnit      = 8
	hostOptionLen   = 8
	fabricOptionLen = 24
)

// findNDP returns the IPv6 packet in b, and where its NDP message starts.
// Receivers ignore NDP in fragments (RFC 6980 §5), so it needs no translation.
func findNDP(b []byte) (ip packet.IP, start int, ok bool) {
	ip, err := packet.ParseIP(packet.IPv6, b)
	if err != nil {
		return nil, 0, false
	}
	t, ok := ip.Transport()
	return ip, t.Offset, ok && t.Protocol == packet.ICMPv6 && !t.Fragment && t.Offset < len(ip) &&
		ip[t.Offset] >= routerSolicitation && ip[t.Offset] <= redirect
}

// linkOption is a link address option in a packet; offset 0 means none.
type linkOption struct {
	kind   byte
	offset int
}

// linkOptions checks a message as its receiver would (RFC 4861 §6.1, §7.1, §8.1),
// so that nothing is learned from, or given a good checksum for, one that should
// be discarded. It returns the link address options, which must be of the given
// size and one of a kind, last first: resizing one then leaves the next in place.
func linkOptions(ip packet.IP, start, size int) (found [2]linkOption, err error) {
	const hopLimitAt, onLink = 7, 255
	offset := start + int(fixedLen[ip[start]])
	if offset > len(ip) || ip[hopLimitAt] != onLink || ip[start+1] != 0 {
		return found, ErrMalformed
	}
	if ip.TransportChecksum(packet.ICMPv6, start) != 0 {
		return found, ErrChecksum
	}
	for offset < len(ip) {
		if len(ip)-offset < optionUnit {
			return found, ErrMalformed
		}
		kind, length := ip[offset], optionUnit*int(ip[offset+1])
		if length == 0 || offset+length > len(ip) {
			return found, ErrMalformed
		}
		if kind == optionSource || kind == optionTarget {
			if length != size || kind == found[0].kind || kind == found[1].kind {
				return found, ErrMalformed
			}
			found = [2]linkOption{{kind, offset}, found[0]}
		}
		offset += length
	}
	return found, nil
}

// seal brings the length and checksum of a rewritten packet up to date.
func seal(ip packet.IP, start int) {
	ip.SetLength()
	ip.SetICMPv6Checksum(start)
}

func fabricOption(kind byte, a Address) [fabricOptionLen]byte {
	option := [fabricOptionLen]byte{kind, fabricOptionLen / optionUnit}
	a.put(option[fabricOptionLen-addressLen:])
	return option
}

func ndpToFabric(buf []byte, n int, from packet.MAC, self Address, lookup Lookup) (int, error) {
	ip, start, ok := findNDP(buf[:n])
	if !ok {
		return n, nil
	}
	options, err := linkOptions(ip, start, hostOptionLen)
	if err != nil {
		return 0, err
	}
	grown := len(ip)
	for _, o := range options {
		if o.offset != 0 {
			grown += fabricOptionLen - hostOptionLen
		}
	}
	if grown > min(len(buf), packet.IPv6HeaderLen+0xffff) {
		return 0, ErrNoRoom
	}
	for _, o := range options {
		if o.offset == 0 {
			break
		}
		end := o.offset + hostOptionLen
		address := self
		if mac := packet.MAC(ip[end-macLen:]); o.kind == optionTarget && mac != from {
			if peer, ok := lookup(mac); ok {
				address = peer
			} else if ip[start] == redirect { // its receiver will ask for itself
				ip = slices.Delete(ip, o.offset, end)
				continue
			}
		}
		option := fabricOption(o.kind, address)
		ip = slices.Replace(ip, o.offset, end, option[:]...) // within buf, as checked
	}
	seal(ip, start)
	return len(ip), nil
}

func ndpToHost(b []byte, r receiver) (int, Learned, error) {
	ip, start, ok := findNDP(b)
	if !ok {
		return len(b), Learned{}, nil
	}
	options, err := linkOptions(ip, start, fabricOptionLen)
	if err != nil {
		return 0, Learned{}, err
	}
	var addresses [len(options)]Address
	for i, o := range options {
		if o.offset == 0 {
			break
		}
		addresses[i] = readAddress(ip[o.offset+fabricOptionLen-addressLen:])
		if !addresses[i].IsUnicast() {
			return 0, Learned{}, ErrMalformed
		}
	}
	var learned Learned
	for i, o := range options {
		if o.offset == 0 {
			break
		}
		// An option in a message that has no use for it is ignored (RFC 4861 §4.6.1).
		switch message := ip[start]; {
		case o.kind == optionTarget && message == redirect:
			learned.Target = r.other(addresses[i])
		case o.kind == optionTarget && message == neighborAdvertisement,
			o.kind == optionSource && message < neighborAdvertisement:
			learned.Sender = r.other(addresses[i])
		}
		option := [hostOptionLen]byte{o.kind, hostOptionLen / optionUnit}
		*(*packet.MAC)(option[hostOptionLen-macLen:]) = r.macOf(addresses[i])
		ip = slices.Replace(ip, o.offset, o.offset+fabricOptionLen, option[:]...)
	}
	seal(ip, start)
	return len(ip), learned, nil
}

// putSolicitation addresses the target's solicited-node group.
// Only a solicitation to a group is sure to be answered with a link address.
func putSolicitation(buf []byte, self Address, src, target netip.Addr) packet.IP {
	t := target.As16()
	ip := packet.PutIPv6Header(buf[:MaxRequestLen], src, SolicitedNode(target), packet.ICMPv6)
	message := ip[packet.IPv6HeaderLen:]
	clear(message)
	message[0] = neighborSolicitation
	copy(message[solicitationLen-len(t):], t[:])
	option := fabricOption(optionSource, self)
	copy(message[solicitationLen:], option[:])
	ip.SetICMPv6Checksum(packet.IPv6HeaderLen)
	return ip
}
