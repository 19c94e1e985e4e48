package daemon

import (
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
)

func TestOnlyItsOwnTAPGoesWithTheDaemon(t *testing.T) {
	keep := func(c *Config) { c.Keep = true }
	for _, tc := range []struct {
		name, before string
		reloads      [][]Config
		stays        bool
	}{
		{"its own, no longer kept", "", [][]Config{{partition(1, 1)}}, false},
		{"its own, kept again", "", [][]Config{{partition(1, 1)}, {partition(1, 1, keep)}}, true},
		{"its own, rebuilt", "", [][]Config{{partition(1, 1, inDatagramMode)}}, false},
		{"another's", "ip tuntap add ibcm1 mode tap", [][]Config{{partition(1, 1)}}, true},
		{"another's with queues", "ip tuntap add ibcm1 mode tap multi_queue", [][]Config{{partition(1, 1)}}, true},
		{"another's, rebuilt", "ip tuntap add ibcm1 mode tap", [][]Config{{partition(1, 1, inDatagramMode)}}, true},
		{"another's, removed", "ip tuntap add ibcm1 mode tap", [][]Config{{partition(1, 1)}, {partition(2, 1)}}, true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			h, _ := hosts(t)
			if tc.before != "" {
				lab.Run(t, h, tc.before)
			}
			r := run(t, h, partition(1, 1, keep))
			for _, configs := range tc.reloads {
				r.apply(configs...)
			}
			r.shutDown()
			lab.Check(t, r.wait())
			if _, err := h.Netlink().LinkByName("ibcm1"); (err == nil) != tc.stays {
				t.Errorf("the TAP is to stay: %v; looking for it: %v", tc.stays, err)
			}
		})
	}
}
