package underlay_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// newPair returns two hosts, of which the first has no address but what the ip commands in setup give it.
func newPair(t *testing.T, setup string) *host.Pair {
	t.Helper()
	need.Root(t)
	need.Tools(t, "ip")
	pair, err := host.NewPair(4200, nil, lab.Prefixes("2001:db8::b/64"))
	lab.Check(t, err)
	t.Cleanup(pair.Close)
	for command := range strings.SplitSeq(strings.TrimSuffix("addr flush dev eth0;"+setup, ";"), ";") {
		lab.Run(t, pair.A, "ip "+command)
	}
	return pair
}

func find(h *host.Host, device string) (e underlay.Endpoint, err error) {
	err = h.Do(func() error { e, err = underlay.Find(device); return err })
	return e, err
}

func TestFind(t *testing.T) {
	const (
		linkLocal = "addr add fe80::1/64 dev eth0;"
		global    = "addr add 2001:db8::1/64 dev eth0;"
		v4        = "addr add 192.0.2.1/24 dev eth0; addr add 192.0.2.7/24 dev eth0;"
	)
	for _, tc := range []struct{ name, setup, device, want string }{
		{"the primary IPv4 address first", linkLocal + global + v4, "eth0", "192.0.2.1"},
		{"then a global IPv6 one", global + linkLocal, "eth0", "2001:db8::1"},
		{"then the link-local one", linkLocal, "eth0", "fe80::1"},
		{"not one that is deprecated", global + "addr add 2001:db8::2/64 dev eth0 preferred_lft 0", "eth0", "2001:db8::1"},
		{"not zeroconf's, which the kernel lists first", v4 + "addr add 169.254.0.9/16 dev eth0 scope link", "eth0", "192.0.2.1"},
		{"not one without a subnet", "addr add 192.0.2.100/32 dev eth0;" + v4, "eth0", "192.0.2.1"},
		{"nor over IPv6", "addr add 2001:db8::100/128 dev eth0;" + global, "eth0", "2001:db8::1"},
		{"but that if it is the only one", "addr add 192.0.2.100/32 dev eth0;" + global, "eth0", "192.0.2.100"},
		{"not an alias that came first", "addr add 192.0.2.100/24 dev eth0 label eth0:vip;" + v4, "eth0", "192.0.2.1"},
		{"a lease, though it came second", "addr add 192.0.2.100/24 dev eth0; addr add 192.0.2.1/24 dev eth0 valid_lft 900 preferred_lft 900", "eth0", "192.0.2.1"},
		{"the older IPv6 address", global + "addr add 2001:db8::100/64 dev eth0", "eth0", "2001:db8::1"},
		{"our end of a point-to-point link", "addr add 192.0.2.1 peer 192.0.2.2 dev eth0", "eth0", "192.0.2.1"},
		{"spaces", v4, " eth0\r\n", "192.0.2.1"},
		{"an alternative name", v4 + "link property add dev eth0 altname enp5s0", "enp5s0", "192.0.2.1"},
		{"a secondary address", v4, "192.0.2.7", "192.0.2.7"},
		{"a GID", v4, "::FFFF:192.0.2.7", "192.0.2.7"},
		{"a GID in full", v4 + global, "2001:0DB8:0000:0000:0000:0000:0000:0001", "2001:db8::1"},
		{"a zone", "addr add fe80::1/64 dev lo;" + linkLocal, "fe80::1%eth0", "fe80::1"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			h := newPair(t, tc.setup).A
			link, err := h.Netlink().LinkByName("eth0")
			lab.Check(t, err)
			e, err := find(h, tc.device)
			if err != nil || e.Addr.String() != tc.want || e.Name != "eth0" || e.MTU != 4200 || e.Index != link.Attrs().Index {
				t.Errorf("got %+v, %v; want %s", e, err, tc.want)
			}
		})
	}
}

func TestFindPassesOverAnotherHostsAddress(t *testing.T) {
	h := newPair(t, "addr add fe80::1/64 dev eth0").A
	lab.Check(t, h.Sysctl("ipv6/conf/eth0/accept_dad", "1"))
	lab.Run(t, h, "ip addr add 2001:db8::b/64 dev eth0")
	lab.Eventually(t, time.Minute, func() error {
		if lab.Run(t, h, "ip -6 addr show dadfailed") == "" {
			return errors.New("the duplicate is not detected")
		}
		return nil
	})
	if e, err := find(h, "eth0"); err != nil || e.Addr.String() != "fe80::1" {
		t.Errorf("got %+v, %v", e, err)
	}
}

