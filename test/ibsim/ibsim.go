// Package ibsim gives a test the real OpenSM on a simulated fabric, in a network
// namespace of its own. test/rigs/opensm-sim describes the fabric.
package ibsim

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

// Subnet is one simulator and its OpenSM. Its methods end the test if they fail.
type Subnet struct {
	t      testing.TB
	script string
	// Dir holds OpenSM's configuration and its log, opensm.log.
	Dir string
}

// Start brings up a subnet with nodes host1 to host4, which lasts as long as the test.
func Start(t testing.TB) *Subnet {
	t.Helper()
	need.Root(t)
	need.Tools(t, "opensm", "ibsim", "saquery", "ip", "ss", "flock")
	_, source, _, _ := runtime.Caller(0)
	// Not t.TempDir, which is named after the test: OpenSM cannot read every name.
	dir, err := os.MkdirTemp("", "ibsim")
	if err != nil {
		t.Fatal(err)
	}
	s := &Subnet{t: t, script: filepath.Join(filepath.Dir(source), "../rigs/opensm-sim"), Dir: dir}

	// The janitor's input ends with this process, so even a test that is killed leaves nothing.
	janitor := exec.Command("bash", "-c", `read; "$0" down "$1" && rm -r "$1"`, s.script, dir)
	janitor.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	leash, err := janitor.StdinPipe()
	if err == nil {
		err = janitor.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = leash.Close()
		if err := janitor.Wait(); err != nil {
			t.Errorf("opensm-sim down: %v", err)
		}
	})
	s.do("up")
	return s
}

func (s *Subnet) do(verb string, args ...string) string {
	s.t.Helper()
	out, err := exec.Command(s.script, append([]string{verb, s.Dir}, args...)...).CombinedOutput()
	if err != nil {
		s.t.Fatalf("opensm-sim %s %v: %v: %s", verb, args, err, out)
	}
	return string(out)
}

// Command returns a command whose libibumad sees the port of a node.
func (s *Subnet) Command(node, name string, args ...string) *exec.Cmd {
	return exec.Command(s.script, append([]string{"run", s.Dir, node, "--", name}, args...)...)
}

// Run runs such a command, and returns both its outputs.
func (s *Subnet) Run(node, name string, args ...string) string {
	s.t.Helper()
	return s.do("run", append([]string{node, "--", name}, args...)...)
}

// Console gives ibsim a command, such as `Unlink "host3"`, and returns its answer.
func (s *Subnet) Console(command string) string {
	s.t.Helper()
	return s.do("console", command)
}

// StopSM leaves the subnet without a manager, and its ports as they are.
func (s *Subnet) StopSM() { s.t.Helper(); s.do("stop-sm") }

// RestartSM starts a new OpenSM, which knows of no joins or subscriptions. Like the
// methods below, it returns when the subnet is up.
func (s *Subnet) RestartSM() { s.t.Helper(); s.do("restart-sm") }

// MoveAllLIDs restarts OpenSM, which gives every port another LID.
func (s *Subnet) MoveAllLIDs() { s.t.Helper(); s.do("restart-sm", "--reassign-lids") }

// MoveLID restarts OpenSM, which gives one port another LID.
func (s *Subnet) MoveLID(port verbs.GID, to verbs.LID) {
	s.t.Helper()
	s.StopSM()
	old, err := os.ReadFile(filepath.Join(s.Dir, "guid2lid"))
	guid := fmt.Sprintf("0x%x", port[8:])
	if err != nil || !bytes.Contains(old, []byte(guid)) {
		s.t.Fatalf("no %s in guid2lid: %v", guid, err)
	}
	s.write("guid2lid", regexp.MustCompile(guid+".*").ReplaceAll(old, fmt.Appendf(nil, "%s 0x%04x 0x%04[2]x", guid, uint16(to))))
	s.RestartSM()
}

// Partition restarts OpenSM with the given text as its partitions.conf.
func (s *Subnet) Partition(conf string) {
	s.t.Helper()
	s.write("partitions.conf", []byte(conf))
	s.RestartSM()
}

// Split makes the even hosts a subnet of their own, with another SM and other LIDs.
func (s *Subnet) Split() { s.t.Helper(); s.do("split") }

// Merge undoes Split. The first SM stays.
func (s *Subnet) Merge() { s.t.Helper(); s.do("merge") }

func (s *Subnet) write(name string, data []byte) {
	s.t.Helper()
	if err := os.WriteFile(filepath.Join(s.Dir, name), data, 0o600); err != nil {
		s.t.Fatal(err)
	}
}

func (s *Subnet) pid() int {
	s.t.Helper()
	text, _ := os.ReadFile(filepath.Join(s.Dir, "ibsim.pid"))
	digits, _, _ := bytes.Cut(text, []byte(" "))
	pid, err := strconv.Atoi(string(digits))
	if err != nil {
		s.t.Fatalf("ibsim.pid holds %q", text)
	}
	return pid
}
