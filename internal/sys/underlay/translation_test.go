package underlay

import (
	"encoding/binary"
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

func sealed(src, dst netip.AddrPort, id uint16, size int) []byte {
	var icrc roce.ICRC
	icrc.SetFlow(src, dst)
	h := roce.Header{Opcode: roce.SendMiddle}
	packet := append(h.Append(nil, size), make([]byte, size)...)
	return binary.LittleEndian.AppendUint32(packet, icrc.Sum(id, packet, nil))
}

func TestTranslatedSourcePort(t *testing.T) {
	for _, hosts := range [][2]string{{"192.0.2.1", "192.0.2.2"}, {"2001:db8::1", "2001:db8::2"}} {
		from := func(port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr(hosts[0]), port) }
		dst := netip.AddrPortFrom(netip.MustParseAddr(hosts[1]), roce.UDPPort)
		var c checker
		passes := func(seen, sent, id uint16) bool {
			c.setFlow(from(seen), dst)
			_, ok := c.check(sealed(from(sent), dst, id, 1024))
			return ok
		}
		for n, step := range []struct {
			seen, sent, id uint16
			passes         bool
		}{
			{1025, roce.UDPPort, 0, true}, {1026, 0xc123, 0, true},
			{1025, roce.UDPPort, 7, true}, {1026, 0xc123, 63, true},
			{1027, 80, 0, false}, // no engine sends from there
			// A source keeps its port, until that has failed four times in a row.
			{0xc001, 0xc001, 0, true}, {0xc001, 0xc002, 0, false}, {0xc001, 0xc001, 0, true},
			{0xc001, 0xc002, 0, false}, {0xc001, 0xc002, 0, false}, {0xc001, 0xc002, 0, false}, {0xc001, 0xc002, 0, false},
			{0xc001, 0xc002, 0, true},
		} {
			if passes(step.seen, step.sent, step.id) != step.passes {
				t.Errorf("from %s, step %d: want %+v", hosts[0], n, step)
			}
		}
	}
}

// Over IPv6 the ICRC has all of its 32 bits, and a source whose packets pass loses none of them.
func TestDamageIsNoTranslation(t *testing.T) {
	src, dst := netip.MustParseAddrPort("[2001:db8::1]:49152"), netip.MustParseAddrPort("[2001:db8::2]:4791")
	var c checker
	c.setFlow(src, dst)
	good := sealed(src, dst, 0, 64)
	for port := uint16(firstSourcePort + 1); isSourcePort(port); port++ {
		_, goodPasses := c.check(good)
		// This is the very damage that another source port would explain.
		if _, badPasses := c.check(sealed(netip.AddrPortFrom(src.Addr(), port), dst, 0, 64)); !goodPasses || badPasses {
			t.Fatalf("intact: %v, as from port %d: %v", goodPasses, port, badPasses)
		}
	}
}