// keepalived 2.3 marks its addresses, which iproute2 6.1 cannot do.
func TestFindPassesOverKeepalivedsAddress(t *testing.T) {
	h := newPair(t, "").A
	link, err := h.Netlink().LinkByName("eth0")
	lab.Check(t, err)
	const ifaProto = 11
	header := nl.NewIfAddrmsg(unix.AF_INET)
	header.Index, header.Prefixlen = uint32(link.Attrs().Index), 24
	request := nl.NewNetlinkRequest(unix.RTM_NEWADDR, unix.NLM_F_CREATE|unix.NLM_F_ACK)
	request.Data = []nl.NetlinkRequestData{header, nl.NewRtAttr(unix.IFA_LOCAL, []byte{192, 0, 2, 100}), nl.NewRtAttr(ifaProto, []byte{unix.RTPROT_KEEPALIVED})}
	lab.Check(t, h.Do(func() error { _, err := request.Execute(unix.NETLINK_ROUTE, 0); return err }))
	if e, err := find(h, "eth0"); err != nil || !e.Floating {
		t.Errorf("alone, it is %+v, %v", e, err)
	}
	lab.Run(t, h, "ip addr add 192.0.2.1/24 dev eth0")
	if e, err := find(h, "eth0"); err != nil || e.Addr.String() != "192.0.2.1" || e.Floating {
		t.Errorf("got %+v, %v", e, err)
	}
}

func TestFindOnARoutedHost(t *testing.T) {
	const (
		own    = "addr add 203.0.113.1/32 dev lo;"
		narrow = "link add narrow mtu 1400 up type veth peer name far;"
		tap    = "tuntap add dev tap0 mode tap vnet_hdr; link set tap0 mtu 1300 up; link add br0 up type bridge; link set tap0 master br0;"
	)
	for _, tc := range []struct {
		name, setup string
		mtu         int
	}{
		{"the least MTU before there are routes", narrow, 1400},
		{"then that of the routes", narrow + "route add 0.0.0.0/0 via inet6 fe80::2 dev eth0", 4200},
		{"of all next hops", narrow + "link set far mtu 1300 up; route add 0.0.0.0/0 nexthop via inet6 fe80::2 dev eth0 nexthop via inet6 fe80::2 dev narrow", 1400},
		{"never a TAP's", tap + "route add 0.0.0.0/0 via inet6 fe80::2 dev br0", 4200},
		{"no uplink", tap + narrow + "link set eth0 down", 0},
	} {
		e, err := find(newPair(t, own+tc.setup).A, "lo")
		if e.MTU != tc.mtu || errors.Is(err, underlay.ErrNoUplink) != (tc.mtu == 0) || err == nil && (e.Addr.String() != "203.0.113.1" || e.Subnet.IsValid()) {
			t.Errorf("%s: got %+v, %v", tc.name, e, err)
		}
	}
}

func TestFindRefusals(t *testing.T) {
	const v4 = "addr add 192.0.2.1/24 dev eth0;"
	for _, tc := range []struct {
		setup, device, cure string
		unknown             bool
	}{
		{v4, "ETH0", "one of lo, eth0", true},
		{v4, "", "one of lo, eth0", true},
		{v4, "192.0.2.1/24", "without /24", false},
		{v4, "192.0.2.2", "`ip addr` shows", false},
		{"addr add fe80::1/64 dev eth0", "fe80::1%lo", "`ip addr` shows", false},
		{"", "eth0", "ip addr add ADDRESS/LENGTH dev eth0", false},
		{v4 + "link set eth0 down", "eth0", "ip link set eth0 up", false},
		{v4 + "link set eth0 down", "192.0.2.1", "ip link set eth0 up", false},
	} {
		_, err := find(newPair(t, tc.setup).A, tc.device)
		if !strings.Contains(fmt.Sprint(err), tc.cure) || errors.Is(err, underlay.ErrNoDevice) != tc.unknown {
			t.Errorf("%q after %q: got %v, want %q", tc.device, tc.setup, err, tc.cure)
		}
	}
}
