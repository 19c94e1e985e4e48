package host

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// goOnSpentThread starts f on a thread that ends with it, so that f may change the
// thread's namespace. Going back is no option: a user namespace has no right to.
func goOnSpentThread(f func()) { go spendThread(func() {}, f) }

func spendThread(chosen, f func()) {
	runtime.LockOSThread()
	if unix.Gettid() != unix.Getpid() {
		chosen()
		f()
		return
	}
	// The main thread never ends, and /proc/self shows its namespace as the whole
	// process's. Keep it occupied until f has another.
	moved := make(chan struct{})
	go spendThread(func() { close(moved) }, f)
	<-moved
	runtime.UnlockOSThread()
}
