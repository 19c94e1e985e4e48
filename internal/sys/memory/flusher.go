package memory

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// CheckFlusher returns why this process cannot be an I/O flusher, or nil.
func CheckFlusher() error {
	_, err := isFlusher()
	return err
}

func isFlusher() (bool, error) {
	is, err := unix.PrctlRetInt(unix.PR_GET_IO_FLUSHER, 0, 0, 0, 0)
	switch {
	case errors.Is(err, unix.EPERM):
		return false, errors.New("it may wait for writeback: grant CAP_SYS_RESOURCE, outside any user namespace")
	case err != nil:
		return false, errors.New("it may wait for writeback: use Linux 5.6 or later")
	}
	return is == 1, nil
}

// BecomeFlusher has Linux start no I/O, and wait for none, when it reclaims memory for any thread of the process.
//
// The flag is a thread's own, and passes on at clone and at exec. Go has threads by now on which it
// runs none of our code, and they make others. So unless the flag is set already, BecomeFlusher sets it and
// executes the program anew. It is for the main thread, before the program has done anything.
func BecomeFlusher() error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if is, err := isFlusher(); is || err != nil {
		return err
	}
	self, err := os.Executable() // rather than /proc/self/exe, after which ps would call the process "exe"
	if err == nil {
		err = unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0)
	}
	if err == nil {
		err = unix.Exec(self, os.Args, os.Environ())
	}
	return fmt.Errorf("it may wait for writeback: let it execute itself: %w", err)
}

// ShunOOMKiller makes the process one of the last to be killed, unless whoever started it has given it a score.
// Killing it would free little, and would strand the dirty pages that wait for its link. It takes CAP_SYS_RESOURCE.
func ShunOOMKiller() {
	const path, score = "/proc/self/oom_score_adj", "-900"
	if now, _ := os.ReadFile(path); strings.TrimSpace(string(now)) == "0" {
		_ = os.WriteFile(path, []byte(score), 0) // CheckFlusher names what it lacks
	}
}
