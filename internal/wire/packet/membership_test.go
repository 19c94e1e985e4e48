package packet_test

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

func FuzzMemberships(f *testing.F) {
	// After IGMPv3's header: a join, a leave, a join of one source with auxiliary data, and a source blocked.
	report := slices.Concat(packet.PutIGMPQuery(make([]byte, packet.MaxQueryLen))[:24], []byte{
		0x22, 0, 0, 0, 0, 0, 0, 4,
		4, 0, 0, 0, 239, 0, 0, 1,
		3, 0, 0, 0, 239, 0, 0, 2,
		5, 1, 0, 1, 232, 0, 0, 3, 192, 0, 2, 1, 9, 9, 9, 9,
		6, 0, 0, 1, 232, 0, 0, 4, 192, 0, 2, 1,
	})
	report[3] = byte(len(report))
	var told []string
	report.Memberships(func(group netip.Addr, member bool) { told = append(told, fmt.Sprint(group, member)) })
	if !slices.Equal(told, []string{"239.0.0.1 true", "239.0.0.2 false", "232.0.0.3 true"}) {
		f.Fatalf("the report tells %q", told)
	}
	f.Add(uint16(packet.IPv4), []byte(report))
	f.Add(uint16(packet.IPv6), []byte(packet.PutMLDQuery(make([]byte, packet.MaxQueryLen), netip.MustParseAddr("fe80::1"))))
	f.Fuzz(func(t *testing.T, etherType uint16, b []byte) {
		if ip, err := packet.ParseIP(packet.EtherType(etherType), b); err == nil {
			ip.Memberships(func(group netip.Addr, _ bool) {
				if !group.IsMulticast() || group.Is4() != ip.Is4() || !bytes.Contains(ip, group.AsSlice()) {
					t.Errorf("%v is no group of the packet", group)
				}
			})
		}
	})
}
