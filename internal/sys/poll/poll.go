// Package poll is the one place where a packet loop sleeps.
package poll

import (
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Now is a deadline that has always passed.
var Now = time.Unix(1, 0)

// Wait sleeps until one of fds is ready, a signal arrives or the deadline passes,
// and fills in their Revents. The zero deadline is never.
func Wait(fds []unix.PollFd, deadline time.Time) error {
	var limit *unix.Timespec
	if !deadline.IsZero() {
		left := unix.NsecToTimespec(max(0, time.Until(deadline).Nanoseconds()))
		limit = &left
	}
	for i := range fds {
		fds[i].Revents = 0
	}
	_, _, errno := unix.Syscall6(unix.SYS_PPOLL,
		uintptr(unsafe.Pointer(unsafe.SliceData(fds))), uintptr(len(fds)), uintptr(unsafe.Pointer(limit)), 0, 0, 0)
	if errno != 0 && errno != unix.EINTR {
		return os.NewSyscallError("ppoll", errno)
	}
	return nil
}
