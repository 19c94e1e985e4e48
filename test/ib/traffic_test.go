//go:build ib

package ib

import (
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
)

func TestConnectedModeWithKernel(t *testing.T) {
	s := newSubnet(t)
	cable := s.capture()
	d, k := s.a.daemon("--cm qp1"), s.b.kernel(datapath.Connected)
	d.reach(k.ip4, large)
	k.reach(d.ip6, large)
	d.send(k, k.ip4)
	k.send(d.iface, d.ip6)
	lab.Check(t, equal(d.status().Peers[0].Transport, datapath.RC))
	if cable.count("infiniband.cm.req") < 2 {
		t.Error("a side has not dialled")
	}
}
