//go:build ib

package ib

import (
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestQKeyWithItsHighBitSet(t *testing.T) {
	need.Tools(t, "setpriv")
	s := newSubnet(t, "Default=0x7fff, ipoib, Q_Key=0x80010b1b : ALL=full;")
	d := &daemon{iface: s.a.newIface("ibcm0", 1)}
	d.process = d.start("exec setpriv --bounding-set -net_raw %s run --device hca0 --addr %v/24", lab.Binary, d.ip4)
	d.process.Await(t, rig.Patience, "msg=ready")
	await(t, func() error { return contains(d.status().CarrierReason, "Q_Key 0x80010b1b", "CAP_NET_RAW") })
	lab.Check(t, equal(d.status().Carrier, false))
	d.stop()

	s.a.daemon("").reach(s.b.kernel(datapath.Datagram).ip4, small)
}

func TestPeerIsRefused(t *testing.T) {
	lab.Check(t, contains(newCable(t).a.run("! %s run --device hca0 --peer 192.0.2.9 2>&1", lab.Binary), "--peer is for Ethernet", "leave it out"))
}
