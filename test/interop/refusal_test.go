//go:build interop

package interop

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// refusal runs the daemon behind a prefix, and returns the one line with which it gives up.
func refusal(t *testing.T, guest *rig.Machine, prefix, flags string) string {
	t.Helper()
	p := guest.Start(t, "%s %s run %s", prefix, lab.Binary, flags)
	p.Await(t, rig.Patience, "\n")
	if !strings.HasPrefix(p.Output(), "ipoibd: ") || p.Wait() == nil || strings.Count(p.Output(), "\n") != 1 {
		t.Fatalf("not a refusal: %s", p.Output())
	}
	if out, err := guest.Try(t, "ip link show ibcm0"); err == nil {
		t.Errorf("it left %s", out)
	}
	return p.Output()
}

// inMounts returns a prefix that runs a command with mounts of its own.
func inMounts(setup string) string {
	return fmt.Sprintf(`unshare --mount sh -ec '%s; exec "$@"' sh`, setup)
}

func TestBadInput(t *testing.T) {
	// rxe has one port to a device, so a device with two exists in a mock of sysfs.
	twoPorts := inMounts(`cd /sys/class/infiniband; mount -t tmpfs mock .; cd /sys/class/infiniband; for n in 1 2; do
		p=mlx4_0/ports/$n; mkdir -p $p; echo "4: ACTIVE" >$p/state; echo Ethernet >$p/link_layer; done`)
	noLibrary := inMounts(`mount --bind /dev/null /usr/lib/x86_64-linux-gnu/libibverbs.so.1`)
	for _, test := range []struct {
		name, prefix, flags string
		want                []string
	}{
		{"no library", noLibrary, "--device rxe0", []string{"cannot load libibverbs", "install libibverbs1"}},
		{"several ports", twoPorts, "--device mlx4_0", []string{"name one of", "mlx4_0:1", "mlx4_0:2"}},
		{"QP 1 is taken", "", "--device rxe0 --cm qp1", []string{"ib_cm", "--cm"}},
	} {
		t.Run(test.name, func(t *testing.T) {
			contains(t, refusal(t, rig.Guest(t), test.prefix, test.flags), test.want...)
		})
	}
}

func TestWhatMayComeIsWaitedFor(t *testing.T) {
	guest := rig.Guest(t)
	guest.Run(t, "ip link add eth1 type dummy && rdma link add rxe1 type rxe netdev eth1")
	defer guest.Run(t, "rdma link delete rxe1 && ip link delete eth1")
	waits := func(flags string, want ...string) *lab.Process {
		p := guest.Start(t, "exec %s run %s", lab.Binary, flags)
		p.Await(t, rig.Patience, "waiting for the device")
		p.Await(t, rig.Patience, "\"\n")
		contains(t, p.Output(), want...)
		return p
	}
	for flags, want := range map[string][]string{
		"--device mlx5_0":             {"mlx5_0", "eth0", "rxe0:1"},
		"--device rxe0:2":             {"rxe0:2", "choose from rxe0:1"},
		"--device rxe0 --gid-index 9": {"no GID at index 9", "1 (192.0.2."},
	} {
		lab.Check(t, waits(flags, want...).Stop(syscall.SIGTERM))
	}

	// A RoCE port comes up, and follows the address and the MTU of its network interface.
	p := waits("--device rxe1", "rxe1:1", "DOWN", "bring eth1 up", "choose from rxe0:1")
	defer func() { lab.Check(t, p.Stop(syscall.SIGTERM)) }()
	guest.Run(t, "ip addr add 203.0.113.1/24 dev eth1 && ip link set eth1 up")
	p.Await(t, rig.Patience, "gid=::ffff:203.0.113.1")
	guest.Run(t, "ip addr del 203.0.113.1/24 dev eth1 && ip addr add 203.0.113.2/24 dev eth1 && ip link set eth1 mtu 9000")
	lab.Eventually(t, rig.Patience, func() error {
		if s := lab.ParseStatus(t, guest.Run(t, "%s status --json", lab.Binary)); s.Waiting || s.GID.Addr().String() != "203.0.113.2" || s.DatagramMTU != 4092 {
			return fmt.Errorf("%+v", s)
		}
		return nil
	})
}

// The limit that the refusal asks for is enough, with every receive buffer posted.
func TestMemlock(t *testing.T) {
	need.Tools(t, "prlimit", "setpriv")
	const flags = "--device rxe0 --srq-policy fixed --srq-size 1024 --srq-memory 64MiB"
	limit := func(bytes float64) string {
		return fmt.Sprintf("prlimit --memlock=%.0f setpriv --bounding-set -ipc_lock", bytes)
	}
	guest := rig.Guest(t)
	message := refusal(t, guest, limit(8<<20), flags)
	contains(t, message, "the limit is 8388608", "LimitMEMLOCK", "CAP_IPC_LOCK")

	card := &node{Machine: guest, t: t, ip: overlayAddr(guest), flags: flags}
	card.start(limit(number(t, `ulimit -l (\d+)`, message) * 1024))
	engine := onEngine(t, patient)
	card.ping(engine, datapath.MaxMTU)
	if s := card.status(); s.SRQError != "" || s.SRQ.Posted != 1024 {
		t.Errorf("%d buffers are posted: %s", s.SRQ.Posted, s.SRQError)
	}
}

// The kernel's RDMA controller refuses the daemon all new objects for a while.
func TestNoQueuePair(t *testing.T) {
	need.Tools(t, "arping")
	const root, group = "/sys/fs/cgroup", "/sys/fs/cgroup/ipoibd"
	guest := rig.Guest(t)
	guest.Run(t, "mount -t cgroup2 none %s && echo +rdma >%[1]s/cgroup.subtree_control && mkdir %s", root, group)
	t.Cleanup(func() { guest.Run(t, "rmdir %s && umount %s", group, root) })
	card := &node{Machine: guest, t: t, ip: overlayAddr(guest), flags: "--device rxe0"}
	card.start(fmt.Sprintf(`sh -c 'echo $$ >%s/cgroup.procs; exec "$@"' sh`, group))

	early, late := onEngine(t, patient), onEngine(t, patient)
	early.ping(card, datapath.MaxMTU)
	late.Run(t, "arping -f -w %v -I ibcm0 %v", rig.Patience.Seconds(), card.ip) // the answer needs an address handle
	guest.Run(t, "echo rxe0 hca_object=0 >%s/rdma.max", group)

	late.ping(card, 1000)
	lab.Eventually(t, rig.Patience, func() error { return equal(card.peer(late).State, datapath.PeerDatagram) })
	p := card.peer(late)
	contains(t, string(p.Transport)+" "+p.LastError, "ud creating a queue pair")
	card.Run(t, "ping -n -M dont -s 20000 -c 1 -w %v %v", rig.Patience.Seconds(), late.ip)
	card.ping(early, datapath.MaxMTU)
	if card.connected(early); card.peer(early).LastError != "" {
		t.Errorf("the other peer suffered: %+v", card.peer(early))
	}

	guest.Run(t, "echo rxe0 hca_object=max >%s/rdma.max", group)
	lab.Eventually(t, rig.Patience, func() error {
		card.ping(late, 1000)
		return equal(card.peer(late).State, datapath.PeerConnected)
	})
}
