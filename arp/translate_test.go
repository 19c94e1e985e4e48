package arp

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// The tests are alice, whose host has a MAC of its own choice and knows bob.
var (
	localMAC    = packet.MAC{2, 0, 0, 0, 0, 1}
	strangerMAC = packet.MAC{2, 0, 0, 0, 0, 9}
	ip1, ip2    = netip.MustParseAddr("fe80::1"), netip.MustParseAddr("fe80::2")
)

func knowing(known ...Address) Lookup {
	return func(mac packet.MAC) (Address, bool) {
		for _, a := range known {
			if a.MAC() == mac {
				return a, true
			}
		}
		return Address{}, false
	}
}

func serialize(t testing.TB, stack ...gopacket.SerializableLayer) []byte {
	t.Helper()
	buf := gopacket.NewSerializeBuffer()
	must(t, gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
	return buf.Bytes()
}

func wire(a Address) []byte {
	return append([]byte{byte(a.Flags), byte(a.QPN >> 16), byte(a.QPN >> 8), byte(a.QPN)}, a.GID[:]...)
}

func macBytes(mac packet.MAC) []byte { return mac[:] }

// buildARP has gopacket write ARP of the form that the addresses' size implies.
func buildARP(t testing.TB, op uint16, sender, target []byte) []byte {
	hardware := layers.LinkTypeEthernet
	if len(sender) == 20 {
		hardware = 32
	}
	return serialize(t, &layers.ARP{
		AddrType: hardware, Protocol: layers.EthernetTypeIPv4, Operation: op,
		SourceHwAddress: sender, SourceProtAddress: []byte{192, 0, 2, 1}, DstHwAddress: target, DstProtAddress: []byte{192, 0, 2, 2},
	})
}

func option(kind byte, address []byte) layers.ICMPv6Option {
	if len(address) == 20 {
		address = append([]byte{0, 0}, address...)
	}
	return layers.ICMPv6Option{Type: layers.ICMPv6Opt(kind), Data: address}
}

// buildNDP has gopacket write a message with the options between two others.
func buildNDP(t testing.TB, kind uint8, options ...layers.ICMPv6Option) []byte {
	options = slices.Concat([]layers.ICMPv6Option{option(14, []byte("nonce!"))}, options, []layers.ICMPv6Option{option(253, []byte("for experiment"))})
	body := map[uint8]gopacket.SerializableLayer{
		layers.ICMPv6TypeRouterSolicitation:    &layers.ICMPv6RouterSolicitation{Options: options},
		layers.ICMPv6TypeRouterAdvertisement:   &layers.ICMPv6RouterAdvertisement{RouterLifetime: 9, Options: options},
		layers.ICMPv6TypeNeighborSolicitation:  &layers.ICMPv6NeighborSolicitation{TargetAddress: ip2.AsSlice(), Options: options},
		layers.ICMPv6TypeNeighborAdvertisement: &layers.ICMPv6NeighborAdvertisement{Flags: 0x60, TargetAddress: ip1.AsSlice(), Options: options},
		layers.ICMPv6TypeRedirect:              &layers.ICMPv6Redirect{TargetAddress: ip1.AsSlice(), DestinationAddress: ip2.AsSlice(), Options: options},
	}[kind]
	ip := &layers.IPv6{Version: 6, HopLimit: 255, NextHeader: layers.IPProtocolICMPv6, SrcIP: ip1.AsSlice(), DstIP: ip2.AsSlice()}
	icmp := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(kind, 0)}
	must(t, icmp.SetNetworkLayerForChecksum(ip))
	return serialize(t, ip, icmp, body)
}

// withHopByHop adds an extension header, which the ICMPv6 checksum does not cover.
func withHopByHop(b []byte) []byte {
	b = slices.Insert(b, 40, b[6], 0, 1, 4, 0, 0, 0, 0)
	b[5], b[6] = b[5]+8, 0
	return b
}

