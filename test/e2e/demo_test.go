package e2e

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestDemoWithDeliveryHeld(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, flags string
		naks        bool
	}{
		{"fixed at 16 sends RNR NAKs", "--srq-policy fixed --srq-size 16", true},
		{"the default sends none", "--srq-size 16", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			out := jumbo.hosts(t, 1)[0].run(ipoibd("demo --congestion cubic --stall 50ms " + c.flags))
			t.Log(out[strings.LastIndex(out, "\n\n")+2:])
			contains(t, out, "no TCP connection lost")
			if naks := numbers(t, `RNR NAKs: (\d+)`, out)[0]; (naks > 0) != c.naks {
				t.Errorf("%d RNR NAKs:\n%s", naks, out)
			}
		})
	}
}

// withTun returns a command that runs another as nobody, in a mount namespace
// whose own /dev/net/tun has the given mode, or is absent if that is empty.
func withTun(t *testing.T, mode, command string) []string {
	t.Helper()
	need.Tools(t, "unshare", "setpriv", "mount")
	script := "mount -t tmpfs tmpfs /dev/net"
	if mode != "" {
		script += " && mknod -m " + mode + " /dev/net/tun c 10 200"
	}
	return []string{"unshare", "--mount", "--propagation", "private", "sh", "-c", script + " && exec " + asNobody + command}
}

const asNobody = "setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig keep "

func needUserNamespaces(n *node) {
	n.t.Helper()
	need.Tools(n.t, "unshare", "setpriv")
	if _, err := n.try(asNobody + "unshare --map-root-user --net ip link set lo up"); err != nil {
		need.Missing(n.t, "user namespaces without privilege")
	}
}

func TestDemoWithoutRoot(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0]
	needUserNamespaces(n)
	command := withTun(t, "666", ipoibd("demo --duration 1s"))
	out, err := n.Run(command[0], command[1:]...)
	lab.Check(t, err)
	t.Log(out[strings.LastIndex(out, "\n\n")+2:])
	contains(t, out, "no TCP connection lost")
}

func TestDemoSaysWhyItCannotRun(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0]
	needUserNamespaces(n)
	n.refuses(withTun(t, "600", ipoibd("demo")), "no permission to open /dev/net/tun", "run as root")
	n.refuses(withTun(t, "", ipoibd("demo")), "/dev/net/tun", "modprobe tun")
	// The limit belongs to the new user namespace, and goes with it.
	n.refuses([]string{
		"unshare", "--map-root-user", "sh", "-c",
		"echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv --bounding-set -all " + ipoibd("demo"),
	}, "user namespaces are not allowed", "sudo")
}

func TestDemoCleansUpAfterCtrlC(t *testing.T) {
	t.Parallel()
	need.Tools(t, "setsid")
	for _, user := range []string{"root", "nobody"} {
		t.Run(user, func(t *testing.T) {
			t.Parallel()
			n := jumbo.hosts(t, 1)[0]
			command := strings.Fields(ipoibd("demo --duration 5m"))
			if user == "nobody" {
				needUserNamespaces(n)
				command = withTun(t, "666", strings.Join(command, " "))
			}
			before := n.belongings()
			demo := lab.Start(t, n.Host, "setsid", command...)
			demo.Await(t, patience, "MiB")

			// A terminal signals the whole process group.
			group := -demo.Cmd.Process.Pid
			lab.Check(t, syscall.Kill(group, syscall.SIGINT))
			demo.Await(t, patience, "Interrupted")
			// The hosts have no names, so they last only as long as a process. Wait
			// fails too if one that has left the group still holds the output.
			lab.Check(t, demo.Wait())
			if err := syscall.Kill(group, 0); !errors.Is(err, syscall.ESRCH) {
				t.Errorf("a process is left (%v)", err)
			}
			if after := n.belongings(); after != before {
				t.Errorf("the host had\n%s\nand has\n%s", before, after)
			}
		})
	}
}
