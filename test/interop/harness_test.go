//go:build interop

package interop

import (
	"encoding/json"
	"math"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// sweepResult is what a user's script would read of `bench rnr --json`.
type sweepResult struct {
	Sender, Receiver struct {
		Provider string
		Emulated bool
	}
	Rows []struct {
		Figures map[string]*struct{ Mean float64 }
		Note    string
	}
}

// The harness gives the receiver's count of RNR NAKs, and the sender's shows in
// the time that it waited. So each direction compares three counts: the engine's,
// rxe's as the harness reads it, and rxe's as the test does.
func TestHarnessCountsRNRNaksAsLinuxDoes(t *testing.T) {
	const (
		sweep   = "-q 2 -t 8 -s 8192 -D 1 -r 16 --stall 300ms --stall-gap 10ms --rnr-timer 20 --rnr-retry forever,0 --repeats 1 --json -"
		credits = "-q 2 -t 8 -s 8192 -D 1 --profile credits --srq-memory 1MiB --stall 300ms --stall-gap 10ms --repeats 1 --json -"
		rnrWait = 0.01024 // code 20
	)
	type end struct {
		*rig.Machine
		device, provider string
	}
	for name, counter := range map[string]string{"to rxe": "send_rnr_err", "from rxe": "rcvd_rnr_err"} {
		t.Run(name, func(t *testing.T) {
			guest := rig.Guest(t)
			sender, receiver := end{rig.Host(t), "eth0", "soft"}, end{guest, "rxe0", "ibv"}
			if name == "from rxe" {
				sender, receiver = receiver, sender
			}
			read := func(name string) float64 {
				return number(t, `(\d+)`, guest.Run(t, "cat /sys/class/infiniband/rxe0/ports/1/hw_counters/%s", name))
			}
			run := func(flags string, rows int) (result sweepResult) {
				server := receiver.Start(t, "exec %s bench rnr -d %s", lab.Binary, receiver.device)
				server.Await(t, rig.Patience, "Waiting for a client")
				out := sender.Run(t, "%s bench rnr -d %s %v %s", lab.Binary, sender.device, receiver.IPv4, flags)
				t.Log(rig.Finish(t, server))
				if err := json.NewDecoder(strings.NewReader(out[max(0, strings.Index(out, "{")):])).Decode(&result); err != nil || len(result.Rows) != rows {
					t.Fatalf("not %d rows (%v): %s", rows, err, out)
				}
				return result
			}

			eitherWay := read("send_rnr_err") + read("rcvd_rnr_err")
			granted := run(credits, 1).Rows[0].Figures
			if kernel := read("send_rnr_err") + read("rcvd_rnr_err") - eitherWay; kernel != 0 || granted["rnr_naks"].Mean != 0 || granted["goodput_bits_per_second"].Mean == 0 {
				t.Errorf("under credits rxe counted %v RNR NAKs, and the harness %v at %v b/s", kernel, granted["rnr_naks"].Mean, granted["goodput_bits_per_second"].Mean)
			}

			naksBefore, lostBefore := read(counter), read("retry_rnr_exceeded_err")
			result := run(sweep, 2)
			if s, r := result.Sender, result.Receiver; s.Provider != sender.provider || r.Provider != receiver.provider || !s.Emulated || !r.Emulated {
				t.Errorf("the sender is %+v and the receiver %+v", s, r)
			}
			var allNaks, allLost float64
			for i, row := range result.Rows {
				naks, lost := row.Figures["rnr_naks"].Mean, row.Figures["qp_errors_rnr"].Mean
				heard := math.Round(row.Figures["rnr_wait_seconds"].Mean/rnrWait) + lost
				t.Logf("%v RNR NAKs sent, %v heard, %v QPs lost", naks, heard, lost)
				if forever := i == 0; naks == 0 || heard != naks || forever != (lost == 0) || !strings.Contains(row.Note, "whole port") {
					t.Errorf("row %d is wrong; its note is %q", i, row.Note)
				}
				allNaks, allLost = allNaks+naks, allLost+lost
			}
			if kernel := read(counter) - naksBefore; kernel != allNaks {
				t.Errorf("the harness counted %v RNR NAKs, and %s rose by %v", allNaks, counter, kernel)
			}
			if kernel := read("retry_rnr_exceeded_err") - lostBefore; sender.Machine == guest && kernel != allLost {
				t.Errorf("the harness lost %v QPs, and retry_rnr_exceeded_err rose by %v", allLost, kernel)
			}
		})
	}
}
