package poll

import (
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Bell wakes a goroutine that sleeps in [Wait] on its descriptor.
type Bell struct {
	fd   int
	rung atomic.Bool
}

// NewBell returns a bell that is silent.
func NewBell() (*Bell, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	return &Bell{fd: fd}, nil
}

// FD is readable from Ring until Answer.
func (b *Bell) FD() int32 { return int32(b.fd) }

// Ring is for any goroutine. It makes no system call while the last ring is unanswered.
func (b *Bell) Ring() {
	if !b.rung.Swap(true) {
		count := [8]byte{1, 7: 1} // not zero in either byte order
		_, _ = unix.Write(b.fd, count[:])
	}
}

// Answer silences a bell whose descriptor is readable. The caller then looks for the news.
func (b *Bell) Answer() {
	var count [8]byte
	_, _ = unix.Read(b.fd, count[:])
	b.rung.Store(false)
}

// Close releases the bell, which nobody may ring any more.
func (b *Bell) Close() { _ = unix.Close(b.fd) }
