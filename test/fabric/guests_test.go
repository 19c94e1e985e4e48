//go:build fabric

package fabric

import (
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/host"
	"github.com/ipoibd/ipoibd/internal/ibswitch"
	"github.com/ipoibd/ipoibd/internal/need"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestGuestsGroupsAreJoined(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ip")
	s := newSubnet(t, &ibswitch.Fabric{})
	a, b := s.start(1), s.start(2)
	a.awaitCarrier()
	b.awaitCarrier()
	run := func(h *host.Host, script string) {
		t.Helper()
		_, err := h.Run("sh", "-ec", script)
		check(t, err)
	}
	guest, err := host.New()
	check(t, err)
	t.Cleanup(guest.Close)
	resider := exec.Command("sleep", "600")
	check(t, guest.Start(resider))
	go func() { _ = resider.Wait() }()
	run(a.Host, "ip route add 224.0.0.0/4 dev "+tap)
	run(b.Host, "ip link add br0 up type bridge; ip link add guest up master br0 type veth peer name eth0 netns "+strconv.Itoa(resider.Process.Pid))

	// The guest has made all its reports before it is bridged to the TAP, as before a daemon starts. Only a query finds its groups.
	for _, setting := range []string{"ipv4/conf/eth0/igmpv3_unsolicited_report_interval", "ipv6/conf/eth0/mldv2_unsolicited_report_interval"} {
		check(t, guest.Sysctl(setting, "10"))
	}
	check(t, guest.Sysctl("ipv6/conf/eth0/accept_dad", "0"))
	run(guest, "ip link set eth0 up; ip addr add 198.51.100.11/24 dev eth0; ip addr add 2001:db8::11/64 dev eth0")
	receivers := map[*net.UDPAddr]*net.UDPConn{}
	for _, group := range []string{"239.129.2.3:5000", "[ff05::1234:5678:9abc]:5001"} {
		to := net.UDPAddrFromAddrPort(netip.MustParseAddrPort(group))
		check(t, guest.Do(func() error {
			link, err := net.InterfaceByName("eth0")
			if err == nil {
				receivers[to], err = net.ListenMulticastUDP("udp", link, to)
			}
			return err
		}))
	}
	time.Sleep(200 * time.Millisecond)
	run(b.Host, "ip link set "+tap+" master br0")
	run(guest, "ping -c1 -w40 "+a.ip4.String())

	a.reach(netip.MustParseAddr("2001:db8::11"), small)
	for to, receiver := range receivers {
		var sender *net.UDPConn
		check(t, a.Do(func() (err error) {
			sender, err = net.DialUDP("udp", nil, to)
			return err
		}))
		await(t, func() error {
			if _, err := sender.Write([]byte("hello")); err != nil {
				return err
			}
			_ = receiver.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
			_, err := receiver.Read(make([]byte, 100))
			return err
		})
		_, _ = sender.Close(), receiver.Close()
	}
	for to := range receivers {
		await(t, func() error {
			if state := s.joinState(b, arp.MGID(arp.BroadcastMGID(verbs.DefaultPKey), to.AddrPort().Addr())); state == "0x1" {
				return fmt.Errorf("OpenSM still has the guest's host in %v", to)
			}
			return nil
		})
	}
}
