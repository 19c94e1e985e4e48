// Package namespace remembers a network namespace, for a part that opens sockets
// long after it started. A namespace belongs to a thread, and goroutines wander,
// so a process that runs several hosts cannot rely on the one it happens to be in.
package namespace

import (
	"fmt"
	"runtime"

	"github.com/vishvananda/netns"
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

// Do calls f inside n. That takes privilege only if the caller is not there already.
func (n *Namespace) Do(f func() error) error {
	runtime.LockOSThread()
	home, err := Current()
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer home.Close()
	if home.handle.Equal(n.handle) {
		defer runtime.UnlockOSThread()
		return f()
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
