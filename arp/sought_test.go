package arp

import (
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

func TestSought(t *testing.T) {
	for from, to := range map[string]string{"192.0.2.1": "192.0.2.2", "2001:db8::1": "2001:db8::2"} {
		target, buf := netip.MustParseAddr(to), make([]byte, MaxRequestLen)
		kind, n, _ := Request(buf, Address{QPN: 2}, netip.MustParseAddr(from), target)
		if got := Sought(kind, buf[:n]); got != target {
			t.Errorf("a request for %v seeks %v", target, got)
		}
		for short := range n {
			if got := Sought(kind, buf[:short]); got.IsValid() {
				t.Errorf("%d bytes of it seek %v", short, got)
			}
		}
		if kind == packet.ARP {
			buf[arpHeaderLen-1]++
		} else {
			buf[packet.IPv6HeaderLen] = neighborAdvertisement
		}
		if got := Sought(kind, buf[:n]); got.IsValid() {
			t.Errorf("an answer seeks %v", got)
		}
	}
}
