// Package namespace remembers a network namespace, for a part that opens sockets
// long after it started. A namespace belongs to a thread, and goroutines wander,
// so a process that runs several hosts cannot rely on the one it happens to be in.
package namespace

import (
	"fmt"
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Namespace is an open network namespace.
type Namespace struct{ handle netns.NsHandle }

// Current returns the calling thread's namespace.
func Current() (*Namespace, error) {
	handle, err := netns.Get()
	if err != nil {
		return nil, fmt.Errorf("open the network namespace: %w", err)
	}
	return &Namespace{handle}, nil
}

// Adopt returns the namespace that fd refers to. Close closes fd.
func Adopt(fd int) *Namespace { return &Namespace{netns.NsHandle(fd)} }

// FD returns the namespace's descriptor, which is good until Close.
func (n *Namespace) FD() int { return int(n.handle) }

// Is reports whether n and other are the same namespace.
func (n *Namespace) Is(other *Namespace) bool { return n.handle.Equal(other.handle) }

// Do calls f inside n. That takes privilege only if the caller is not there already.
func (n *Namespace) Do(f func() error) error {
	runtime.LockOSThread()
	home, err := Current()
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer home.Close()
	if home.Is(n) {
		defer runtime.UnlockOSThread()
		return f()
	}
	// The main thread's namespace passes for the process's, and whoever ends a namespace
	// kills the processes in it. While it waits here, no other goroutine can have it.
	if unix.Gettid() == unix.Getpid() {
		defer runtime.UnlockOSThread()
		done := make(chan error)
		go func() { done <- n.Do(f) }()
		return <-done
	}
	if err := netns.Set(n.handle); err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter the network namespace: %w", err)
	}
	defer func() {
		// A thread that cannot go home stays locked, and ends with its goroutine.
		if netns.Set(home.handle) == nil {
			runtime.UnlockOSThread()
		}
	}()
	return f()
}

// Close lets go of the namespace.
func (n *Namespace) Close() { _ = n.handle.Close() }
