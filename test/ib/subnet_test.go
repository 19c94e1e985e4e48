//go:build ib

package ib

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const (
	// scratch is a directory of each guest that is empty when a test starts.
	scratch = "/run/test"
	port    = "/sys/class/infiniband/hca0/ports/1"

	unload = "modprobe -r ib_ipoib rdma_ucm rdma_cm ib_cm"
)

// subnet is the two guests, and the OpenSM that runs on b.
type subnet struct {
	t      testing.TB
	a, b   *guest
	frames string
	sm     *lab.Process
	// smConfig is OpenSM's opensm.conf at its next start.
	smConfig string
}

// newCable returns guests whose ports no subnet manager has seen. Neither has ib_cm or ib_ipoib loaded.
func newCable(t testing.TB) *subnet {
	t.Helper()
	need.Tools(t, "opensm", "saquery", "ping")
	cable := rig.InfiniBand(t)
	s := &subnet{
		t: t, frames: cable.Frames,
		a: &guest{Machine: cable.A, t: t, number: 1, guid: "0x505400fffe00000a"},
		b: &guest{Machine: cable.B, t: t, number: 2, guid: "0x505400fffe00000b"},
	}
	t.Cleanup(s.reset)
	s.onBoth("mkdir -p " + scratch)
	s.awaitPorts("INIT")
	return s
}

// newSubnet is newCable and startSM.
func newSubnet(t testing.TB, partitions ...string) *subnet {
	t.Helper()
	s := newCable(t)
	s.startSM(partitions...)
	return s
}

// onBoth runs a command on both guests at once, and returns what they wrote.
func (s *subnet) onBoth(command string) string {
	s.t.Helper()
	a, b := s.a.start("%s", command), s.b.start("%s", command)
	return rig.Finish(s.t, a) + rig.Finish(s.t, b)
}

func (s *subnet) awaitPorts(state string) {
	s.t.Helper()
	s.onBoth(fmt.Sprintf(`until read n state <%s/state && [ $state = %s ]; do sleep 0.1; done`, port, state))
}

// reset gives each guest a new adapter, and fails the test if a kernel has warned.
func (s *subnet) reset() {
	log := s.onBoth(`set -e
		ip -all netns delete
		` + unload + `
		for link in /sys/class/net/*; do
			case ${link##*/} in lo | eth0 | cable) ;; *) [ ! -d $link ] || ip link delete ${link##*/} ;; esac
		done
		rdma link delete hca0
		ip link set cable mtu 4200
		rdma link add hca0 type rxe netdev cable
		rm -rf ` + scratch + ` /run/ipoibd /var/lib/ipoibd
		dmesg -c`)
	if strings.Contains(log, "Call Trace:") {
		s.t.Error("a guest's kernel has warned")
	}
	if s.t.Failed() {
		s.t.Logf("the kernels' logs:\n%s", log)
	}
}

// guest is a host of the subnet.
type guest struct {
	*rig.Machine
	t      testing.TB
	number int
	guid   string // of its port
}

// run runs a shell command, which is formatted as by Printf and must succeed, and returns its output.
func (g *guest) run(format string, args ...any) string {
	g.t.Helper()
	return g.Run(g.t, format, args...)
}

// try is run for a command that may fail.
func (g *guest) try(format string, args ...any) (string, error) {
	g.t.Helper()
	return g.Try(g.t, format, args...)
}

// start starts a shell command. SIGINT, SIGTERM and [rig.Kill] stop it, and so does the end of the test.
func (g *guest) start(format string, args ...any) *lab.Process {
	g.t.Helper()
	return g.Start(g.t, format, args...)
}

// write makes a file of the guest's own, and returns its path.
func (g *guest) write(name, text string) (path string) {
	g.t.Helper()
	path = scratch + "/" + name
	g.run("cat >%s <<'END'\n%s\nEND", path, text)
	return path
}
