//go:build ib

package ib

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// rnrNaks returns the adapter's own count of those that it has sent.
func (g *guest) rnrNaks() int {
	g.t.Helper()
	n, err := strconv.Atoi(strings.TrimSpace(g.run("cat /sys/class/infiniband/hca0/ports/1/hw_counters/send_rnr_err")))
	lab.Check(g.t, err)
	return n
}

// naksUnder stops the receiving daemon for 0.4 s at a time under a load of iperf3's, and returns the NAKs that this drew.
func naksUnder(from, to *daemon, load string) int {
	t := from.t
	t.Helper()
	before := to.rnrNaks()
	server := to.start("exec iperf3 -s --forceflush")
	server.Await(t, rig.Patience, "listening")
	client := from.start("exec iperf3 -c %v -t 0 %s", to.ip4, load)
	for range scaled(10, 2) {
		last := to.status().Traffic[datapath.RC].Received.Bytes
		await(t, func() error {
			if got := to.status().Traffic[datapath.RC].Received.Bytes - last; got < 100e3 {
				return fmt.Errorf("only %d bytes have come", got)
			}
			return nil
		})
		to.run("kill -STOP %d; sleep 0.4; kill -CONT %[1]d", to.pid())
	}
	naks := to.rnrNaks() - before
	t.Logf("iperf3 %s: %d RNR NAKs, %d MiB of receive buffers", load, naks, to.status().SRQ.MemoryBytes>>20)
	_, _ = client.Stop(rig.Kill), server.Stop(rig.Kill) // the errors name the signal
	return naks
}

func TestAStoppedReceiverDrawsNoRNR(t *testing.T) {
	need.Tools(t, "iperf3")
	const flood = "-u -b 0 -l 1400"
	s := newSubnet(t)
	a, b := s.a.daemon(""), s.b.daemon("--srq-size 32")
	a.reach(b.ip4, large)
	for _, load := range []string{"-P 2", "-N -l 200", flood} {
		lab.Check(t, equal(naksUnder(a, b, load), 0))
	}

	b.stop()
	b = s.b.daemon("--srq-size 32 --srq-policy fixed")
	a.reach(b.ip4, large)
	if naksUnder(a, b, flood) == 0 {
		t.Error("a fixed queue draws none either, so the counter shows nothing")
	}
}