func typeOf(b []byte) packet.EtherType {
	if len(b) > 0 && b[0]>>4 == 6 {
		return packet.IPv6
	}
	return packet.ARP
}

func toFabric(b []byte, from packet.MAC, self Address, lookup Lookup) ([]byte, error) {
	buf := slices.Concat(b, bytes.Repeat([]byte{0xee}, 32))
	n, err := ToFabric(packet.Ethernet{Src: from, Type: typeOf(b)}, buf, len(b), self, lookup)
	if err != nil {
		n = len(b)
	}
	return buf[:n], err
}

func toHost(b []byte, self Address) ([]byte, Learned, error) {
	buf := slices.Clone(b)
	n, learned, err := ToHost(typeOf(b), buf, self, localMAC)
	if err != nil {
		n = len(b)
	}
	return buf[:n], learned, err
}

type translation struct {
	host, fabric []byte
	learned      Learned
}

func outgoing(t testing.TB) map[string]translation {
	local, stranger, peer, blank := localMAC[:], strangerMAC[:], macBytes(bob.MAC()), make([]byte, 20)
	self := wire(alice)
	return map[string]translation{
		"ARP request":          {host: buildARP(t, 1, local, blank[:6]), fabric: buildARP(t, 1, self, blank)},
		"arping's request":     {host: buildARP(t, 1, local, packet.Broadcast[:]), fabric: buildARP(t, 1, self, wire(everyone))},
		"ARP reply":            {host: buildARP(t, 2, local, peer), fabric: buildARP(t, 2, self, wire(bob))},
		"reply to a stranger":  {host: buildARP(t, 2, local, stranger), fabric: buildARP(t, 2, self, blank)},
		"guest's announcement": {host: buildARP(t, 2, stranger, stranger), fabric: buildARP(t, 2, self, self)},
		"RS":                   {host: buildNDP(t, 133, option(1, local)), fabric: buildNDP(t, 133, option(1, self))},
		"RA":                   {host: buildNDP(t, 134, option(1, local)), fabric: buildNDP(t, 134, option(1, self))},
		"guest's NS":           {host: buildNDP(t, 135, option(1, stranger)), fabric: buildNDP(t, 135, option(1, self))},
		"NS without address":   {host: buildNDP(t, 135), fabric: buildNDP(t, 135)},
		"NS after hop-by-hop":  {host: withHopByHop(buildNDP(t, 135, option(1, local))), fabric: withHopByHop(buildNDP(t, 135, option(1, self)))},
		"NA":                   {host: buildNDP(t, 136, option(2, local)), fabric: buildNDP(t, 136, option(2, self))},
		"NA of a virtual MAC":  {host: buildNDP(t, 136, option(2, stranger)), fabric: buildNDP(t, 136, option(2, self))},
		"Redirect":             {host: buildNDP(t, 137, option(2, peer), option(1, local)), fabric: buildNDP(t, 137, option(2, wire(bob)), option(1, self))},
		"Redirect to stranger": {host: buildNDP(t, 137, option(2, stranger), option(1, local)), fabric: buildNDP(t, 137, option(1, self))},
	}
}

