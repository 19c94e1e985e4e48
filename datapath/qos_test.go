package datapath

import (
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestServiceLevelComesFromTheAdministrator(t *testing.T) {
	r, a, b := subnetPair(t, asIs)
	r.subnet.routingSL = 1
	for _, sl := range []uint8{8, 4} {
		a.QoS = verbs.QoS{SL: verbs.Optional{Value: sl, Given: true}, TrafficClass: verbs.Optional{Value: 106, Given: true}}
		a.ifc.Reconfigure(a.Config)
		r.run(ms)
		r.both(t, a, b, time.Second)
		if asked := a.plug.queries[len(a.plug.queries)-1]; asked.SL != sl {
			t.Errorf("asked for SL %d, not %d", asked.SL, sl)
		}
		// The other end of a connection follows its request.
		for _, c := range []*cardRC{a.connection(b), b.connections(a, false)[0]} {
			if path := c.params.Path; path.SL != sl|1 || path.TrafficClass != 106 {
				t.Errorf("with SL %d, a QP has the path %+v", sl, path)
			}
		}
	}
}
