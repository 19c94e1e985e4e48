package daemon

import (
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/names"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

// The peers are literals and localhost, so that no name server is asked.
func TestPeersAreOtherHostsOfTheFamily(t *testing.T) {
	need.Root(t)
	var own []netip.Prefix
	for _, s := range []string{"192.0.2.1/24", "203.0.113.1/24", "2001:db8::1/64"} {
		own = append(own, netip.MustParsePrefix(s))
	}
	pair, err := host.NewPair(1500, own, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer pair.Close()

	cache := names.New(names.Config{Log: slog.New(slog.DiscardHandler), Changed: func() {}, Lookup: net.DefaultResolver.LookupNetIP})
	defer cache.Close()

	const v4, v6 = "192.0.2.1", "2001:db8::1"
	for _, tc := range []struct{ self, peers, want, refusal string }{
		{v4, "", "[]", ""},
		{v4, "192.0.2.3 192.0.2.2", "[192.0.2.3 192.0.2.2]", ""},
		{v4, "192.0.2.2 ::ffff:192.0.2.2 ::FFFF:C000:202 192.0.2.2", "[192.0.2.2]", ""},
		{v6, "2001:DB8::2 2001:0db8:0:0:0:0:0:2 fe80::2%eth0", "[2001:db8::2 fe80::2]", ""},

		// One list serves every host.
		{v4, "192.0.2.1 192.0.2.2", "[192.0.2.2]", ""},
		{v4, "203.0.113.1 2001:db8::1", "[]", ""},
		{v4, "localhost LocalHost 127.0.1.1 ::1", "[]", ""},
		{v6, "localhost 192.0.2.1", "[]", ""},
		{"127.0.0.1", "127.0.0.1 127.0.0.2", "[127.0.0.2]", ""},

		{v4, "2001:db8::2", "[]", "--peer 2001:db8::2 cannot be reached from 192.0.2.1"},
		{v6, "192.0.2.2", "[]", "address family"},
		{v4, "192.0.2.256", "[]", "has no address"},
		{v4, "192.0.2", "[]", "has no address"},
		{v4, "node1..example", "[]", "has no address"},
		{v4, "node1:4791", "[]", "has no address"},
		{v4, "239.1.2.3", "[]", "not one host"},
		{v4, "0.0.0.0", "[]", "not one host"},
		{v4, "255.255.255.255", "[]", "not one host"},
		{v6, "ff02::1", "[]", "not one host"},
		{v6, "::", "[]", "not one host"},
	} {
		w := &want{Config: Config{Name: "ibcm0", Peers: strings.Fields(tc.peers)}}
		w.at.Name, w.at.GID = "eth0", verbs.GIDFromAddr(netip.MustParseAddr(tc.self))
		for _, name := range w.names() {
			_, _ = cache.Addrs(name)
		}
		cache.Await(patience)
		err := Check([]Config{w.Config})
		if err == nil {
			err = pair.A.Do(func() error { return w.findHosts(cache) })
		}
		got := w.hosts.Peers
		if fmt.Sprint(got) != tc.want || (err == nil) != (tc.refusal == "") || !strings.Contains(fmt.Sprint(err), tc.refusal) {
			t.Errorf("%s from %s: got %v, %v; want %s, %q", tc.peers, tc.self, got, err, tc.want, tc.refusal)
		}
	}
}
