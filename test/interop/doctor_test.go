//go:build interop

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// rxe drops the probes, and it is Linux's connection manager that answers for the card.
func TestDoctorBetweenCardAndEngine(t *testing.T) {
	guest := rig.Guest(t)
	guest.Run(t, "modprobe rdma_ucm")
	card, engine := onCard(t, guest, ""), onEngine(t, patient)
	engine.ping(card, 1000)
	// A guest on a busy machine can pause for longer than the doctor waits.
	passes := func(n *node, args string) (report string) {
		t.Helper()
		lab.Eventually(t, rig.Patience, func() (err error) {
			report, err = n.Try(t, "%s doctor %s", lab.Binary, args)
			return err
		})
		return report
	}
	contains(t, passes(engine, fmt.Sprint("eth0 --peer ", card.IPv4)), "it answers on QP 1", "open both ways")
	contains(t, passes(card, fmt.Sprint("rxe0 --peer ", engine.IPv4)), "ipoibd answers", "open both ways", "works both ways")
	card.ping(engine, 1000)

	file := filepath.Join(filepath.Dir(lab.Binary), "doctor.toml")
	lab.Check(t, os.WriteFile(file, []byte("[[interface]]\ndevice = 'rxe0'\npkey = '0x8001'\n"), 0o644))
	report, err := card.Try(t, "%s doctor --config %s", lab.Binary, file)
	contains(t, report, "FAIL  Partition:", "not in partition 0x8001")
	if err == nil {
		t.Error("a partition that the card lacks has passed")
	}
}
