package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
)

// servesMetrics reports whether anything listens on a loopback port of n.
func (n *node) servesMetrics(port string) bool {
	return n.Do(func() error {
		conn, err := net.Dial("tcp", "127.0.0.1:"+port)
		if err != nil {
			return err
		}
		return conn.Close()
	}) == nil
}

func TestSIGHUPAppliesAGoodFileAndNoOther(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1].start("")
	path := filepath.Join(t.TempDir(), "ipoibd.toml")
	const (
		first  = "[[interface]]\ndevice = \"eth0\"\naddr = \"198.51.100.1/24\"\n"
		second = "[[interface]]\nname = \"second\"\ndevice = \"eth0\"\npkey = 8001\n"
	)
	lab.Check(t, os.WriteFile(path, []byte("metrics = \"127.0.0.1:9791\"\n"+first), 0o600))
	a.daemon = lab.Daemon(t, a.Host, "--config "+path)
	a.ping(b.v4)
	index := func() string { return strings.Fields(a.run("ip -o link show ibcm0"))[0] }
	was := index()

	reload := func(text, says string) {
		t.Helper()
		seen := len(a.daemon.Output())
		lab.Check(t, os.WriteFile(path, []byte(text), 0o600))
		lab.Check(t, a.daemon.Cmd.Process.Signal(syscall.SIGHUP))
		lab.Eventually(t, patience, func() error {
			if !strings.Contains(a.daemon.Output()[seen:], says) {
				return fmt.Errorf("the log does not say %q", says)
			}
			return nil
		})
		if index() != was {
			t.Fatalf("ibcm0 was made again, for\n%s", text)
		}
		a.ping(b.v4)
	}
	for text, says := range map[string]string{
		second + "mut = 9000": "line 5: unknown key",
		"":                    "no interface",
		"metrics = \"192.0.2.99:9792\"\n" + second:                                         "cannot assign requested address",
		"metrics = \":9792\"\n" + first + strings.Replace(second, "eth0", "10.0.0.1/8", 1): "line 7: interface second: 10.0.0.1/8 has a prefix length",
	} {
		reload(text, says)
		if strings.Contains(a.run("ip link"), "second") || !a.servesMetrics("9791") || a.servesMetrics("9792") {
			t.Fatalf("a bad file changed something:\n%s", text)
		}
	}

	// The new listener overlaps the old one, and the first interface is only spelled another way.
	reload("metrics = [\":9791\", \":9792\"]\nlog-format = \"json\"\n"+second+first+"MTU = 65520\n", `"msg":"reloaded"`)
	if !strings.Contains(a.run("ip link"), "second") || !a.servesMetrics("9791") || !a.servesMetrics("9792") {
		t.Error("the second interface or a listener is missing")
	}
	reload(a.run(ipoibd("check "+path)), `"msg":"reloaded"`)
	reload(first, "msg=reloaded")
	if strings.Contains(a.run("ip link"), "second") || a.servesMetrics("9791") {
		t.Error("the second interface or the listener is left")
	}
	a.stop()
}

func TestSIGHUPWithoutAFileChangesNothing(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	lab.Check(t, a.daemon.Cmd.Process.Signal(syscall.SIGHUP))
	a.daemon.Await(t, patience, "no --config")
	a.ping(b.v4)
	a.stop()
}

func TestExitStatusForABadFile(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "ipoibd.toml")
	lab.Check(t, os.WriteFile(path, []byte("\nmut = 9000\n"), 0o600))
	for command, want := range map[string]int{"check": 1, "run --config": 78} {
		out, err := exec.Command(lab.Binary, append(strings.Fields(command), path)...).CombinedOutput()
		contains(t, string(out), path+": line 2: ")
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != want {
			t.Errorf("%s: got %v, want status %d", command, err, want)
		}
	}
}

// The service manager starts a daemon again after status 1, and the name may be free by then.
func TestATakenNameIsGivenWithItsLineButIsNoBadFile(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "ipoibd.toml")
	lab.Check(t, os.WriteFile(path, []byte("[[interface]]\ndevice = \"eth0\"\nname = \"lo\"\n"), 0o600))
	daemon := lab.Start(t, jumbo.hosts(t, 1)[0].Host, lab.Binary, "run", "--config", path)
	if exit, ok := errors.AsType[*exec.ExitError](daemon.Wait()); !ok || exit.ExitCode() != 1 {
		t.Errorf("got %v, want status 1", exit)
	}
	contains(t, daemon.Output(), path+": line 3: interface lo: lo already exists")
}
