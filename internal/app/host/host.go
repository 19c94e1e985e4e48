// Package host makes Linux hosts on this machine, for the demo, benchmarks and tests.
//
// A host is a network namespace without a name. Only this process and its
// children refer to it, so the kernel removes it, links and all, however they end.
package host

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// ErrClosed is returned for work given to a host after its Close.
var ErrClosed = errors.New("host is closed")

// Host is a network namespace. Its methods may be called from any goroutine,
// but Close not at the same time as Netlink's.
type Host struct {
	netlink *netlink.Handle

	// The kernel sends a child its death signal when the thread that forked it
	// ends, so one thread forks them all and lives until Close.
	forks chan func()

	mu sync.RWMutex
	ns netns.NsHandle // not open after Close
}

// New returns a host that has only its loopback interface, which is up.
func New() (*Host, error) {
	h := &Host{forks: make(chan func()), ns: netns.None()}
	entered := make(chan error)
	goOnSpentThread(func() {
		entered <- h.unshare()
		for fork := range h.forks {
			fork()
		}
	})
	if err := <-entered; err != nil {
		close(h.forks)
		return nil, err
	}
	if err := h.netlink.LinkSetUp(named("lo")); err != nil {
		h.Close()
		return nil, fmt.Errorf("bring lo up: %w", err)
	}
	return h, nil
}

// unshare moves the calling thread into a new namespace, which becomes h's.
func (h *Host) unshare() (err error) {
	h.ns, err = netns.New()
	if err != nil {
		return fmt.Errorf("make a network namespace: %w", err)
	}
	h.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		_ = h.ns.Close()
		return fmt.Errorf("open netlink: %w", err)
	}
	return nil
}

// Close kills the commands that still run, and lets go of the namespace. It
// disappears with the last socket, TAP queue or call of Do inside it.
func (h *Host) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ns.IsOpen() {
		close(h.forks)
		h.netlink.Close()
		_ = h.ns.Close()
	}
}

// Netlink returns a handle on the host's links, addresses, routes and neighbours.
// After Close, the library would turn its calls to the caller's own namespace, so
// it must not be kept.
func (h *Host) Netlink() *netlink.Handle {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if !h.ns.IsOpen() {
		panic(ErrClosed)
	}
	return h.netlink
}

// Do calls f on a thread inside the host and waits for it. Sockets and devices
// that f opens belong to the host for good; goroutines that it starts run outside.
func (h *Host) Do(f func() error) error {
	done := make(chan error)
	goOnSpentThread(func() {
		err := errors.New("function ended its goroutine")
		defer func() { done <- err }()
		if failure := h.enter(); failure != nil {
			err = failure
			return
		}
		err = f()
	})
	return <-done
}

func (h *Host) enter() error {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if !h.ns.IsOpen() {
		return ErrClosed
	}
	return os.NewSyscallError("setns", netns.Set(h.ns))
}

// Start starts cmd inside the host; the caller waits for it. It is killed when the
// host is closed or this process dies, unless it names a Pdeathsig of its own.
func (h *Host) Start(cmd *exec.Cmd) error {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	if cmd.SysProcAttr.Pdeathsig == 0 {
		cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	}
	h.mu.RLock()
	defer h.mu.RUnlock()
	if !h.ns.IsOpen() {
		return ErrClosed
	}
	started := make(chan error)
	h.forks <- func() { started <- cmd.Start() }
	return <-started
}

// Run runs a program inside the host, and returns what it wrote to both its
// outputs. An error quotes that too.
func (h *Host) Run(name string, args ...string) (string, error) {
	var out bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = &out, &out
	err := h.Start(cmd)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, bytes.TrimSpace(out.Bytes()))
	}
	return out.String(), err
}

// Sysctl sets one of the host's own settings, named by its path below
// /proc/sys/net, such as "ipv4/tcp_rmem".
func (h *Host) Sysctl(path, value string) error {
	return h.Do(func() error { return os.WriteFile(filepath.Join("/proc/sys/net", path), []byte(value), 0) })
}

func named(name string) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}
}
