//go:build interop

package interop

import (
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// A card's QP tells nothing of why its retries have run out, so all is up to the probes.
func TestCardFollowsANarrowHop(t *testing.T) {
	need.Tools(t, "nft")
	card, engine := onCard(t, rig.Guest(t), ""), onEngine(t, patient)
	reaches := func(pathMTU int) {
		t.Helper()
		start := time.Now()
		lab.Eventually(t, rig.Patience, func() error {
			card.ping(engine, datapath.MaxMTU)
			return equal(card.peer(engine).PathMTU, pathMTU)
		})
		t.Logf("the path MTU is %d after %v", pathMTU, time.Since(start).Round(time.Millisecond))
	}
	engine.Run(t, "nft 'table ip hop { chain in { type filter hook input priority 0; udp dport 4791 meta length > 1500 drop; }; }'")
	reaches(1024)
	engine.Run(t, "nft delete table ip hop")
	reaches(4096)
}
