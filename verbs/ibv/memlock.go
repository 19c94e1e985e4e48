package ibv

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/memory"
)

// A card pins its queues' rings as it does buffers, and both count against one
// limit. How many peers will come is not known at the start, so each new QP is
// checked, by what the kernel says it has pinned, against what the buffers leave.

const (
	// QueueMemory is the least lockable memory that a port needs beside its buffers:
	// half for a completion queue, and half for the rings of its first QPs.
	QueueMemory = 16 << 20

	// entryBytes is about what a card pins for one entry of a completion or receive queue.
	entryBytes = 64
	// sendEntryBytes is mlx5's for a send that can be inlined, which is more than mlx4's.
	sendEntryBytes = 384
)

// openDevices are those of the process, which share its limit.
var openDevices table[*common, *common]

// CheckMemory returns why this process may not lock what some ports need, given the
// [Config].Memory of each, with the cure, or nil. Some may be open already.
func CheckMemory(ports ...int) error {
	total := 0
	for _, memory := range ports {
		total += memory + QueueMemory
	}
	return checkLimit(max(total, pinned()))
}

// setMemoryAside keeps lockable memory for buffers, and returns how many
// completions to make room for, up to limit. Under a tight limit, rings get half of that room.
func (d *device) setMemoryAside(memory, limit int) (completions int, _ error) {
	if d.index > 0 { // it must leave that half to the rings
		return limit, checkMemlock(limit*entryBytes + QueueMemory/2)
	}
	if memory > 0 {
		if err := checkMemlock(memory + QueueMemory); err != nil {
			return 0, err
		}
	}
	d.unallocated.Store(int64(memory))
	openDevices.put(d.common, d.common)
	if ample := checkMemlock(2*QueueMemory) == nil; !ample {
		limit = min(limit, QueueMemory/2/entryBytes-1)
	}
	return limit, nil
}

// affordableCompletions returns the size of a completion queue that takes at most a sixteenth of a budget, or else 1 MiB.
func affordableCompletions(bytes int64) int {
	const minCompletions = 1<<14 - 1
	completions := maxCompletions
	for completions > minCompletions && int64(completions)*entryBytes > bytes/16 {
		completions /= 2
	}
	return completions
}

// ringBytes is about what a card pins for a QP. Rings come in powers of two.
func ringBytes(init cQPInitAttr) int {
	return 1<<bits.Len32(init.maxSendWR*sendEntryBytes) + int(init.maxRecvWR)*entryBytes
}

// pinError describes the failure of a call that had to pin about size bytes,
// and blames the limit on locked memory if that is why.
func pinError(doing string, size int, err error) error {
	if errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) {
		if short := checkMemlock(size); short != nil {
			err = short
		}
	}
	return fmt.Errorf("%s: %w", doing, err)
}

// checkMemlock returns an error if the limit leaves no room to pin size more
// bytes, beside what is pinned and what is set aside.
func checkMemlock(size int) error {
	if memlockLimit() == unix.RLIM_INFINITY {
		return nil
	}
	_ = openDevices.each(func(c *common) error {
		size += int(max(c.unallocated.Load(), 0))
		return nil
	})
	return checkLimit(pinned() + size)
}

func checkLimit(size int) error {
	page := uint64(os.Getpagesize())
	needed, limit := (uint64(size)+page-1)/page*page, memlockLimit()
	if needed <= limit {
		return nil
	}
	return fmt.Errorf("too little lockable memory: %d bytes are needed and the limit is %d: raise it with ulimit -l %d or systemd's LimitMEMLOCK=infinity, or grant CAP_IPC_LOCK outside any user namespace",
		needed, limit, needed>>10)
}

// The kernel's accounts. A test's double of a card keeps them instead.
var (
	// pinned returns how many bytes the process has pinned.
	pinned = func() int {
		var kiB int
		_, line, _ := strings.Cut(dir("/proc/self").text("status"), "VmPin:")
		_, _ = fmt.Sscan(line, &kiB)
		return kiB << 10
	}
	// memlockLimit returns how many it may.
	memlockLimit = memory.LockLimit
)
