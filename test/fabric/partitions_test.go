//go:build fabric

package fabric

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/test/ibswitch"
)

const defaultPartition = "Default=0x7fff, ipoib : ALL=full;\n"

// addSecond gives a node an interface in the second partition too, and returns its address.
func (n *node) addSecond() netip.Addr {
	n.t.Helper()
	second, ip := n.config, netip.AddrFrom4([4]byte{203, 0, 113, n.ip4.As4()[3]})
	second.Name, second.Addrs = "ibcm1", []netip.Prefix{netip.PrefixFrom(ip, 24)}
	second.Interface.PKey = 0x8001
	check(n.t, n.daemon.Apply([]daemon.Config{n.config, second}))
	return ip
}

// Two limited members talk to a full one and not to each other, while interfaces come and go beside a first.
func TestPartitionsOfOnePort(t *testing.T) {
	t.Parallel()
	s := newSubnet(t, &ibswitch.Fabric{})
	s.Partition(defaultPartition + "Second=0x0001, ipoib : ALL=limited, 0x0002c90300000021=full;\n")
	a, full, c := s.start(1), s.start(2), s.start(3)
	a.reach(c.ip4, large)

	fullIP, limitedIP := full.addSecond(), c.addSecond()
	for range 3 {
		own := a.addSecond()
		a.reach(fullIP, large)
		full.reach(own, large)
		check(t, a.daemon.Apply([]daemon.Config{a.config}))
	}

	a.addSecond()
	a.reach(fullIP, large)
	c.reach(fullIP, large)
	before := c.status().Drops[drop.BadPKey.String()]
	await(t, func() error {
		if a.ping(limitedIP, small) == nil {
			t.Fatal("two limited members talk")
		}
		if drops := c.status().Drops; drops[drop.BadPKey.String()] == before {
			return fmt.Errorf("not counted: %v", drops)
		}
		return nil
	})
	a.reach(c.ip4, large)
	if s := a.status(); s.Name != tap || s.Counters.Reconnects > 0 {
		t.Errorf("the first interface was disturbed: %+v", s)
	}
}
