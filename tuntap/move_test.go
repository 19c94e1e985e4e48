package tuntap

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/app/host"
)

// move sends a link to another host, and returns the name of that host's namespace.
func move(t *testing.T, name string, from, to *host.Host) (namespace string) {
	t.Helper()
	must(t, to.Do(func() error {
		ns, err := os.Open("/proc/thread-self/ns/net")
		if err != nil {
			return err
		}
		defer func() { _ = ns.Close() }()
		namespace, _ = os.Readlink(ns.Name())
		return from.Netlink().LinkSetNsFd(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}, int(ns.Fd()))
	}))
	return namespace
}

func TestDeviceIsFollowedThroughNamespaces(t *testing.T) {
	home, first, second := newHost(t), newHost(t), newHost(t)
	d := open(t, home, config())
	// Its index is taken there, and its name is taken at home once it has left.
	ip(t, first, fmt.Sprintf("link add other index %d type bridge", d.Index()))
	want := Link{Name: "tap0", MAC: hostMAC, MTU: 65520}
	from := home
	for n, to := range []*host.Host{first, second, home, second} {
		want.Namespace, want.Up, want.Carrier = move(t, "tap0", from, to), false, false
		if to == home {
			want.Namespace = ""
		}
		if n == 0 {
			ip(t, home, "tuntap add tap0 mode tap")
		}
		await(t, d.Watcher(), want)
		if n == 0 {
			ip(t, home, "link del tap0")
		}
		want.MTU, want.Up, want.Carrier = 2000+n, true, true
		ip(t, to, fmt.Sprintf("link set tap0 mtu %d up", want.MTU))
		await(t, d.Watcher(), want)
		ip(t, to, "address add 192.0.2.1/24 dev tap0")
		wantHostAt(t, d, to, "tap0")
		if out, _ := to.Run("cat", sysctlPath("tap0", "ipv6", "keep_addr_on_down")); out != "1\n" {
			t.Errorf("keep_addr_on_down is %q after move %d", out, n)
		}
		if shown := ip(t, to, "link show tap0"); !strings.HasPrefix(shown, fmt.Sprint(d.Index(), ":")) {
			t.Errorf("the index is not %d: %s", d.Index(), shown)
		}
		from = to
	}
	second.Close() // nothing else holds it
	await(t, d.Watcher(), Link{Deleted: true})
	if _, err := d.Groups(); !errors.Is(err, ErrGone) {
		t.Errorf("Groups: %v", err)
	}
}

// wantHostAt requires that d finds the address, a neighbour and groups that h has on a link.
func wantHostAt(t *testing.T, d *Device, h *host.Host, link string) {
	t.Helper()
	ip(t, h, fmt.Sprintf("neigh add %v lladdr %v dev %s nud stale", peer4, peerMAC, link))
	if got, err := d.Neighbors(peerMAC); !slices.Equal(got, []Neighbor{{peer4, host4}}) {
		t.Errorf("neighbours: %v, %v", got, err)
	}
	if got, err := d.Addrs(); !slices.Contains(got, host4) {
		t.Errorf("addresses: %v, %v", got, err)
	}
	for _, group := range []string{"239.1.2.3", "ff05::123"} {
		ip(t, h, fmt.Sprintf("address add %s dev %s autojoin", group, link))
		if got, err := d.Groups(); !slices.Contains(got, netip.MustParseAddr(group)) {
			t.Errorf("no %s among the groups: %v, %v", group, got, err)
		}
		ip(t, h, fmt.Sprintf("address del %s dev %s autojoin", netip.PrefixFrom(netip.MustParseAddr(group), netip.MustParseAddr(group).BitLen()), link))
	}
}

func TestHostIsFoundOnTheMaster(t *testing.T) {
	h := newHost(t)
	d := open(t, h, Config{Name: "tap0"})
	ip(t, h, "link add br0 up type bridge")
	ip(t, h, "link set tap0 master br0 up")
	ip(t, h, "address add 192.0.2.1/24 dev br0")
	wantHostAt(t, d, h, "br0")
}
