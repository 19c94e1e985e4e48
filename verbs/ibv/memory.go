package ibv

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

type region struct {
	dev    *device
	mr     uintptr
	buffer verbs.Buffer
}

func (d *device) Alloc(size int) (verbs.Region, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()

	data, err := mapMemory(size)
	if err != nil {
		return nil, err
	}
	mr, err := object(lib.regMR.Call(d.pd, addressOf(&data[0]), uintptr(size), accessLocalWrite))
	if err != nil {
		_ = unix.Munmap(data)
		return nil, pinError(fmt.Sprintf("registering %d bytes", size), size, err)
	}
	r := &region{dev: d, mr: mr, buffer: verbs.Buffer{Data: data, Key: dl.Pointer[cMR](mr).lkey}}
	d.regions.put(mr, r)
	return r, nil
}

func (r *region) Buffer() verbs.Buffer { return r.buffer }

func (r *region) Free() error {
	if r.dev.enter() != nil {
		return nil // closing the device has freed it
	}
	defer r.dev.leave()
	if !r.dev.regions.remove(r.mr, r) {
		return nil
	}
	return r.release()
}

func (r *region) release() error {
	if err := destroy(lib.deregMR, "a memory region", r.mr); err != nil {
		return err
	}
	return os.NewSyscallError("munmap", unix.Munmap(r.buffer.Data))
}

// mapMemory returns pages that the collector neither moves nor frees, and that
// a child process does not share: a copy on write would part them from the card.
func mapMemory(size int) ([]byte, error) {
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	if err := unix.Madvise(data, unix.MADV_DONTFORK); err != nil {
		return nil, errors.Join(os.NewSyscallError("madvise", err), unix.Munmap(data))
	}
	return data, nil
}

// entryBytes is about what a card pins for one entry of a queue.
const entryBytes = 64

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

// checkMemlock returns an error if the limit leaves no room to pin size more bytes.
func checkMemlock(size int) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return os.NewSyscallError("getrlimit", err)
	}
	page := uint64(os.Getpagesize())
	needed := uint64(pinned()) + (uint64(size)+page-1)/page*page
	if needed <= limit.Cur {
		return nil
	}
	return fmt.Errorf("too little lockable memory: %d bytes are needed and the limit is %d: raise it with ulimit -l %d or systemd's LimitMEMLOCK=infinity, or grant CAP_IPC_LOCK outside any user namespace",
		needed, limit.Cur, needed>>10)
}

// pinned returns how many bytes the process has pinned.
func pinned() int {
	var kiB int
	_, line, _ := strings.Cut(dir("/proc/self").text("status"), "VmPin:")
	_, _ = fmt.Sscan(line, &kiB)
	return kiB << 10
}

// exemptFromMemlock reports whether the process has CAP_IPC_LOCK, which counts only in the first user namespace.
func exemptFromMemlock() bool {
	const firstUserNamespace = 0xeffffffd // its inode, which Linux fixes
	var ns unix.Stat_t
	if unix.Stat("/proc/self/ns/user", &ns) == nil && ns.Ino != firstUserNamespace {
		return false
	}
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}
