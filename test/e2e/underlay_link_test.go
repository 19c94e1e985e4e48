package e2e

import (
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestCarrierGoesAndReturnsUnderTraffic(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	f := trickle(b, a)
	address := func(verb string) func(*node) {
		return func(n *node) { n.run("ip address " + verb + " " + n.outer + "/24 dev eth0") }
	}
	for _, o := range []outage{
		{name: "eth0 has no carrier", begin: setCable("down"), end: setCable("up")},
		{name: "eth0 is down", begin: setLink("eth0 down"), end: setLink("eth0 up")},
		{name: "eth0 has lost the address " + b.outer, begin: address("del"), end: address("add")},
	} {
		began := time.Now()
		o.begin(b)
		b.awaitOutput("ip link show ibcm0", "NO-CARRIER")
		t.Logf("%s: no carrier after %v", o.name, time.Since(began).Round(time.Millisecond))
		b.logs("no carrier", o.name)
		b.awaitStatus("no carrier", func(s datapath.Status) bool { return !s.Carrier })
		o.end(b)
		b.awaitStatus("carrier", func(s datapath.Status) bool { return s.Carrier && s.CarrierReason == "" })
		f.goOn()
	}
	b.logs("carrier is back", "frames_dropped=")
	if strings.Contains(b.daemon.Output(), "is refused") {
		t.Error("it has taken its peer for a stranger meanwhile")
	}
	f.pause()
}

// A bond would take even a moment of carrier for a link to fail over to.
func TestNoMomentOfCarrierOnADeadUnderlay(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0].start("--keep")
	n.stop()
	setCable("down")(n)
	const ups = `"carrier_changes":(\d+)`
	before := numbers(t, ups, n.run("ip -s -s -json link show ibcm0"))[0]
	n.start("--keep")
	n.logs("no carrier", "eth0 has no carrier")
	if after := numbers(t, ups, n.run("ip -s -s -json link show ibcm0"))[0]; after != before {
		t.Errorf("carrier changed %d times", after-before)
	}
	setCable("up")(n)
	n.awaitOutput("ip link show ibcm0", "LOWER_UP")
}

// The underlay is a second daemon's TAP here, since ethtool can set the speed of that.
func TestEthtoolShowsTheUnderlaysSpeed(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ethtool")
	n := jumbo.hosts(t, 1)[0].start("")
	contains(t, n.run("ethtool ibcm0"), "Speed: 10000Mb/s", "Duplex: Full", "Link detected: yes") // as every veth says

	n.run("ethtool -s ibcm0 speed 200000 duplex full")
	lab.Daemon(t, n.Host, "upper --device ibcm0 --addr 203.0.113.1/24")
	contains(t, n.run("ethtool upper"), "Speed: 200000Mb/s", "Duplex: Full")
	n.run("ethtool -s ibcm0 speed 100 duplex half")
	n.awaitOutput("ethtool upper", "Speed: 100Mb/s")
	contains(t, n.run("ethtool upper"), "Duplex: Half")
}
