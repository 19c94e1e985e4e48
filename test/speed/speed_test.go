// Package speed measures the built binary beside other ways to join two hosts. `make bench` runs it.
package speed

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/ipoibd/ipoibd/internal/host"
	"github.com/ipoibd/ipoibd/internal/need"
	"github.com/ipoibd/ipoibd/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// ipoibd's targets, as ratios to the socat relay.
const leastThroughput, mostRoundTrip = 0.75, 1.4

// BenchmarkPeers measures every path once in each iteration, so that all see the same machine.
func BenchmarkPeers(b *testing.B) {
	need.Root(b)
	need.Tools(b, "iperf3", "sockperf", "socat", "ip", "wireguard")
	var links []*link
	for _, p := range paths {
		links = append(links, connect(b, p))
	}
	for b.Loop() {
		for _, l := range links {
			l.gbps, l.micros = append(l.gbps, l.throughput(b)), append(l.micros, l.roundTrip(b))
		}
	}

	socat, ours := links[len(links)-2], links[len(links)-1]
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "\nPATH\tGb/s (RANGE)\tOF SOCAT\tROUND TRIP, us (RANGE)\tOF SOCAT")
	for _, l := range links {
		_, _ = fmt.Fprintf(table, "%s\t%.2f (%.2f-%.2f)\t%.2f\t%.0f (%.0f-%.0f)\t%.2f\n", l.name,
			median(l.gbps), slices.Min(l.gbps), slices.Max(l.gbps), median(l.gbps)/median(socat.gbps),
			median(l.micros), slices.Min(l.micros), slices.Max(l.micros), median(l.micros)/median(socat.micros))
	}
	lab.Check(b, table.Flush())
	speed, delay := median(ours.gbps)/median(socat.gbps), median(ours.micros)/median(socat.micros)
	b.ReportMetric(speed, "throughput/socat")
	b.ReportMetric(delay, "roundtrip/socat")
	if speed < leastThroughput || delay > mostRoundTrip {
		b.Errorf("throughput is %.2f of socat's (least %v), and the round trip %.2f (most %v)", speed, leastThroughput, delay, mostRoundTrip)
	}
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// link is a path between two hosts of its own, with what was measured on it.
type link struct {
	path
	*host.Pair
	gbps, micros []float64
}

func connect(b *testing.B, p path) *link {
	pair, err := host.NewPair(9000, lab.Prefixes(underlay[0]+"/24"), lab.Prefixes(underlay[1]+"/24"))
	lab.Check(b, err)
	b.Cleanup(pair.Close)
	for side, h := range []*host.Host{pair.A, pair.B} {
		p.start(b, h, side)
	}
	lab.Start(b, pair.B, "iperf3", "--server", "--forceflush").Await(b, time.Minute, "listening")
	return &link{path: p, Pair: pair}
}

func (l *link) throughput(b *testing.B) float64 {
	var result struct {
		End struct {
			Received struct {
				BitsPerSecond float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		}
	}
	lab.Check(b, json.Unmarshal([]byte(lab.Run(b, l.A, "iperf3 --json --time 3 --omit 1 --client "+l.target)), &result))
	if result.End.Received.BitsPerSecond == 0 {
		b.Fatalf("nothing crosses %s", l.name)
	}
	return result.End.Received.BitsPerSecond / 1e9
}

var sockperfMedian = regexp.MustCompile(`percentile 50\.000 = +([0-9.]+)`)

func (l *link) roundTrip(b *testing.B) float64 {
	port := strconv.Itoa(11111 + len(l.micros))
	server := lab.Start(b, l.B, "sockperf", "server", "--tcp", "--port", port)
	server.Await(b, time.Minute, "to block on socket")
	out := lab.Run(b, l.A, "sockperf ping-pong --tcp --full-rtt --time 2 --port "+port+" --ip "+l.target)
	_ = server.Stop(syscall.SIGKILL)
	match := sockperfMedian.FindStringSubmatch(out)
	if match == nil {
		b.Fatalf("no median in:\n%s", out)
	}
	micros, err := strconv.ParseFloat(match[1], 64)
	lab.Check(b, err)
	return micros
}
