//go:build fabric

package fabric

import (
	"fmt"
	"testing"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/test/ibsim/pathdsim"
	"github.com/ipoibd/ipoibd/test/ibswitch"
)

// ibsim carries no MAD that is too long, so these are handed to the simulated card.
func TestBrokenMADsAreCounted(t *testing.T) {
	t.Parallel()
	s := newSubnet(t, &ibswitch.Fabric{})
	service := pathdsim.Start(t, s.Subnet, "host3", pathd.Key{})
	a, b := s.start(1, withPathd(service)), s.start(2)
	a.awaitCarrier()
	b.awaitCarrier()
	a.reach(b.ip4, large)

	dropped := func() uint64 {
		d := a.status().Drops
		return d[drop.BadMAD.String()] + d[drop.StrayMAD.String()] + d[drop.Malformed.String()]
	}
	const rounds = 100
	before, sm := dropped(), a.status().Subnet.SMLID
	for range rounds {
		for class, version := range map[mad.Class]uint8{mad.ClassSA: samad.Version, pathd.Class: pathd.ClassVersion} {
			m := mad.New(mad.Header{Class: class, ClassVersion: version, Method: mad.MethodGetTable.Response(), Attribute: samad.AttrPath})
			// The first segment of a gigabyte, whose others never come.
			copy(m[mad.HeaderLen:], []byte{1, 1, 3, 0, 0, 0, 0, 1, 0x40, 0, 0, 0})
			for _, broken := range [][]byte{m[:30], append(m[:], 0), m[:]} {
				a.card.DeliverMAD(sm, broken)
			}
		}
	}
	await(t, func() error {
		if got := dropped() - before; got < 6*rounds {
			return fmt.Errorf("%d of %d were counted", got, 6*rounds)
		}
		return nil
	})
	a.reach(b.ip6, large)
}
