package compare

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode"

	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

const (
	// maxOutput bounds what is kept of a program's output, and maxQuoted what an error shows of it.
	maxOutput = 4 << 20
	maxQuoted = 300
	// grace is the time from SIGTERM to SIGKILL.
	grace = 2 * time.Second
)

// process is a program that runs in a host, until the context of its command ends.
type process struct {
	name  string
	cmd   *exec.Cmd
	ended chan struct{}
	err   error

	mu  sync.Mutex
	out []byte
}

// command returns a program that does not get the terminal's Ctrl-C, which would look like its failure.
func command(ctx context.Context, words ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, grace
	return cmd
}

func startProcess(h *host.Host, cmd *exec.Cmd) (*process, error) {
	p := &process{name: filepath.Base(cmd.Path), cmd: cmd, ended: make(chan struct{})}
	if cmd.Stderr = p; cmd.Stdout == nil {
		cmd.Stdout = p
	}
	if err := h.Start(cmd); err != nil {
		return nil, err
	}
	go func() {
		p.err = cmd.Wait()
		close(p.ended)
	}()
	return p, nil
}

func (p *process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.out = append(p.out, b[:min(len(b), maxOutput-len(p.out))]...)
	return len(b), nil
}

func (p *process) output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return string(p.out)
}

// exitError returns an error, with the end of the program's output, if it has ended.
func (p *process) exitError() error {
	select {
	case <-p.ended:
		return fmt.Errorf("%s ended (%v): %s", p.name, p.cmd.ProcessState, outputTail(p.output()))
	default:
		return nil
	}
}

// outputTail returns the end of a program's output as one line, with nothing that a terminal would obey.
func outputTail(out string) string {
	out = strings.ToValidUTF8(out[max(0, len(out)-maxQuoted):], "")
	return strings.Join(strings.FieldsFunc(out, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " ")
}

// await waits until the program has made ready true.
func (p *process) await(ctx context.Context, ready func() bool) error {
	for !ready() {
		if err := p.exitError(); err != nil {
			return err
		}
		if err := testbed.Sleep(ctx, 5*time.Millisecond); err != nil {
			return fmt.Errorf("%s did not get ready: %w", p.name, err)
		}
	}
	return nil
}

func (p *process) awaitText(ctx context.Context, text string) error {
	return p.await(ctx, func() bool { return strings.Contains(p.output(), text) })
}

// run runs a program to its end, and returns its output even if it fails.
func run(ctx context.Context, h *host.Host, words ...string) (string, error) {
	p, err := startProcess(h, command(ctx, words...))
	if err != nil {
		return "", err
	}
	return p.wait()
}

// wait returns the program's output once it has ended, even if it failed.
func (p *process) wait() (out string, err error) {
	<-p.ended
	if p.err != nil {
		err = p.exitError()
	}
	return p.output(), err
}

// words splits a command line that holds none of the user's text.
func words(format string, args ...any) []string { return strings.Fields(fmt.Sprintf(format, args...)) }
