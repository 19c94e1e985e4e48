//go:build ib

package ib

import (
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

const addAdapter = "rdma link add hca0 type rxe netdev cable"

// timePing pings from a guest until that is answered, by one process, since starting one takes long there.
// It returns how long that was after the time that since returns.
func (i *iface) timePing(to *iface, since func() time.Time) time.Duration {
	i.t.Helper()
	ping := i.start("exec ping -n -s 60000 -i 0.1 %v", to.ip4)
	from := since()
	ping.Await(i.t, rig.Patience, "bytes from")
	took := time.Since(from).Round(10 * time.Millisecond)
	_ = ping.Stop(rig.Kill)
	return took
}

// active has OpenSM sweep until a's port is up, and returns when that was.
func (s *subnet) active() time.Time {
	s.t.Helper()
	watcher := s.a.start(`until read n state <%s/state && [ $state = ACTIVE ]; do sleep 0.1; done 2>/dev/null; echo up`, port)
	sweeper := s.b.start(`read pid <%s/opensm.pid; while kill -HUP $pid; do sleep 2; done`, scratch)
	watcher.Await(s.t, rig.Patience, "up")
	defer func() { _ = sweeper.Stop(rig.Kill) }()
	return time.Now()
}

func TestAdapterComesAndGoes(t *testing.T) {
	const option = "/sys/module/ib_hca/parameters/disassociate"
	s := newSubnet(t)
	peer := s.b.kernel(datapath.Datagram)
	t.Cleanup(func() { s.a.run("echo N >%s; [ -e %s ] || %s", option, port, addAdapter) })
	s.a.run("rdma link delete hca0")
	d := &daemon{iface: s.a.newIface("ibcm0", 1)}
	d.process = d.start("exec %s run --device hca0 --addr %v/24", lab.Binary, d.ip4)
	d.process.Await(t, rig.Patience, "msg=\"waiting")

	var flows func()
	for n, c := range []struct{ name, disassociate string }{{"late", "N"}, {"its removal has waited for the daemon", "Y"}, {"it was taken from the daemon", "N"}} {
		if n > 0 {
			s.a.run("rdma link delete hca0")
		}
		await(t, func() error { return equal(d.status().Waiting && !new(d.status()).OnPort(), true) })
		lab.Check(t, contains(d.run("ip addr show ibcm0"), "NO-CARRIER", d.ip4.String()))
		s.a.run("echo %s >%s; %s", c.disassociate, option, addAdapter)
		t.Logf("%s: ping is back %v after the port", c.name, peer.timePing(d.iface, s.active))
		if n == 0 {
			flows = peer.trickle(d.iface)
		}
		flows()
	}
}

func TestSubnetManagerBringsItsOwnPrefix(t *testing.T) {
	s := newCable(t)
	a, b := s.a.startDaemon(""), s.b.startDaemon("")
	flows := func() {}
	for n, prefix := range []string{"fec0", "fec1"} {
		if n > 0 {
			s.stopSM()
		}
		s.smConfig = "subnet_prefix 0x" + prefix + "000000000000"
		s.startSM()
		t.Logf("%s: ping is back %v after the manager", prefix, a.timePing(b.iface, time.Now))
		for _, d := range []*daemon{a, b} {
			await(t, func() error { return equal(strings.HasPrefix(d.status().GID.String(), prefix), true) })
		}
		a.reach(b.ip4, large)
		if n == 0 {
			flows = a.trickle(b.iface)
		}
		flows()
	}
}
