package poll

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// spinFor is about what it costs to sleep and be woken.
	spinFor = 50 * time.Microsecond
	// After maxMisses polls in a row that found nothing, only one wait in restFor polls.
	maxMisses = 4
	restFor   = 64
	// A yield that lasts contendedAfter went to a program that needs the CPU. Only a
	// sleeper may take it back from such a one, so nothing polls for contendedFor.
	contendedAfter = 500 * time.Microsecond
	contendedFor   = 100 * time.Millisecond
)

// BusyPoller is [Wait] for a loop whose packets are often answered at once. It polls for a
// moment before it sleeps, for as long as that pays. The zero value is ready.
type BusyPoller struct {
	misses, rest   int
	contendedUntil time.Time
}

// Wait is as the function.
func (e *BusyPoller) Wait(fds []unix.PollFd, deadline time.Time) error {
	if began := time.Now(); (deadline.IsZero() || deadline.Sub(began) > spinFor) && e.mayPoll(began) {
		for now := began; ; {
			// What we wait for is often the work of a program that was woken on this CPU.
			_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			found, before := ready(fds), now
			now = time.Now()
			if e.polled(now, now.Sub(before), now.Sub(began), found) {
				continue
			}
			if found {
				return nil
			}
			break
		}
	}
	return Wait(fds, deadline)
}

func (e *BusyPoller) mayPoll(now time.Time) bool {
	if e.rest > 0 {
		e.rest--
		return false
	}
	return !now.Before(e.contendedUntil)
}

// polled learns from one look, which took last and makes total, and reports whether to look again.
func (e *BusyPoller) polled(now time.Time, last, total time.Duration, found bool) bool {
	switch {
	case last >= contendedAfter:
		e.contendedUntil = now.Add(contendedFor)
	case found:
		e.misses = 0
	case total < spinFor:
		return true
	default:
		e.misses++
		if e.misses >= maxMisses {
			e.rest = restFor - 1
		}
	}
	return false
}

// ready is a Wait that cannot block, so the scheduler need not hear of it. It leaves errors to the next real one.
func ready(fds []unix.PollFd) bool {
	var none unix.Timespec
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL,
		uintptr(unsafe.Pointer(unsafe.SliceData(fds))), uintptr(len(fds)), uintptr(unsafe.Pointer(&none)), 0, 0, 0)
	return errno == 0 && n > 0
}
