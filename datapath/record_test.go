package datapath

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
)

// The neighbour sends nothing after the restart, so only the record can lead to it.
func TestRestartedHostAsksForItsNeighbors(t *testing.T) {
	for name, c := range map[string]struct {
		asked  bool // the neighbour asked for the host, and not the reverse
		harm   func(n *node)
		mended bool
	}{
		"that asked for it":   {true, func(*node) {}, true},
		"that it asked for":   {false, func(*node) {}, true},
		"after two restarts":  {true, func(n *node) { n.start(2); n.rig.now = n.rig.now.Add(time.Second); n.kill() }, true},
		"its address is gone": {true, func(n *node) { n.ip = n.ip.Next().Next() }, false},
		"a damaged record":    {true, func(n *node) { must(0, os.WriteFile(n.Record, []byte{0xff, 0}, 0o600)) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := settled(t, newSubnetRig(1))
			host, neighbor := r.add(func(s *settings) { s.Record = filepath.Join(t.TempDir(), "record") }), r.add()
			r.run(ms)
			if c.asked {
				r.meet(neighbor, host)
			} else {
				r.meet(host, neighbor)
			}
			r.run(ms)
			ip, old := host.ip, host.mac
			host.kill()
			c.harm(host)
			clear(host.neighbors)
			host.start(1)
			r.run(100 * ms)
			if got := neighbor.neighbors[ip]; c.mended && got != host.mac || !c.mended && got != old || old == host.mac {
				t.Errorf("the neighbour has %v; the MAC was %v, and is %v", got, old, host.mac)
			}
			r.run(2 * neigh.PeerLife)
			if _, err := os.Stat(host.Record); c.mended && err == nil {
				t.Error("the record outlasts its neighbours")
			}
		})
	}
}
