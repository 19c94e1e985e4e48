package roce

import (
	"math/rand/v2"
	"net/netip"
	"testing"
)

func TestFoldingAgreesWithTheLibrary(t *testing.T) {
	data := make([]byte, MaxPacketLen+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	var c ICRC
	for _, host := range []string{"192.0.2.1:4791", "[2001:db8::1]:4791"} {
		c.SetFlow(netip.MustParseAddrPort(host), netip.MustParseAddrPort(host))
		for n := range data {
			c.setHead(uint16(n), data[n%64:], n)
			extended := data[:n%4*4]
			if got, want := c.sum(extended, data[n:]), c.sumPlainly(extended, data[n:]); got != want {
				t.Fatalf("%d bytes sum to %#x, not %#x", len(data)-n, got, want)
			}
		}
	}
}

func TestSumIsTheSameWhereverHeadersEnd(t *testing.T) {
	packet := make([]byte, 200)
	_, _ = rand.NewChaCha8([32]byte{}).Read(packet)
	var c ICRC
	c.SetFlow(netip.MustParseAddrPort("[2001:db8::1]:4791"), netip.MustParseAddrPort("[2001:db8::2]:4791"))
	want := c.Sum(0, packet[:BTHLen], packet[BTHLen:])
	for end := BTHLen; end <= len(packet); end += 4 {
		if got := c.Sum(0, packet[:end], packet[end:]); got != want {
			t.Errorf("with %d bytes of headers the sum is %#x, not %#x", end, got, want)
		}
	}
}
