package tuntap

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestTunnelsAreFollowed(t *testing.T) {
	need.Tools(t, "ss")
	home, abroad := newHost(t), newHost(t)
	d := open(t, home, config())
	var last atomic.Pointer[Tunnels]
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- d.FollowTunnels(ctx, func(found Tunnels) { last.Store(&found) }) }()
	defer func() { stop(); must(t, <-ended) }()

	// The ends must be these, and Linux must have a socket for each.
	all := []string{"192.0.2.1:4789", "[2001:db8::1]:4789", "192.0.2.1:8472", "[2001:db8::1]:8472", "192.0.2.2:4789"}
	expect := func(h *host.Host, want ...string) {
		t.Helper()
		for end := time.Now().Add(30 * time.Second); ; time.Sleep(10 * time.Millisecond) {
			found := last.Load()
			got := slices.DeleteFunc(slices.Clone(all), func(s string) bool { return found == nil || !found.End(netip.MustParseAddrPort(s)) })
			if slices.Equal(got, want) {
				break
			}
			if time.Now().After(end) {
				t.Fatalf("tunnels end at %v, want %v", got, want)
			}
		}
		for _, s := range want {
			family := map[bool]string{true: "-4", false: "-6"}[netip.MustParseAddrPort(s).Addr().Is4()]
			if out, err := h.Run("ss", "-Hlnu", family); err != nil || !strings.Contains(out, s[strings.LastIndex(s, ":"):]) {
				t.Errorf("no socket for %s (%v):\n%s", s, err, out)
			}
		}
	}
	ip(t, home, "link add down type vxlan id 1 dstport 8472")
	ip(t, home, "link add four up type vxlan id 1 dstport 4789")
	expect(home, all[0])
	ip(t, home, "link add six up type vxlan id 1 dstport 8472 local 2001:db8::1")
	expect(home, all[0], all[3])
	ip(t, home, "link del six")
	ip(t, home, "addr add 192.0.2.2/32 dev lo")
	expect(home, all[0], all[4])
	ip(t, home, "link set four down")
	expect(home)

	// One that has been moved keeps its socket where it was made.
	move(t, "tap0", home, abroad)
	move(t, "four", home, abroad)
	ip(t, abroad, "link set four up")
	ip(t, abroad, "addr add 192.0.2.1/24 dev tap0")
	ip(t, abroad, "addr add 2001:db8::1/64 dev tap0 nodad")
	ip(t, abroad, "link add both up type vxlan external dstport 8472")
	expect(abroad, all[2], all[3])
}
