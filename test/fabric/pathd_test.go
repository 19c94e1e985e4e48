//go:build fabric

package fabric

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/daemon"
	"github.com/ipoibd/ipoibd/internal/ibswitch"
	"github.com/ipoibd/ipoibd/test/ibsim/pathdsim"
	"github.com/ipoibd/ipoibd/verbs"
)

// joinState returns what saquery says of a port's membership of a group.
func (s *subnet) joinState(n *node, mgid verbs.GID) string {
	out := s.Run("sm", "saquery", "--smkey", "1", "MCMR", "--mgid", mgid.String(), "--gid", n.status().GID.String())
	if m := regexp.MustCompile(`JoinState\.+(\S+)`).FindStringSubmatch(out); m != nil {
		return m[1]
	}
	return "none"
}

func TestMulticastFollowsSockets(t *testing.T) {
	t.Parallel()
	s := newSubnet(t, &ibswitch.Fabric{})
	a, b := s.start(1), s.start(2)
	a.awaitCarrier()
	b.awaitCarrier()
	_, err := a.Run("ip", "route", "add", "224.0.0.0/4", "dev", tap)
	check(t, err)

	for _, group := range []netip.Addr{netip.MustParseAddr("239.129.2.3"), netip.MustParseAddr("ff05::1234:5678:9abc")} {
		to, mgid := net.UDPAddrFromAddrPort(netip.AddrPortFrom(group, 5000)), arp.MGID(arp.BroadcastMGID(verbs.DefaultPKey), group)
		var sender, receiver *net.UDPConn
		check(t, a.Do(func() (err error) {
			sender, err = net.DialUDP("udp", nil, to)
			return err
		}))
		_, err := sender.Write([]byte("nobody listens"))
		check(t, err)

		start := time.Now()
		check(t, b.Do(func() error {
			link, err := net.InterfaceByName(tap)
			if err == nil {
				receiver, err = net.ListenMulticastUDP("udp", link, to)
			}
			return err
		}))
		heard := await(t, func() error {
			if _, err := sender.Write([]byte("hello")); err != nil {
				return err
			}
			_ = receiver.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
			_, err := receiver.Read(make([]byte, 100))
			return err
		})
		t.Logf("%v is heard within %v of the join", group, since(start, heard))
		if tx, rx := s.joinState(a, mgid), s.joinState(b, mgid); tx != "0x4" || rx != "0x1" {
			t.Errorf("OpenSM has the sender in %v as %s, and the receiver as %s", mgid, tx, rx)
		}

		_, _ = sender.Close(), receiver.Close()
		if kernelDriverIsLoaded() {
			continue // the daemon rightly stays
		}
		await(t, func() error {
			if as := s.joinState(b, mgid); as != "none" {
				return fmt.Errorf("OpenSM still has the receiver in %v as %s", mgid, as)
			}
			return nil
		})
	}
}

func kernelDriverIsLoaded() bool {
	_, err := os.Stat("/sys/module/ib_ipoib")
	return err == nil
}

// Each host with IPv6 makes groups of its own, so a report of each to every host would be N² again.
func TestPathdSparesTheSMItsReports(t *testing.T) {
	t.Parallel()
	s := newSubnet(t, &ibswitch.Fabric{})
	service := pathdsim.Start(t, s.Subnet, "host3", pathd.Key{})
	with, without := s.start(1, func(c *daemon.Config) { c.Pathd = service.GID }), s.start(2)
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
