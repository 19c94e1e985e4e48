//go:build ib

package ib

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const speedRounds = 3

// BenchmarkAgainstKernel compares one TCP flow through the daemon with one between the guests' ib_ipoib, in turns.
// Each ratio is the median of its rounds. The targets are 0.8 for datagrams each way, and 0.85 for connections.
// The rates are QEMU's, where the adapter's own work is emulated and costs both the same.
//
//	go test -tags ib -run '^$' -bench AgainstKernel ./test/ib
func BenchmarkAgainstKernel(b *testing.B) {
	need.Tools(b, "iperf3")
	s := newSubnet(b)
	kernelA, kernelB := s.a.kernel(datapath.Datagram), s.b.kernel(datapath.Datagram)
	daemonA, daemonB := s.a.daemon("").iface, s.b.daemon("").iface
	// Otherwise either interface of a guest would answer ARP for the other, and carry its traffic.
	s.onBoth("for i in ib0 ibcm0; do echo 1 >/proc/sys/net/ipv4/conf/$i/arp_ignore; done")
	kernels, mixed, daemons := newWay(0, kernelA, kernelB), newWay(1, daemonA, kernelB), newWay(2, daemonA, daemonB)
	s.b.start("iperf3 --server --forceflush").Await(b, rig.Patience, "listening")

	var outward, inward, connected []float64
	for b.Loop() {
		setMode(datapath.Datagram, fullDatagram, kernelA, kernelB)
		kernels.warm(fullDatagram)
		mixed.warm(fullDatagram)
		for range speedRounds {
			out, kernel, in := mixed.rate(""), kernels.rate(""), mixed.rate("--reverse")
			outward, inward = append(outward, out/kernel), append(inward, in/kernel)
			b.Logf("datagrams, Mbit/s: ib_ipoib %.0f, outward %.0f, inward %.0f", kernel, out, in)
		}
		setMode(datapath.Connected, large, kernelA, kernelB)
		kernels.warm(large)
		daemons.warm(large)
		for range speedRounds {
			kernel, ours := kernels.rate(""), daemons.rate("")
			connected = append(connected, ours/kernel)
			b.Logf("connected, Mbit/s: ib_ipoib %.0f, ipoibd %.0f", kernel, ours)
		}
	}
	b.ReportMetric(0, "ns/op")
	for unit, ratios := range map[string][]float64{"datagram-outward-ratio": outward, "datagram-inward-ratio": inward, "connected-ratio": connected} {
		slices.Sort(ratios)
		b.ReportMetric(ratios[len(ratios)/2], unit)
	}
}

// setMode has ib_ipoib's interfaces learn each other's addresses anew, which tell the mode.
func setMode(mode datapath.Mode, mtu int, kernels ...*iface) {
	for _, k := range kernels {
		k.run("cd /sys/class/net/%s && echo %v >mode && echo %d >mtu", k.name, mode, mtu)
	}
	for _, k := range kernels {
		k.run("ip neigh flush dev %s && ip route flush cache", k.name)
	}
}

// way is an IP network of two interfaces, so its traffic takes no other.
type way struct {
	from *iface
	to   netip.Addr
}

func newWay(number byte, from, to *iface) way {
	near, far := netip.AddrFrom4([4]byte{203, 0, 113, 4*number + 1}), netip.AddrFrom4([4]byte{203, 0, 113, 4*number + 2})
	from.run("ip addr add %v/30 dev %s", near, from.name)
	to.run("ip addr add %v/30 dev %s", far, to.name)
	return way{from, far}
}

// warm has paths and connections made, and QEMU translate the code that a transfer runs.
func (w way) warm(size int) {
	w.from.reach(w.to, size)
	w.iperf("--time 1")
}

// rate returns what the receiver got, in Mbit/s.
func (w way) rate(flags string) float64 { return w.iperf("--omit 1 --time 4 " + flags) }

func (w way) iperf(flags string) float64 {
	var report struct {
		Error string
		End   struct {
			Received struct {
				Rate float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		}
	}
	await(w.from.t, func() error { // the server may not be listening again yet
		report.Error = ""
		out, _ := w.from.try("iperf3 --client %v --interval 0 --json %s", w.to, flags)
		lab.Check(w.from.t, json.Unmarshal([]byte(out), &report))
		if report.Error != "" {
			return fmt.Errorf("iperf3: %s", report.Error)
		}
		return nil
	})
	return report.End.Received.Rate / 1e6
}
