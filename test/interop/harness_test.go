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
			naksBefore, lostBefore := read(counter), read("retry_rnr_exceeded_err")
			server := receiver.Start(t, "exec %s bench rnr -d %s", lab.Binary, receiver.device)
			server.Await(t, rig.Patience, "Waiting for a client")
			out := sender.Run(t, "%s bench rnr -d %s %v %s", lab.Binary, sender.device, receiver.IPv4, sweep)
			t.Log(rig.Finish(t, server))

			var result sweepResult
			if err := json.NewDecoder(strings.NewReader(out[max(0, strings.Index(out, "{")):])).Decode(&result); err != nil || len(result.Rows) != 2 {
				t.Fatalf("not two rows (%v): %s", err, out)
			}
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
