package dhcp4

import (
	"bytes"
	"encoding/binary"
	"math/bits"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// idNode starts an identifier of RFC 4361 §6.1: then come an IAID and a DUID.
	idNode = 255
	atIAID = 1
	atDUID = 5
	// duidLL is the type of a DUID that is a hardware type and an address (RFC 8415 §11.4).
	duidLL = 3

	// maxIDLen is what one option holds. RFC 4361's longest has 135 bytes.
	maxIDLen = 255
)

// Link is the interface whose messages are translated.
type Link struct {
	Address arp.Address
	PKey    verbs.PKey
	MAC     packet.MAC // of the TAP
}

// identifier returns, in buf, what the wire gets for the identifier that a client sent.
// Leases and reservations are built on it, so the function never changes.
//
// The host's is not the one that kernel IPoIB's clients make of the port's GUID,
// since the kernel's interface may be up beside this one.
func (l Link) identifier(buf []byte, client packet.MAC, sent []byte) []byte {
	// The membership bit is no part of a partition's name.
	id := be.AppendUint32(append(buf[:0], idNode), uint32(l.PKey.Full()))
	plain := len(sent) == 0 || sent[0] == htypeEthernet && bytes.Equal(sent[1:], client[:])
	host := client == l.MAC || client == l.Address.MAC()
	switch {
	case host && (plain || madeOf(client, sent)):
		return append(append(id, 0, duidLL, 0, htypeInfiniBand), l.Address.GID[:]...)
	case plain:
		return append(append(id, 0, duidLL, 0, htypeEthernet), client[:]...)
	}
	return append(id[:0], sent...)
}

// madeOf reports whether id has RFC 4361's form, and would change with mac.
// A DUID with a time in it would not: its client stores it.
func madeOf(mac packet.MAC, id []byte) bool {
	if len(id) < atDUID || id[0] != idNode {
		return false
	}
	iaid := be.Uint32(id[atIAID:])
	address, isLL := bytes.CutPrefix(id[atDUID:], []byte{0, duidLL, 0, htypeEthernet})
	return isLL && bytes.Equal(address, mac[:]) ||
		iaid == be.Uint32(mac[2:]) || // ISC dhclient and dhcpcd
		iaid == networkdIAID(mac)
}

// networkdIAID is what systemd-networkd sends from a device that udev has no
// name for, such as a TAP: the MAC's SipHash-2-4 under a fixed key, folded in two.
func networkdIAID(mac packet.MAC) uint32 {
	const k0, k1 = 0xee034afec28c1180, 0x091439366f0cd63e
	block := [8]byte{7: byte(len(mac))}
	copy(block[:], mac[:])
	m := binary.LittleEndian.Uint64(block[:])

	var a, b, c, d uint64 = k0 ^ 0x736f6d6570736575, k1 ^ 0x646f72616e646f6d, k0 ^ 0x6c7967656e657261, k1 ^ 0x7465646279746573
	d ^= m
	for round := range 2 + 4 {
		if round == 2 {
			a, c = a^m, c^0xff
		}
		a, c = a+b, c+d
		b, d = bits.RotateLeft64(b, 13)^a, bits.RotateLeft64(d, 16)^c
		a, c = bits.RotateLeft64(a, 32)+d, c+b
		b, d = bits.RotateLeft64(b, 17)^c, bits.RotateLeft64(d, 21)^a
		c = bits.RotateLeft64(c, 32)
	}
	sum := a ^ b ^ c ^ d
	return uint32(sum ^ sum>>32)
}
