package rig

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// Cable is two guests whose InfiniBand ports, both hca0, are joined.
type Cable struct {
	A, B *Machine
	// Frames is the path of a growing pcap of what crosses the cable, as test/rigs/ib-vm describes it.
	Frames string
}

// InfiniBand returns the one cable.
func InfiniBand(t testing.TB) *Cable {
	t.Helper()
	Switch(t)
	need.Tools(t, "qemu-system-x86_64")
	if shared.cable == nil {
		dir, err := os.MkdirTemp(filepath.Dir(lab.Binary), "") // which lab.Main removes
		lab.Check(t, err)
		socket, frames := filepath.Join(dir, "cable"), filepath.Join(dir, "frames")
		b, awaitB := boot(t, "ib-vm", "--cable", socket, "--end", "b")
		a, awaitA := boot(t, "ib-vm", "--cable", socket, "--end", "a", "--frames", frames)
		awaitB()
		awaitA()
		shared.cable = &Cable{A: a, B: b, Frames: frames}
	}
	return shared.cable
}
