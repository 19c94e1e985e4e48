//go:build fabric

package fabric

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/daemon"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/ibswitch"
	"github.com/ipoibd/ipoibd/internal/samad"
	"github.com/ipoibd/ipoibd/test/ibsim/pathdsim"
)

const defaultPartition = "Default=0x7fff, ipoib : ALL=full;\n"

func inSecondPartition(c *daemon.Config) { c.Interface.PKey = 0x8001 }

// Each fault leaves the interface up without carrier and with its own reason, and heals with no event to tell of it.
func TestNoCarrier(t *testing.T) {
	for _, c := range []struct{ name, partition, reason string }{
		{"no SM", "", "does not answer: check that it runs"},
		{"no broadcast group", "Second=0x0001 : ALL=full;", "no broadcast group ff12:401b:8001::ffff:ffff"},
		{"group MTU above the port's", "Second=0x0001, ipoib, mtu=5 : ALL=full;", "MTU, 4096, is above the port's, 2048"},
		{"missing P_Key", "Third=0x0002, ipoib : ALL=full;", "P_Key 0x8001 is not in the port's table"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			s := newSubnet(t, &ibswitch.Fabric{})
			if c.partition == "" {
				s.StopSM()
			} else {
				s.Partition(defaultPartition + c.partition + "\n")
			}
			start := time.Now()
			a, b := s.start(1, inSecondPartition), s.start(2, inSecondPartition)
			told := await(t, func() error {
				status := a.status()
				link, err := a.Run("ip", "-o", "link", "show", tap)
				if err != nil || status.Carrier || !strings.Contains(status.CarrierReason, c.reason) || !strings.Contains(link, "<NO-CARRIER,BROADCAST,MULTICAST,UP>") {
					return errors.Join(err, fmt.Errorf("the reason is %q, and ip shows %s", status.CarrierReason, link))
				}
				return nil
			})
			s.Partition(defaultPartition + "Second=0x0001, ipoib : ALL=full;\n")
			up := s.upAt()
			t.Logf("told within %v; carrier within %v of the subnet being up, and ping within %v",
				since(start, told), since(up, a.awaitCarrier()), since(up, a.reach(b.ip4, large)))
		})
	}
}

func TestLimitedMember(t *testing.T) {
	t.Parallel()
	s := newSubnet(t, &ibswitch.Fabric{})
	s.Partition(defaultPartition + "Second=0x0001, ipoib : ALL=limited, 0x0002c90300000021=full;\n")
	a, b := s.start(1, inSecondPartition), s.start(2, inSecondPartition)
	a.awaitCarrier()
	b.awaitCarrier()
	a.reach(b.ip4, large)
	b.reach(a.ip6, large)
	if limited, full := a.status().Subnet.PKey, b.status().Subnet.PKey; limited != 0x0001 || full != 0x8001 {
		t.Errorf("the keys are %v and %v", limited, full)
	}
}

// ibsim carries no MAD that is too long, so these are handed to the simulated card.
func TestBrokenMADsAreCounted(t *testing.T) {
	t.Parallel()
	s := newSubnet(t, &ibswitch.Fabric{})
	service := pathdsim.Start(t, s.Subnet, "host3", pathd.Key{})
	a, b := s.start(1, func(c *daemon.Config) { c.Pathd = service.GID }), s.start(2)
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