func incoming(t testing.TB) map[string]translation {
	local, peer, blank := localMAC[:], macBytes(bob.MAC()), make([]byte, 20)
	self, from := wire(Address{0, alice.QPN, alice.GID}), wire(bob)
	group := wire(Address{0, 0xffffff, BroadcastMGID(0xffff)})
	return map[string]translation{
		"ARP request":         {buildARP(t, 1, peer, blank[:6]), buildARP(t, 1, from, blank), Learned{Sender: bob}},
		"arping's request":    {buildARP(t, 1, peer, packet.Broadcast[:]), buildARP(t, 1, from, group), Learned{Sender: bob}},
		"ARP reply":           {buildARP(t, 2, peer, local), buildARP(t, 2, from, self), Learned{Sender: bob}},
		"announcement":        {buildARP(t, 2, peer, peer), buildARP(t, 2, from, from), Learned{Sender: bob}},
		"our own request":     {buildARP(t, 1, local, blank[:6]), buildARP(t, 1, self, blank), Learned{}},
		"RS":                  {buildNDP(t, 133, option(1, peer)), buildNDP(t, 133, option(1, from)), Learned{Sender: bob}},
		"RA":                  {buildNDP(t, 134, option(1, peer)), buildNDP(t, 134, option(1, from)), Learned{Sender: bob}},
		"NS":                  {buildNDP(t, 135, option(1, peer)), buildNDP(t, 135, option(1, from)), Learned{Sender: bob}},
		"NS without address":  {buildNDP(t, 135), buildNDP(t, 135), Learned{}},
		"NS with idle option": {buildNDP(t, 135, option(2, peer)), buildNDP(t, 135, option(2, from)), Learned{}},
		"NA":                  {buildNDP(t, 136, option(2, peer), option(1, local)), buildNDP(t, 136, option(2, from), option(1, self)), Learned{Sender: bob}},
		"Redirect":            {buildNDP(t, 137, option(2, macBytes(carol.MAC()))), buildNDP(t, 137, option(2, wire(carol))), Learned{Target: carol}},
	}
}

func padded(b []byte) []byte { return slices.Concat(b, make([]byte, 18)) }

func TestToFabricGivesWhatGopacketBuilds(t *testing.T) {
	for name, c := range outgoing(t) {
		for _, in := range [][]byte{c.host, padded(c.host)} {
			if got, err := toFabric(in, localMAC, alice, knowing(bob)); err != nil || !bytes.Equal(got, c.fabric) || !Translates(typeOf(in), in) {
				t.Errorf("%s: %v\n got %x\nwant %x", name, err, got, c.fabric)
			}
		}
	}
}

func TestToHostGivesWhatGopacketBuilds(t *testing.T) {
	for name, c := range incoming(t) {
		for _, in := range [][]byte{c.fabric, padded(c.fabric)} {
			if got, learned, err := toHost(in, alice); err != nil || !bytes.Equal(got, c.host) || learned != c.learned || !Translates(typeOf(in), in) {
				t.Errorf("%s: %v, learned %v\n got %x\nwant %x", name, err, learned, got, c.host)
			}
		}
	}
}

func TestBadPacketsAreRefusedUnchanged(t *testing.T) {
	set := func(b []byte, at int, value byte) []byte { b[at] = value; return b }
	resealed := func(b []byte) []byte { seal(b, 40); return b }
	for form, c := range map[string]struct {
		address, other []byte
		translate      func([]byte) ([]byte, error)
	}{
		"host": {localMAC[:], wire(bob), func(b []byte) ([]byte, error) { return toFabric(b, localMAC, alice, knowing()) }},
		"fabric": {wire(bob), localMAC[:], func(b []byte) ([]byte, error) {
			b, _, err := toHost(b, alice)
			return b, err
		}},
	} {
		arp := func() []byte { return buildARP(t, 1, c.address, c.address) }
		ns := func() []byte { return buildNDP(t, 135, option(1, c.address)) }
		cases := map[string][]byte{
			"short ARP":            arp()[:len(arp())-1],
			"ARP of other form":    buildARP(t, 1, c.other, c.other),
			"ARP not for IPv4":     set(arp(), 2, 0x86),
			"option of other form": buildNDP(t, 135, option(1, c.other)),
			"option twice":         buildNDP(t, 135, option(1, c.address), option(2, c.address), option(1, c.address)),
			"empty option":         resealed(set(ns(), 65, 0)),
			"overlong option":      resealed(set(ns(), 65, 99)),
			"cut option":           resealed(ns()[:65]),
			"cut message":          resealed(ns()[:60]),
			"forwarded":            set(ns(), 7, 254),
			"code":                 resealed(set(ns(), 41, 1)),
			"checksum":             set(ns(), 50, 1),
		}
		if form == "fabric" {
			group := wire(Address{0, 0xffffff, BroadcastMGID(0xffff)})
			cases["ARP from a group"] = buildARP(t, 1, group, group)
			cases["ARP from nobody"] = buildARP(t, 1, make([]byte, 20), group)
			cases["NA of QP 1"] = buildNDP(t, 136, option(2, wire(Address{0, 1, bob.GID})), option(1, c.address))
		}
		for name, in := range cases {
			want := ErrMalformed
			if name == "checksum" {
				want = ErrChecksum
			}
			if got, err := c.translate(in); !errors.Is(err, want) || !bytes.Equal(got, in) {
				t.Errorf("%s, %s: %v\n in %x\nout %x", form, name, err, in, got)
			}
		}
	}
}

