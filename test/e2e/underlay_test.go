package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestPathMTUStepsDown(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	a.segmentsItself()
	b.segmentsItself()
	a.ping("-s 20000 " + b.v4)
	a.setPortMTU(1500)
	a.awaitPathMTU(b, 1024, "-s 20000")
	b.awaitPathMTU(a, 1024, "-s 20000")
	if log := a.daemon.Output(); !strings.Contains(log, "MTU of at least 4176") { // or else the probes have found it first
		contains(t, log, "the path to a peer is narrow")
	}
}

func TestBrokenSegmentationFallsBack(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	a.ping("-s 20000 " + b.v4)
	b.dropArrivals("udp dport 4791 meta length > 4200") // a veth passes a run whole
	const finding = "an offload has failed"
	lab.Eventually(t, patience, func() error {
		if a.ping("-s 60000 " + b.v4); !strings.Contains(a.daemon.Output(), finding) {
			return fmt.Errorf("the log does not say %q", finding)
		}
		return nil
	})
	transfer(a, b, b.v4, bulk())
	if n, p := strings.Count(a.daemon.Output(), finding), a.peer(b); n != 1 || p.PathMTU != 4096 {
		t.Errorf("it was said %d times, and the peer is %+v", n, p)
	}
}

// To the ICRC, these bits at this place look like another IP ID, and nothing else checks the data.
func TestDamageThatMimicsAnIPIDIsRefused(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	b.onArrivals("udp dport 4791 udp length > 4000 numgen inc mod 10 5 @th,1280,16 set @th,1280,16 ^ 0x099d")
	transfer(a, b, b.v4, 16<<20)
	b.awaitDrops("bad_icrc", 1)
}

func TestBottleneckCostsFewResends(t *testing.T) {
	t.Parallel()
	need.Tools(t, "tc")
	a, b := jumbo.pair(t, "", "")
	lab.Run(t, a.network.Switch, "tc qdisc add dev "+a.network.Port(b.Host)+" root tbf rate 100mbit burst 16k limit 64k")
	const size = 16 << 20
	transfer(a, b, b.v4, size)
	resent := *a.status().Counters.Retransmits
	if t.Logf("%d packets were sent again", resent); resent == 0 || resent > size/4096/2 {
		t.Error("that is none, or more than half")
	}
}

func TestTsharkDecodesACKsWithBitmaps(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	c := startCapture(a, b)
	b.dropArrivals("udp dport 4791 meta length > 4000 numgen inc mod 20 5")
	transfer(a, b, b.v4, 1<<20)
	c.stop()
	const plainACK = "28" // the UDP header, BTH, AETH and ICRC
	acks := c.decode(t, "infiniband.bth.opcode == 17 && udp.length > "+plainACK, "infiniband.aeth.syndrome", "_ws.malformed")
	if len(acks) == 0 {
		t.Error("no ACK has a bitmap")
	}
	for _, r := range acks {
		if r["infiniband.aeth.syndrome"] != "31" || r["_ws.malformed"] != "" {
			t.Fatalf("not an ACK, or malformed: %v", r)
		}
	}
}
