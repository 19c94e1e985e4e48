//go:build interop

package interop

import (
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// BenchmarkEmulatedTCP compares one TCP flow through two daemons with bare SENDs
// of the same size, in turns, between the same two guests. The target for the
// ratio is 0.6. The rates are QEMU's, and say nothing of a card's.
func BenchmarkEmulatedTCP(b *testing.B) {
	need.Tools(b, "ib_send_bw", "iperf3")
	from, to := rig.Guests(b)
	sender, receiver := onCard(b, from, ""), onCard(b, to, "")
	sender.ping(receiver, datapath.MaxMTU)
	to.Start(b, "iperf3 --server --forceflush").Await(b, rig.Patience, "listening")

	var polling, sleeping, tcp float64
	for b.Loop() {
		polling += sendBW(b, from, to, "")
		report := from.Run(b, "iperf3 --client %v --omit 2 --time 6 --interval 0 --format m", receiver.ip)
		tcp += number(b, `([\d.]+) Mbits/sec +receiver`, report)
		sleeping += sendBW(b, from, to, "--events")
	}
	// Polling takes the guest's one CPU from the driver, so the better way counts.
	bare := max(polling, sleeping)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(bare/float64(b.N), "ib_send_bw-Mbit/s")
	b.ReportMetric(tcp/float64(b.N), "TCP-Mbit/s")
	b.ReportMetric(tcp/bare, "emulated-ratio")
}

// sendBW returns the rate that ib_send_bw reaches, in Mbit/s.
func sendBW(b *testing.B, from, to *rig.Machine, flags string) float64 {
	const command = "ib_send_bw -d rxe0 -x %d -s %d -m 4096 -u %d -n 1200 -F --report_gbits %s %v"
	server := to.Start(b, command, rig.GIDv4, maxMessage, uint8(rig.AckTimeout), flags, "")
	lab.Eventually(b, rig.Patience, func() error {
		_, err := to.Try(b, "ss -Hltn sport 18515 | grep .")
		return err
	})
	report := from.Run(b, command, rig.GIDv4, maxMessage, uint8(rig.AckTimeout), flags, to.IPv4)
	rig.Finish(b, server)
	// The last column is in millions of messages a second.
	return number(b, `(?m)^ *65524 .*\s([\d.]+)\s*$`, report) * maxMessage * 8
}
