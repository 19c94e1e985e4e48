//go:build fabric

package fabric

import (
	"errors"
	"testing"

	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/test/ibsim/pathdsim"
	"github.com/ipoibd/ipoibd/test/ibswitch"
)

// Each host with IPv6 makes groups of its own, so a report of each to every host would be N² again.
func TestPathdSparesTheSMItsReports(t *testing.T) {
	t.Parallel()
	s := newSubnet(t, &ibswitch.Fabric{})
	service := pathdsim.Start(t, s.Subnet, "host3", pathd.Key{})
	with, without := s.start(1, withPathd(service)), s.start(2)
	await(t, func() error {
		if !with.status().Subnet.Subscribed || !without.status().Subnet.Subscribed {
			return errors.New("the hosts have not subscribed")
		}
		return nil
	})
	before := without.status().Subnet.Notices
	late := s.start(4)
	with.reach(late.ip6, small)
	await(t, func() error {
		if without.status().Subnet.Notices == before {
			return errors.New("the SM has not reported the new host's groups")
		}
		return nil
	})
	if n := with.status().Subnet.Notices; n != 0 {
		t.Errorf("the host with a pathd got %d notices", n)
	}
}
