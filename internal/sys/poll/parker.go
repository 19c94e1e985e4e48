package poll

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Parker waits for one descriptor in Go's own poller, to the millisecond. It is for a loop that wakes often and then sleeps long.
// In [Wait], each such sleep would have the runtime's monitor thread take the loop's P, and then wake every 20 µs for the next 50 times.
type Parker struct {
	file *os.File
	raw  syscall.RawConn
	fds  [1]unix.PollFd
}

// NewParker takes a copy of a descriptor that does not block.
func NewParker(fd int32) (*Parker, error) {
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	p := &Parker{file: os.NewFile(uintptr(own), "bell"), fds: [1]unix.PollFd{{Fd: int32(own), Events: unix.POLLIN}}}
	p.raw, _ = p.file.SyscallConn() // it fails only if there is no file
	return p, nil
}

// Wait sleeps until the descriptor is readable or the deadline passes. The zero deadline is never.
func (p *Parker) Wait(deadline time.Time) (readable bool, err error) {
	if err := p.file.SetReadDeadline(deadline); err != nil {
		return false, err
	}
	err = p.raw.Read(func(uintptr) bool { return ready(p.fds[:]) })
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return ready(p.fds[:]), nil
	}
	return err == nil, err
}

// Close releases the copy.
func (p *Parker) Close() { _ = p.file.Close() }
