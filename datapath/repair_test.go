package datapath

import (
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestFailedDatagramQPIsRepaired(t *testing.T) {
	for link, makePair := range map[string]func(*testing.T, func(*settings)) (*rig, *node, *node){
		"RoCE":       func(t *testing.T, adjust func(*settings)) (*rig, *node, *node) { return pair(t, adjust, adjust) },
		"InfiniBand": subnetPair,
	} {
		for name, adjust := range ways {
			t.Run(link+", "+name, func(t *testing.T) {
				r, a, b := makePair(t, adjust)
				for range 3 {
					must(0, a.card.ud(a.ifc.address.QPN).Unbind()) // all that it holds is flushed
					r.run(100 * ms)
					delete(b.neighbors, a.ip)
					if r.meet(a, b); b.neighbors[a.ip] != a.mac {
						t.Fatal("ARP does not get through")
					}
					r.both(t, a, b, 2*time.Second)
				}
			})
		}
	}
}

func TestRepairBacksOff(t *testing.T) {
	r, a, b := pair(t, inDatagramMode, inDatagramMode)
	qp := a.card.ud(a.ifc.address.QPN)
	qp.refuses = true
	a.card.held = append(a.card.held, verbs.Completion{Kind: verbs.Failed, QPN: qp.QPN()})
	r.run(time.Minute)
	if most := 10 + int(time.Minute/maxRepair); qp.binds < most/2 || qp.binds > most {
		t.Errorf("%d tries in a minute", qp.binds)
	}
	qp.refuses = false
	r.both(t, a, b, maxRepair+100*ms)
}
