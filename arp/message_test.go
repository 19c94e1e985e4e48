package arp

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// Translation changes nothing that a packet says of IP addresses.
func FuzzDescribe(f *testing.F) {
	mac, self := packet.MAC{2, 1, 2, 3, 4, 5}, Address{QPN: 7, GID: [16]byte{15: 7}}
	for _, text := range []string{"192.0.2.1", "2001:db8::1"} {
		buf, src := make([]byte, MaxRequestLen), netip.MustParseAddr(text)
		kind, n, _ := HostRequest(buf, mac, src, src.Next())
		if m := Describe(kind, buf[:n]); m.Claims != src || m.At != mac || m.Seeks != src.Next() {
			f.Fatalf("a request from %v says %+v", src, m)
		}
		f.Add(uint16(kind), buf[:n])
	}
	f.Fuzz(func(t *testing.T, etherType uint16, b []byte) {
		kind := packet.EtherType(etherType)
		before, buf := Describe(kind, b), append(bytes.Clone(b), make([]byte, 32)...)
		n, err := ToFabric(packet.Ethernet{Src: mac, Type: kind}, buf, len(b), self, func(packet.MAC) (Address, bool) { return Address{}, false })
		if before.At = (packet.MAC{}); err == nil && Describe(kind, buf[:n]) != before {
			t.Errorf("%+v became %+v", before, Describe(kind, buf[:n]))
		}
	})
}
