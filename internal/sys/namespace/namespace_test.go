package namespace_test

import (
	"errors"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/test/need"
)

// Do treats the main thread apart, so no test may land there by chance.
func init() { runtime.LockOSThread() }

// onMainThread takes the functions that are meant to.
var onMainThread = make(chan func())

func TestMain(m *testing.M) {
	go func() { os.Exit(m.Run()) }()
	for f := range onMainThread {
		f()
	}
}

// where returns the kernel's name for the calling thread's namespace.
func where(t *testing.T) string {
	t.Helper()
	name, err := os.Readlink("/proc/thread-self/ns/net")
	if err != nil {
		t.Error(err)
	}
	return name
}

// remembered returns a new host, its namespace, and that namespace's name.
func remembered(t *testing.T) (h *host.Host, n *namespace.Namespace, name string) {
	t.Helper()
	need.Root(t)
	h, err := host.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(h.Close)
	if err := h.Do(func() (err error) { name = where(t); n, err = namespace.Current(); return err }); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(n.Close)
	return h, n, name
}

func TestDoGoesThereAndBack(t *testing.T) {
	h, outer, outerName := remembered(t)
	_, inner, innerName := remembered(t)
	h.Close() // the Namespace alone keeps it alive
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, result := where(t), errors.New("the result")
	expect := func(want string) {
		t.Helper()
		if got := where(t); got != want {
			t.Errorf("in %s, want %s", got, want)
		}
	}

	err := outer.Do(func() error {
		expect(outerName)
		defer expect(outerName)
		return inner.Do(func() error { expect(innerName); return result })
	})
	if !errors.Is(err, result) {
		t.Errorf("got %v", err)
	}
	expect(home)

	defer func() {
		if expect(home); recover() == nil {
			t.Error("the panic was lost")
		}
	}()
	_ = outer.Do(func() error { panic("in f") })
}

func TestMainThreadStaysHome(t *testing.T) {
	_, n, name := remembered(t)
	done := make(chan error)
	onMainThread <- func() {
		done <- n.Do(func() error {
			process, err := os.Readlink("/proc/self/ns/net")
			if got := where(t); got != name || process == name {
				t.Errorf("the function is in %s and the process in %s; only the first should be in %s", got, process, name)
			}
			return err
		})
	}
	if err := <-done; err != nil {
		t.Error(err)
	}
}

func TestOnlyMovingTakesPrivilege(t *testing.T) {
	h, own, _ := remembered(t)
	_, other, _ := remembered(t)
	err := h.Do(func() error {
		// Capabilities are a thread's, and this one ends with the function.
		var none [2]unix.CapUserData
		if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]); err != nil {
			return err
		}
		if err := other.Do(func() error { return errors.New("it ran") }); !errors.Is(err, unix.EPERM) {
			t.Errorf("in another namespace: %v", err)
		}
		return own.Do(func() error { return nil })
	})
	if err != nil {
		t.Error(err)
	}
}

func TestClosedRunsNothing(t *testing.T) {
	_, n, _ := remembered(t)
	n.Close()
	if err := n.Do(func() error { return errors.New("it ran") }); !errors.Is(err, unix.EBADF) {
		t.Errorf("got %v", err)
	}
}
