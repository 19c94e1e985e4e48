//go:build ib

package ib

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/internal/need"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

const (
	// scratch is a directory of each guest that is empty when a test starts.
	scratch = "/run/test"
	port    = "/sys/class/infiniband/hca0/ports/1"

	// defaultPartition is what OpenSM has without a file. Its broadcast group's MTU is 2048.
	defaultPartition = "Default=0x7fff, ipoib : ALL=full;"
)

// subnet is the two guests, and the OpenSM that runs on b.
type subnet struct {
	t      *testing.T
	a, b   *guest
	frames string
	sm     *lab.Process
}

// newCable returns guests whose ports no subnet manager has seen. Neither has ib_cm or ib_ipoib loaded.
func newCable(t *testing.T) *subnet {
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
func newSubnet(t *testing.T, partitions ...string) *subnet {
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
		modprobe -r ib_ipoib rdma_ucm rdma_cm ib_cm
		for link in /sys/class/net/*; do
			case ${link##*/} in lo | eth0 | cable) ;; *) [ ! -d $link ] || ip link delete ${link##*/} ;; esac
		done
		rdma link delete hca0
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

// startSM starts OpenSM with its defaults and these lines as its partitions.conf, or else
// the default partition. It returns when the subnet is up. LIDs last from one start to the next.
func (s *subnet) startSM(partitions ...string) {
	s.t.Helper()
	s.sm = s.b.start("OSM_CACHE_DIR=%s OSM_TMP_DIR=%[1]s exec opensm --log_file %[1]s/opensm.log --Pconfig %s", scratch, s.writePartitions(partitions))
	s.sm.Await(s.t, rig.Patience, "Entering MASTER state")
	s.awaitPorts("ACTIVE")
}

func (s *subnet) writePartitions(lines []string) (path string) {
	s.t.Helper()
	if len(lines) == 0 {
		lines = []string{defaultPartition}
	}
	return s.b.write("partitions.conf", strings.Join(lines, "\n"))
}

func (s *subnet) stopSM() {
	s.t.Helper()
	lab.Check(s.t, s.sm.Stop(syscall.SIGTERM))
}

// guest is a host of the subnet.
type guest struct {
	*rig.Machine
	t      *testing.T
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
