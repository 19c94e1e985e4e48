package tuntap

import (
	"net/netip"
	"slices"
	"testing"
)

func TestGroups(t *testing.T) {
	h := newHost(t)
	d := open(t, h, config())
	for _, join := range []string{"239.129.2.3 dev tap0", "ff05::1234:5678:9abc dev tap0", "239.9.9.9 dev lo", "ff05::9 dev lo"} {
		ip(t, h, "address add "+join+" autojoin")
	}
	expect := func(members map[string]bool) {
		t.Helper()
		groups, err := d.Groups()
		must(t, err)
		fromProc, err := d.readIGMP([]int{d.Index()})
		must(t, err)
		slices.SortFunc(fromProc, netip.Addr.Compare)
		if v4 := slices.DeleteFunc(slices.Clone(groups), netip.Addr.Is6); !slices.Equal(v4, fromProc) {
			t.Errorf("got %v, but /proc has %v", v4, fromProc)
		}
		for group, want := range members {
			if slices.Contains(groups, netip.MustParseAddr(group)) != want {
				t.Errorf("%s is in %v: want %t", group, groups, want)
			}
		}
	}
	expect(map[string]bool{
		"224.0.0.1": true, "ff02::1": true, "ff02::1:ff00:1": true, "239.129.2.3": true, "ff05::1234:5678:9abc": true,
		"239.9.9.9": false, "ff05::9": false,
	})
	ip(t, h, "address del 239.129.2.3/32 dev tap0 autojoin")
	expect(map[string]bool{"224.0.0.1": true, "239.129.2.3": false})
}

func FuzzGroupTables(f *testing.F) {
	f.Add("Idx\tDevice    : Count Querier\n1\tlo        :     1      V3\n\t\t\t\t010000E0     1 0:00000000\t\t0\n")
	f.Fuzz(func(t *testing.T, table string) {
		if slices.ContainsFunc(parseIGMP(table, 1), netip.Addr.Is6) {
			t.Error("a group of the wrong family")
		}
	})
}
