package testbed

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// CPUs is those that this process may use, split into one and the rest. If there is only one, it is both.
type CPUs struct{ all, reserved, rest unix.CPUSet }

// ReserveCPU keeps this process, and those that it starts, off one CPU until Release.
func ReserveCPU() (*CPUs, error) {
	c := &CPUs{}
	if err := unix.SchedGetaffinity(0, &c.all); err != nil {
		return nil, os.NewSyscallError("sched_getaffinity", err)
	}
	first := 0
	for !c.all.IsSet(first) {
		first++
	}
	c.reserved.Set(first)
	if c.rest = c.all; c.all.Count() > 1 {
		c.rest.Clear(first)
	}
	return c, c.Exclude(os.Getpid())
}

// PinGoroutine moves its caller to the reserved CPU, on a thread that ends with it.
func (c *CPUs) PinGoroutine() {
	runtime.LockOSThread()
	_ = unix.SchedSetaffinity(0, &c.reserved) // it is one of ours
}

// Pin moves a process to the reserved CPU.
func (c *CPUs) Pin(pid int) error { return set(pid, &c.reserved) }

// Exclude keeps a process off the reserved CPU.
func (c *CPUs) Exclude(pid int) error { return set(pid, &c.rest) }

// Release gives this process all its CPUs back.
func (c *CPUs) Release() error { return set(os.Getpid(), &c.all) }

// set applies to all threads, and so to those that they start.
func set(pid int, cpus *unix.CPUSet) error {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, t := range threads {
		id, _ := strconv.Atoi(t.Name())
		failure := unix.SchedSetaffinity(id, cpus)
		if !errors.Is(failure, unix.ESRCH) {
			err = errors.Join(err, os.NewSyscallError("sched_setaffinity", failure))
		}
	}
	return err
}
