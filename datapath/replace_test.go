package datapath

import (
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// burst raises the floor of to's receive queue.
func (r *rig) burst(t *testing.T, from, to *node) {
	t.Helper()
	to.frozen = true
	from.send(to, 0, 200, 3000)
	r.run(20 * ms)
	to.frozen = false
	r.run(20 * ms)
	if s := to.status().SRQ; s.Posted <= srq.DefaultSize {
		t.Fatalf("the burst has not raised the floor: %+v", s)
	}
	to.take()
}

func TestLimitedMemberGivesBuffersBack(t *testing.T) {
	for name, c := range map[string]struct {
		table          []verbs.PKey // nil for RoCE
		keepsConnected bool
	}{
		"on the embedded engine":     {nil, true},
		"full in another partition":  {[]verbs.PKey{0x7fff, 0x8001}, true},
		"limited in every partition": {[]verbs.PKey{0x7fff, 0x0001}, false},
	} {
		t.Run(name, func(t *testing.T) {
			var r *rig
			var full, limited *node
			if c.table == nil {
				r, full, limited = pair(t, classless, func(s *settings) { s.PKey = 0x7fff })
			} else {
				r, full, limited = subnetPair(t, func(s *settings) { s.slow, s.classless = true, true })
				limited.plug.set(func(s *verbs.PortState) { s.PKeys = c.table })
				r.run(time.Second)
			}
			r.both(t, full, limited, 50*ms)
			rest := limited.status().SRQ.MemoryBytes
			for range 2 {
				r.burst(t, full, limited)
				before := full.connection(limited)
				for n := range 15 { // a trickle goes on, and none of it is lost
					full.send(limited, n, 1, 9000)
					r.run(time.Second)
				}
				expect(t, limited, series(0, 15))
				if s := limited.status(); s.SRQ.Posted != s.SRQ.Target || s.SRQ.Floor != srq.DefaultSize || s.SRQ.MemoryBytes > rest || s.SRQError != "" {
					t.Errorf("got %+v, and the error %q", s.SRQ, s.SRQError)
				}
				if kept := full.connection(limited) == before; kept != c.keepsConnected {
					t.Errorf("the connection was kept: %t", kept)
				}
			}
		})
	}
}

func TestAnInterfaceEndsWhileItsSRQIsReplaced(t *testing.T) {
	for turns := range 12 {
		r := newSubnetRig(1)
		full, limited := r.add(classless), r.add(slowSetup)
		limited.plug.set(func(s *verbs.PortState) { s.PKeys = []verbs.PKey{0x7fff} })
		r.run(time.Second)
		r.meet(full, limited)
		r.until(t, full, limited)
		r.burst(t, full, limited)
		qp := limited.connections(full, false)[0]
		for began := r.now; !qp.closed; limited.turn() {
			if r.now.Sub(began) > time.Minute {
				t.Fatal("the SRQ is not replaced")
			}
			r.now = r.now.Add(10 * ms)
		}
		for range turns {
			limited.turn()
		}
		limited.ifc.end(nil)
		r.run(10 * time.Second)
		const sendPool = 4 << 20
		if c := limited.card; !hasEnded(limited.ifc) || len(c.rcs) > 0 || c.bytes.Load() > sendPool+credit.MessagesMemory+2*worker.AgentMemory {
			t.Errorf("%d turns into it, ended is %t, with %d QPs and %d bytes", turns, hasEnded(limited.ifc), len(c.rcs), c.bytes.Load())
		}
		r.close()
	}
}