func TestToFabricStaysInItsBuffer(t *testing.T) {
	for _, name := range []string{"ARP request", "Redirect"} {
		c := outgoing(t)[name]
		for size, want := range map[int]error{len(c.fabric) - 1: ErrNoRoom, len(c.fabric): nil} {
			slab := append(slices.Clone(c.host), make([]byte, 100)...)
			_, err := ToFabric(packet.Ethernet{Type: typeOf(c.host)}, slab[:size], len(c.host), alice, knowing(bob))
			if !errors.Is(err, want) || !bytes.Equal(slab[size:], make([]byte, len(slab)-size)) {
				t.Errorf("%s in %d bytes: %v, then %x", name, size, err, slab[size:])
			}
		}
	}
}

func TestNoAllocation(t *testing.T) {
	buf, lookup := make([]byte, 256), knowing(bob)
	for name, c := range outgoing(t) {
		eth := packet.Ethernet{Src: localMAC, Type: typeOf(c.host)}
		allocs := testing.AllocsPerRun(10, func() {
			n, err := ToFabric(eth, buf, copy(buf, c.host), alice, lookup)
			must(t, err)
			_, _, err = ToHost(eth.Type, buf[:n], bob, bob.MAC())
			must(t, err)
			Translates(eth.Type, buf)
			Request(buf, alice, ip1, ip2)
		})
		if allocs != 0 {
			t.Errorf("%s: %v allocations", name, allocs)
		}
	}
}

// mend gives NDP a good checksum, or the fuzzer would get no further.
func mend(b []byte) []byte {
	b = slices.Clone(b)
	if ip, start, ok := findNDP(b); ok && start+4 <= len(ip) {
		ip.SetICMPv6Checksum(start)
	}
	return b
}

// What one end makes of a packet, the other end must accept.
func FuzzToFabric(f *testing.F) {
	for _, c := range outgoing(f) {
		f.Add(c.host)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		b = mend(b)
		out, err := toFabric(b, localMAC, alice, knowing(bob))
		if err == nil {
			_, _, err := toHost(out, carol)
			must(t, err)
		}
		if (err != nil || !Translates(typeOf(b), b)) && !bytes.Equal(out, b) {
			t.Fatalf("changed to %x, with error %v", out, err)
		}
	})
}

func FuzzToHost(f *testing.F) {
	for _, c := range incoming(f) {
		f.Add(c.fabric)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		b = mend(b)
		out, learned, err := toHost(b, alice)
		if err == nil {
			_, err := toFabric(out, localMAC, carol, knowing(bob))
			must(t, err)
		}
		if (err != nil || !Translates(typeOf(b), b)) && !bytes.Equal(out, b) {
			t.Fatalf("changed to %x, with error %v", out, err)
		}
		for _, a := range []Address{learned.Sender, learned.Target} {
			if a != (Address{}) && (!a.IsUnicast() || a.is(alice) || !bytes.Contains(out, macBytes(a.MAC()))) {
				t.Fatalf("learned %v from %x", a, out)
			}
		}
	})
}
