package arp

import (
	"net/netip"

	"github.com/ipoibd/ipoibd/verbs"
)

// What marks an MGID as IPoIB's (RFC 4391 §4).
const (
	signatureIPv4 = 0x401b
	signatureIPv6 = 0x601b
)

// BroadcastMGID returns the group that defines a partition's link within one
// subnet. It carries ARP requests and IPv4 broadcasts.
func BroadcastMGID(pkey verbs.PKey) verbs.GID {
	const transientLinkLocal = 0x12
	g := verbs.GID{0: 0xff, 1: transientLinkLocal, 12: 0xff, 13: 0xff, 14: 0xff, 15: 0xff}
	be.PutUint16(g[2:], signatureIPv4)
	be.PutUint16(g[4:], uint16(pkey.Full()))
	return g
}

// MGID returns the group for packets to dst, on the link of the given broadcast
// group, whose scope and P_Key it shares (RFC 4391 §4). Whatever is not an IP
// group goes to the broadcast group itself.
func MGID(broadcast verbs.GID, dst netip.Addr) verbs.GID {
	if !dst.IsMulticast() {
		return broadcast
	}
	g, ip := broadcast, dst.As16()
	if dst.Unmap().Is4() {
		clear(g[6:])
		be.PutUint32(g[12:], be.Uint32(ip[12:])&(1<<28-1))
	} else {
		be.PutUint16(g[2:], signatureIPv6)
		copy(g[6:], ip[6:])
	}
	return g
}

// UnderlayGroup returns the one group that carries all of a partition's multicast
// on RoCE, where groups are IP groups of the same family as the port's GID.
func UnderlayGroup(pkey verbs.PKey, port verbs.GID) verbs.GID {
	if !port.Addr().Is4() {
		return BroadcastMGID(pkey)
	}
	key := pkey.Full()
	// 239.192.0.0/14 is for use within an organisation (RFC 2365 §6.2).
	return verbs.GIDFromAddr(netip.AddrFrom4([4]byte{239, 192, byte(key >> 8), byte(key)}))
}
