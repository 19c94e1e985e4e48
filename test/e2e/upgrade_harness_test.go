//go:build upgrade

package e2e

import (
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

func TestUpgradeHarnessMeetsTheRelease(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		sender, receiver, flags string
		fails                   bool
		says                    string
	}{
		"from it":            {*release, lab.Binary, "", false, "2  infinite"},
		"to it":              {lab.Binary, *release, "", false, "credits is left out"},
		"to it with credits": {lab.Binary, *release, " --profile credits", true, "older than credits"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nodes := jumbo.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			server := lab.Start(t, b.Host, test.receiver, "bench", "rnr", "-d", "eth0")
			server.Await(t, time.Minute, "Waiting for a client")
			out, err := a.Run(test.sender, strings.Fields("bench rnr -d eth0 -n 100 --stall 0 --repeats 1 "+b.outer+test.flags)...)
			if (err != nil) != test.fails || !strings.Contains(out, test.says) {
				t.Errorf("it ended with %v, and should say %q:\n%s", err, test.says, out)
			}
			lab.Check(t, server.Wait())
		})
	}
}
