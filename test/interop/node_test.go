//go:build interop

package interop

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// pingHeaders is what ping adds to the size that it is given.
const pingHeaders = 28

// patient is for an engine whose peer is in-band. By default it gives such a
// stranger 0.4 s to answer, and a guest on a busy machine can pause for longer.
const patient = "--ack-timeout 18"

// node is a daemon on a machine.
type node struct {
	*rig.Machine
	t       testing.TB
	ip      netip.Addr
	flags   string
	process *lab.Process
}

// onCard runs the daemon on a guest's RDMA device.
func onCard(t testing.TB, guest *rig.Machine, flags string) *node {
	guest.Run(t, "rm -rf /run/ipoibd") // or it would ask for an earlier test's neighbours
	return newNode(t, guest, "--device rxe0 "+flags)
}

// onEngine runs the daemon on a new host.
func onEngine(t testing.TB, flags string) *node {
	return newNode(t, rig.Host(t), "--device eth0 "+flags)
}

func newNode(t testing.TB, m *rig.Machine, flags string) *node {
	t.Helper()
	need.Tools(t, "ping", "socat")
	n := &node{Machine: m, t: t, ip: overlayAddr(m), flags: flags}
	n.start("")
	return n
}

func overlayAddr(m *rig.Machine) netip.Addr {
	return netip.AddrFrom4([4]byte{198, 51, 100, m.IPv4.As4()[3]})
}

// start runs the daemon, behind a prefix such as prlimit, until it is ready.
func (n *node) start(prefix string) {
	n.t.Helper()
	n.process = n.Start(n.t, "echo pid=$$; exec %s %s run --addr %v/24 %s", prefix, lab.Binary, n.ip, n.flags)
	n.process.Await(n.t, rig.Patience, "msg=ready")
}

func (n *node) pid() int { return int(number(n.t, `pid=(\d+)`, n.process.Output())) }

func (n *node) status() datapath.Status {
	n.t.Helper()
	return lab.ParseStatus(n.t, n.Run(n.t, "%s status --json", lab.Binary))
}

// peer returns what n says of other.
func (n *node) peer(other *node) datapath.PeerStatus {
	n.t.Helper()
	want, s := other.status(), n.status()
	for _, p := range s.Peers {
		if p.MAC == want.MAC && p.GID == want.GID && p.QPN == want.QPN {
			return p
		}
	}
	n.t.Fatalf("%v is not among %+v", want.Address, s.Peers)
	return datapath.PeerStatus{}
}

// ping requires that a packet of size bytes and its answer get through, each in one piece.
func (n *node) ping(to *node, size int) {
	n.t.Helper()
	n.Run(n.t, "ping -n -M do -s %d -c 1 -w %v %v", size-pingHeaders, rig.Patience.Seconds(), to.ip)
}

// connected requires that n has a connection of the largest MTU to other.
func (n *node) connected(other *node) {
	n.t.Helper()
	lab.Eventually(n.t, rig.Patience, func() error {
		p := n.peer(other)
		if p.Transport == datapath.RC && p.State == datapath.PeerConnected && p.MTU == datapath.MaxMTU {
			return nil
		}
		n.ping(other, datapath.MaxMTU) // a guest that pauses for long can cost the engine its QP
		return fmt.Errorf("%v says of %v: %+v", n.ip, other.ip, p)
	})
}

// sendFile sends random bytes by TCP, and compares their digest at the far end.
func (n *node) sendFile(to *node) {
	n.t.Helper()
	n.SendFile(n.t, to.Machine, to.ip, 8<<20)
}

// unloadKernelCM frees a guest's QP 1 for the length of a test.
func unloadKernelCM(t testing.TB, guest *rig.Machine) {
	t.Helper()
	guest.Run(t, "rmmod rdma_ucm rdma_cm ib_cm")
	t.Cleanup(func() { guest.Run(t, "modprobe rdma_ucm") })
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

// resources returns the kernel's counts of what a guest's RDMA device holds.
func resources(t *testing.T, guest *rig.Machine) string {
	t.Helper()
	return strings.TrimSpace(guest.Run(t, "rdma resource show rxe0"))
}

func equal[T comparable](got, want T) error {
	if got != want {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}
