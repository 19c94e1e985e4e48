//go:build fabric

package fabric

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/test/ibswitch"
	"github.com/ipoibd/ipoibd/verbs"
)

// routedSubnet has a prefix of its own, and two LIDs for each port. It returns its router's.
func routedSubnet(t *testing.T, f *ibswitch.Fabric, own, other int) (*subnet, []verbs.LID) {
	s := newSubnet(t, f)
	s.configure("opensm.conf", fmt.Sprintf("subnet_prefix 0xfec000000000000%d\nlmc 1", own))
	s.configure("prefix-routes.conf", fmt.Sprintf("0xfec000000000000%d *", other))
	s.RestartSM()
	port := s.Attach("router", false)
	defer port.Close()
	router, err := port.Info()
	check(t, err)
	return s, []verbs.LID{router.LID, router.LID + 1}
}

// OpenSM's path leads to the router's first LID, and the router sends from its second.
func TestRouter(t *testing.T) {
	t.Parallel()
	f := &ibswitch.Fabric{}
	near, nearLIDs := routedSubnet(t, f, 1, 2)
	far, farLIDs := routedSubnet(t, f, 2, 1)
	ibswitch.Route(near.data, nearLIDs, far.data, farLIDs)

	b := far.start(2)
	address := b.status().Address
	a := near.start(1, func(c *daemon.Config) {
		c.Interface.Neighbors = map[netip.Addr]arp.Address{b.ip4: address, b.ip6: address}
	})
	a.awaitCarrier()
	b.awaitCarrier()
	start := time.Now()
	t.Logf("a large ping is answered within %v", since(start, a.reach(b.ip4, large)))
	a.reach(b.ip6, large)
	startFlow(t, a, b).finish()

	for n, router := range map[*node][]verbs.LID{a: nearLIDs, b: farLIDs} {
		s := n.status()
		t.Logf("%v made %d path queries", s.GID, s.Subnet.PathQueries)
		if p := s.Peers[0]; s.Subnet.PathQueries != 2 || p.State != datapath.PeerConnected || p.LID != router[0] || s.Drops[drop.WrongSource.String()] != 0 {
			t.Errorf("%v has peer %+v, and drops %v", s.GID, p, s.Drops)
		}
	}
}
