package compare

import (
	"slices"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// target is a bound on a figure of one path, or on its ratio to that of another.
type target struct {
	name, measure string
	figure        record.Figure
	path, over    record.Path
	atMost        bool
	bound         float64
}

const atLeast, atMost = false, true

// targets is what the project asks of ipoibd.
var targets = []target{
	{"Throughput over the socat relay's", "flow", record.Goodput, record.Connected, record.Socat, atLeast, 1.1},
	{"Throughput over wireguard-go's", "flow", record.Goodput, record.Connected, record.WireGuard, atLeast, 2.2},
	{"Throughput over kernel VXLAN's", "flow", record.Goodput, record.Connected, record.VXLAN, atLeast, 0.4},
	{"Throughput at MTU 1500 over that at 65520", "flow", record.Goodput, record.MTU1500, record.Connected, atLeast, 0.8},
	{"Throughput of datagram mode over connected", "flow", record.Goodput, record.Datagram, record.Connected, atLeast, 0.7},
	{"Throughput with VXLAN inside over that without", "flow", record.Goodput, record.VXLANInside, record.Connected, atLeast, 0.5},
	{"One flow over two TAPs'", "flow", record.Goodput, record.Connected, record.TwoTAPs, atLeast, 0.7},
	{"Eight flows over two TAPs'", "flows", record.Goodput, record.Connected, record.TwoTAPs, atLeast, 0.75},
	{"Two workers over one", "workers", record.Goodput, record.Workers2, record.Workers1, atLeast, 1.1},
	{"Four workers over one", "workers", record.Goodput, record.Workers4, record.Workers1, atLeast, 0.9},
	{"Busiest of four workers' share", "workers", record.BusiestWorker, record.Workers4, "", atMost, 0.35},
	{"Round trip over the socat relay's", "request", record.P50, record.Connected, record.Socat, atMost, 1},
	{"Small UDP packets over kernel VXLAN's", "udp", record.PacketRate, record.Connected, record.VXLAN, atLeast, 0.9},
	{"p99 of a request beside bulk over two TAPs'", "busy", record.P99, record.Connected, record.TwoTAPs, atMost, 1.5},
	{"Throughput kept under 1% loss", "loss", record.Kept, record.Connected, "", atLeast, 0.25},
	{"Bottleneck filled", "bottleneck", record.Filled, record.Connected, "", atLeast, 0.8},
	{"QPs lost in the bottleneck", "bottleneck", record.QPErrors, record.Connected, "", atMost, 0},
	{"QPs lost to the round trip", "delay", record.QPErrors, record.Connected, "", atMost, 0},
	{"Bottleneck filled across the round trip", "wan", record.Filled, record.Connected, "", atLeast, 0.8},
	{"QPs lost to both together", "wan", record.QPErrors, record.Connected, "", atMost, 0},
	{"Least of eight senders over its fair share", "incast", record.LeastShare, record.Connected, "", atLeast, 0.5},
	{"p99 of a ping beside bulk over kernel VXLAN's", "ping", record.P99, record.Connected, record.VXLAN, atMost, 2},
	{"Rate kept beside a frozen peer", "freeze", record.Kept, record.Connected, "", atLeast, 0.85},
	{"TCP connections lost to the freeze", "freeze", record.TCPLost, record.Connected, "", atMost, 0},
	{"MiB resident with 63 idle peers", "memory", record.Resident, record.Connected, "", atMost, 64},
}

// judge returns the targets that have been measured.
func judge(measured []record.Measure, handicapped []record.Path) []record.Target {
	judged := []record.Target{}
	for _, m := range measured {
		for _, t := range targets {
			if value, known := t.value(m); known && t.measure == m.Name && !slices.Contains(handicapped, t.over) {
				met := t.atMost && value <= t.bound || !t.atMost && value >= t.bound
				met = met && !t.failedIn(m)
				judged = append(judged, record.Target{Name: t.name, Value: value, Bound: t.bound, AtMost: t.atMost, Met: met})
			}
		}
	}
	return judged
}

// failedIn reports whether one of ipoibd's trials for the target failed. The figures leave that round out, and it may be the worst.
func (t target) failedIn(m record.Measure) bool {
	return slices.ContainsFunc(m.Paths, func(o record.Outcome) bool {
		return (o.Path == t.path || o.Path == t.over) && o.Path.IsIpoibd() && len(o.Failures) > 0
	})
}

func (t target) value(m record.Measure) (float64, bool) {
	s, known := m.Spread(t.path, t.figure)
	switch {
	case t.over != "":
		return m.Ratio(t.path, t.over, t.figure)
	case t.bound == 0: // what must never happen is judged by the worst round
		return s.Max, known
	case t.figure == record.Resident:
		return s.Median / (1 << 20), known
	}
	return s.Median, known
}
