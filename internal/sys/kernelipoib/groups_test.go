package kernelipoib

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

const devMcast = `2    eth0            1     0     333300000001
3    ib0             1     0     00ffffffff12601bffff00000000000000000001
3    ib0             1     0     00ffffffff12401bffff00000000000000000001
10004 a-name-of-15-b. 2     1     00ffffffff12401b80010000000000000f010203
`

func TestParseDevMcast(t *testing.T) {
	gid := func(text string) verbs.GID { return netip.MustParseAddr(text).As16() }
	want := map[int][]verbs.GID{
		3:     {gid("ff12:601b:ffff::1"), gid("ff12:401b:ffff::1")},
		10004: {gid("ff12:401b:8001::f01:203")},
	}
	if got := parseDevMcast(devMcast); !maps.EqualFunc(got, want, slices.Equal) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func FuzzParseDevMcast(f *testing.F) {
	f.Add(devMcast)
	f.Fuzz(func(t *testing.T, table string) {
		groups := slices.Concat(slices.Collect(maps.Values(parseDevMcast(table)))...)
		if len(groups) > strings.Count(table, "\n")+1 {
			t.Errorf("%d groups", len(groups))
		}
	})
}
