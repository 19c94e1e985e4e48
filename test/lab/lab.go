// Package lab runs the built ipoibd in test hosts, as an operator would.
package lab

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

// Binary is the path of ipoibd, while Main runs.
var Binary string

// Main is for TestMain. It builds the binary as a release is built, and runs the tests.
// If those have the race detector, so has the binary, and a race in a [Process] fails its test.
func Main(m *testing.M) {
	dir, err := os.MkdirTemp("", "ipoibd-test-")
	if err == nil {
		defer func() { _ = os.RemoveAll(dir) }()
		err = os.Chmod(dir, 0o755) // some tests run it as another user
	}
	if err != nil {
		panic(err)
	}
	Binary = filepath.Join(dir, "ipoibd")
	race, cgo := "-race=false", "CGO_ENABLED=0"
	if UnderRaceDetector() {
		race, cgo = "-race", "CGO_ENABLED=1"
	}
	build := exec.Command("go", "build", race, "-o", Binary, "github.com/ipoibd/ipoibd/cmd/ipoibd")
	build.Env = append(os.Environ(), cgo)
	if out, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, out))
	}
	m.Run()
}

// UnderRaceDetector reports whether the tests, and so the binary, have the race detector.
func UnderRaceDetector() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Check ends the test if err is not nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Prefixes parses addresses with their prefix lengths.
func Prefixes(texts ...string) (all []netip.Prefix) {
	for _, s := range texts {
		all = append(all, netip.MustParsePrefix(s))
	}
	return all
}

// Run runs a command in a host, requires that it succeeds, and returns its output.
// The command is split at spaces.
func Run(t testing.TB, h *host.Host, command string) string {
	t.Helper()
	words := strings.Fields(command)
	out, err := h.Run(words[0], words[1:]...)
	Check(t, err)
	return out
}

// Eventually calls f until it returns nil, and ends the test with its last error after limit.
func Eventually(t testing.TB, limit time.Duration, f func() error) {
	t.Helper()
	for end := time.Now().Add(limit); ; time.Sleep(20 * time.Millisecond) {
		err := f()
		if err == nil {
			return
		}
		if time.Now().After(end) {
			t.Fatalf("after %v: %v", limit, err)
		}
	}
}

// Process is a program running in a host. It is killed when the test ends, and
// its output is logged if the test has failed.
type Process struct {
	Cmd   *exec.Cmd
	ended chan struct{}
	err   error

	mu  sync.Mutex
	out bytes.Buffer
}

// Start starts a program in a host.
func Start(t testing.TB, h *host.Host, name string, args ...string) *Process {
	t.Helper()
	p := &Process{Cmd: exec.Command(name, args...), ended: make(chan struct{})}
	p.Cmd.Stdout, p.Cmd.Stderr, p.Cmd.WaitDelay = p, p, time.Second
	Check(t, h.Start(p.Cmd))
	go func() {
		p.err = p.Cmd.Wait()
		close(p.ended)
	}()
	t.Cleanup(func() {
		_ = p.Stop(syscall.SIGKILL)
		if strings.Contains(p.Output(), "WARNING: DATA RACE") {
			fmt.Println("WARNING: DATA RACE") // at the start of a line, where gotestsum looks for it
			t.Errorf("%v has a data race", p.Cmd.Args)
		}
		if t.Failed() && p.Output() != "" {
			t.Logf("%v:\n%s", p.Cmd.Args, p.Output())
		}
	})
	return p
}

func (p *Process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.Write(b)
}

// Output returns all that the program has written so far.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.String()
}

// Await waits until the program has written text.
func (p *Process) Await(t testing.TB, limit time.Duration, text string) {
	t.Helper()
	Eventually(t, limit, func() error {
		ended := p.Ended()
		if strings.Contains(p.Output(), text) {
			return nil
		}
		if ended {
			t.Fatalf("%v ended (%v) without writing %q", p.Cmd.Args, p.err, text)
		}
		return fmt.Errorf("%v has not written %q", p.Cmd.Args, text)
	})
}

// Ended reports whether the program has ended.
func (p *Process) Ended() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

// Wait waits for the program to end.
func (p *Process) Wait() error {
	<-p.ended
	return p.err
}

// Stop sends a signal, and waits for the program to end.
func (p *Process) Stop(sig syscall.Signal) error {
	_ = p.Cmd.Process.Signal(sig) // it may have ended
	return p.Wait()
}

// Daemon runs `ipoibd run` with flags, which are split at spaces, until it is ready.
func Daemon(t testing.TB, h *host.Host, flags string) *Process {
	t.Helper()
	p := Start(t, h, Binary, append([]string{"run"}, strings.Fields(flags)...)...)
	p.Await(t, 20*time.Second, "msg=ready")
	return p
}

// Status returns what `ipoibd status --json` says of a host's one interface.
func Status(t testing.TB, h *host.Host) datapath.Status {
	t.Helper()
	return ParseStatus(t, Run(t, h, Binary+" status --json"))
}

// ParseStatus reads the output of `ipoibd status --json` for one interface.
func ParseStatus(t testing.TB, text string) datapath.Status {
	t.Helper()
	var r control.Report
	if err := json.Unmarshal([]byte(text), &r); err != nil || len(r.Interfaces) != 1 {
		t.Fatalf("not the status of one interface (%v): %s", err, text)
	}
	return r.Interfaces[0]
}
