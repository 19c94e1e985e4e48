package rig

import (
	"errors"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// cpus shares out the machine for one run. A real receiver has a CPU of its own.
// Among dozens of busy threads it would get a sliver of one, and never catch up after a stall.
type cpus struct {
	all, receiver unix.CPUSet
	procs         int
}

// reserveCPU keeps every thread off one CPU, unless that is the only one, and
// lets each of so many loops have a thread, as it would in a process of its own.
func reserveCPU(loops int) (*cpus, error) {
	c := &cpus{}
	if err := unix.SchedGetaffinity(0, &c.all); err != nil {
		return nil, os.NewSyscallError("sched_getaffinity", err)
	}
	first := 0
	for !c.all.IsSet(first) {
		first++
	}
	others := c.all
	if c.receiver.Set(first); c.all.Count() > 1 {
		others.Clear(first)
	}
	c.procs = runtime.GOMAXPROCS(c.all.Count() + loops)
	return c, confine(&others)
}

// pin moves the calling goroutine to the receiver's CPU, on a thread that ends with it.
func (c *cpus) pin() {
	runtime.LockOSThread()
	_ = unix.SchedSetaffinity(0, &c.receiver) // it is one of ours
}

func (c *cpus) release() error {
	runtime.GOMAXPROCS(c.procs)
	return confine(&c.all)
}

// confine applies to all threads, and so to those that they start.
func confine(set *unix.CPUSet) error {
	threads, err := os.ReadDir("/proc/self/task")
	for _, t := range threads {
		id, _ := strconv.Atoi(t.Name())
		if failure := unix.SchedSetaffinity(id, set); !errors.Is(failure, unix.ESRCH) {
			err = errors.Join(err, os.NewSyscallError("sched_setaffinity", failure))
		}
	}
	return err
}
