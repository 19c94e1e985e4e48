//go:build !interop

package ibv

import (
	"net/netip"
	"testing"

	hosts "github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

// Linux lists an address of link scope before a global one, and a newer IPv6 address before an older.
func TestChooseGIDTakesTheLastingAddress(t *testing.T) {
	need.Root(t)
	need.Tools(t, "ip")
	for _, c := range []struct {
		lasting, passing string
		flags            []string
	}{
		{"192.0.2.1/24", "169.254.7.7/16", []string{"scope", "link"}},
		{"2001:db8::1/64", "2001:db8::2/64", []string{"nodad", "preferred_lft", "0"}},
	} {
		lasting, passing := netip.MustParsePrefix(c.lasting), netip.MustParsePrefix(c.passing)
		network, err := hosts.NewNetwork(1500)
		check(t, err)
		t.Cleanup(network.Close)
		h, err := network.AddHost(lasting)
		check(t, err)
		_, err = h.Run("ip", append([]string{"addr", "add", c.passing, "dev", hosts.Device}, c.flags...)...)
		check(t, err)

		p := PortInfo{LinkLayer: verbs.Ethernet, NetDevice: hosts.Device}
		for i, a := range []netip.Prefix{passing, lasting} {
			p.GIDs = append(p.GIDs, GIDEntry{Index: i, GID: verbs.GIDFromAddr(a.Addr()), RoCEv2: true, NetDevice: hosts.Device})
		}
		var got GIDEntry
		check(t, h.Do(func() (err error) {
			got, err = chooseGID(p, nil, interfaceAddrs)
			return err
		}))
		if got.GID.Addr() != lasting.Addr() {
			t.Errorf("chose %v, want %v", got.GID.Addr(), lasting.Addr())
		}
	}
}
